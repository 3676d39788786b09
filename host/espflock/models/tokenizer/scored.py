"""Byte-pair merges in order of score, as llama2.c and llama.cpp do them. Neither has a Python library."""

import functools
import heapq
import re
from collections.abc import Collection, Sequence

from espflock.models.tokenizer import Marks, Tokenizer, byte_of

# llama2.c's layout: unknown, start, end, one piece for each byte, then the learned pieces.
RESERVED_PIECES = ("<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)))
# Its models end a text by starting the next one.
LLAMA2C_MARKS = Marks(start=1, ends=(1, 2))

_WORD = re.compile(" *[^ ]+| +")
_WORD_END = re.compile("[^ ] ")
_REMEMBERED_WORDS = 1 << 16
_MERGED = -1


class ScoredTokenizer(Tokenizer):
    """Of two merges, the one with the higher score comes first. The defaults are llama2.c's.

    A `whole` piece is found in the text before any merge, and what follows it counts as a new text.
    """

    def __init__(
        self,
        pieces: Sequence[str],
        scores: Sequence[float],
        marks: Marks = LLAMA2C_MARKS,
        special: Collection[int] = (1, 2),
        unknown: int = 0,
        whole: Collection[int] = (),
        prefix: str = " ",
    ) -> None:
        super().__init__(len(pieces), marks, {unknown, *special}, unknown)
        self.pieces = tuple(pieces)
        self.scores = tuple(scores)
        self._unknown = unknown
        self._prefix = prefix
        self._bytes = {byte[0]: token for token, piece in enumerate(pieces) if (byte := byte_of(piece))}
        # No reserved piece is in here, so text that spells one stays text.
        reserved = self.special | set(self._bytes.values())
        self._ids = {piece: token for token, piece in enumerate(pieces) if token not in reserved}
        self._whole_names = {
            token: pieces[token] for token in whole if token not in reserved and pieces[token]
        }
        longest_first = sorted(set(self._whole_names.values()), key=len, reverse=True)
        self._whole = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None
        self._spans_words = any(_WORD_END.search(piece) for piece in self._ids)
        self._merge_word = functools.lru_cache(_REMEMBERED_WORDS)(self._merge)

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for place, part in enumerate(self._whole.split(text) if self._whole else [text]):
            if place % 2:
                tokens.append(self._ids[part])
            elif part and self._spans_words:
                tokens += self._merge(self._prefix + part)
            elif part:
                for word in _WORD.findall(self._prefix + part):
                    tokens += self._merge_word(word)
        return tokens

    def _reserved_names(self) -> dict[int, str]:
        return self._whole_names | {token: self.pieces[token].strip() for token in self.special}

    def _spell(self, token: int) -> bytes:
        return byte_of(self.pieces[token]) or self.pieces[token].encode()

    def _characters(self, text: str) -> list[int]:
        tokens = []
        for character in text:
            if character in self._ids:
                tokens.append(self._ids[character])
            elif len(self._bytes) == 256:
                # A command line that is not UTF-8 reaches Python as these surrogates.
                errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "replace"
                tokens += [self._bytes[byte] for byte in character.encode(errors=errors)]
            elif tokens[-1:] != [self._unknown]:  # SentencePiece gives a run of them one id
                tokens.append(self._unknown)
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
