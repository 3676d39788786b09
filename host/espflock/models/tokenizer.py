"""Text to ids and back, by byte-pair merges in order of score, as llama2.c does it."""

import codecs
import functools
import heapq
import re
from collections.abc import Iterable, Sequence

# SentencePiece's layout: unknown, start, end, one piece for each byte, then the learned pieces.
RESERVED_PIECES = ("<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)))
FIRST_BYTE = 3

_WORD = re.compile(" *[^ ]+| +")
_WORD_END = re.compile("[^ ] ")
_REMEMBERED_WORDS = 1 << 16
_MERGED = -1


class Tokenizer:
    """`pieces` begins with RESERVED_PIECES. Of two merges, the one with the higher score comes first."""

    def __init__(self, pieces: Sequence[str], scores: Sequence[float]) -> None:
        self.pieces = tuple(pieces)
        self.scores = tuple(scores)
        self.size = len(self.pieces)
        self.start = 1
        # llama2.c's models end a text by starting the next one.
        self.end = 1
        self.end_tokens = frozenset({1, 2})
        # No reserved piece is in here, so text that spells one stays text.
        self._ids = {self.pieces[token]: token for token in range(len(RESERVED_PIECES), self.size)}
        self._spans_words = any(_WORD_END.search(piece) for piece in self._ids)
        self._merge_word = functools.lru_cache(_REMEMBERED_WORDS)(self._merge)

    def encode(self, text: str) -> list[int]:
        """The start token, then the ids of `text` with a space put before it."""
        if not text:
            return [self.start]
        if self._spans_words:
            return [self.start, *self._merge(" " + text)]
        tokens = [self.start]
        for word in _WORD.findall(" " + text):
            tokens += self._merge_word(word)
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        decoder = self.decoder()
        return decoder.feed(tokens) + decoder.finish()

    def decoder(self) -> "StreamDecoder":
        return StreamDecoder(self)

    def spelling(self, token: int) -> bytes:
        if FIRST_BYTE <= token < len(RESERVED_PIECES):
            return bytes([token - FIRST_BYTE])
        return self.pieces[token].encode()

    def _characters(self, text: str) -> list[int]:
        tokens = []
        for character in text:
            if character in self._ids:
                tokens.append(self._ids[character])
            else:
                # A command line that is not UTF-8 reaches Python as surrogates.
                tokens += [FIRST_BYTE + byte for byte in character.encode(errors="surrogateescape")]
        return tokens

    def _merge(self, text: str) -> list[int]:
        """Joins the best pair, leftmost first, until none is left: a heap over a linked list."""
        tokens = self._characters(text)
        count = len(tokens)
        before, after = list(range(-1, count - 1)), list(range(1, count + 1))
        offers: list[tuple[float, int, int]] = []

        def joined(left: int) -> int | None:
            if left < 0 or tokens[left] == _MERGED or after[left] == count:
                return None
            return self._ids.get(self.pieces[tokens[left]] + self.pieces[tokens[after[left]]])

        def offer(left: int) -> None:
            token = joined(left)
            if token is not None:
                heapq.heappush(offers, (-self.scores[token], left, token))

        for left in range(count - 1):
            offer(left)
        while offers:
            _, left, token = heapq.heappop(offers)
            if joined(left) != token:  # a better merge has taken one of the pair
                continue
            right = after[left]
            tokens[left], tokens[right] = token, _MERGED
            after[left] = after[right]
            if after[left] < count:
                before[after[left]] = left
            offer(before[left])
            offer(left)
        return [token for token in tokens if token != _MERGED]


class StreamDecoder:
    """Gives text as ids arrive. Feed it the prompt first: a space is dropped only after the start token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = False
        self._separator = b""

    def feed(self, tokens: Iterable[int]) -> str:
        """The text that these ids complete. Part of a character waits for its other bytes."""
        spelled = bytearray()
        for token in tokens:
            if token == self._tokenizer.start:
                self._at_start = True
            elif token not in self._tokenizer.end_tokens:
                piece = self._tokenizer.spelling(token)
                spelled += self._separator + piece.removeprefix(b" ") if self._at_start else piece
                self._at_start = False
                self._separator = b"\n"  # every text but the first begins a new line
        return self._utf8.decode(spelled)

    def finish(self) -> str:
        """U+FFFD if the ids stopped inside a character, or else nothing."""
        return self._utf8.decode(b"", final=True)
