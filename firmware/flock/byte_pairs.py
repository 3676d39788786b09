"""A byte-level tokenizer whose tables stay on flash. espflock.models.tokenizer.byte_pairs writes them."""

from array import array
from binascii import crc32

from flock.vocabulary import Vocabulary
from flock.words import Words
from flockcore import const

if False:
    from typing import Any

    from flockcore.formats import Buffer

_MAGIC = const(b"FLKB\x01")
_BUCKETS = const(23)  # where their places lie, after the header
_RECORD = const(8)  # bytes before a token's spelling
_NEVER = const(0xFFFFFF)  # the rank of a pair that makes no token
_LONGEST_WORD = const(1024)  # bytes, of which each takes six of the heap


class BytePairs(Vocabulary):
    """It gives up on a text once that has the `most` tokens."""

    def __init__(self, path: str, pause: "Any" = bool, most: int = _NEVER) -> None:
        self.pause, self.most = pause, most
        self.file = open(path, "rb")  # noqa: SIM115
        header = self.read(0, "<5sBBIIII")
        if header[0] != _MAGIC:  # type: ignore[comparison-overlap]
            raise ValueError("damaged or foreign tokenizer; run `espflock deploy` again")
        self.composes, self.longest, self.buckets, self.added, self.added_end = header[2:]
        self.words = Words(self.file, self.added_end, header[1])
        self.adds_space, self.pending = False, b""

    def spelling(self, token: int, wanted: int = 0) -> "tuple[bytes, int]":
        """With no rank."""
        at = self.read(_BUCKETS + 4 * (self.buckets + 1 + token), "<I")[0]
        length = self.read(at, "<H")[0]
        return self.file.read(_RECORD - 2 + length)[_RECORD - 2 :], _NEVER

    def find(self, piece: "Buffer") -> "tuple[int, int]":
        """Its rank and its id, which is -1 if there is none."""
        start, end = self.read(_BUCKETS + 4 * (crc32(piece) % self.buckets), "<II")
        self.file.seek(start)
        records, at = self.file.read(end - start), 0
        while at < len(records):
            length, at = records[at] | records[at + 1] << 8, at + _RECORD
            if length == len(piece) and records[at : at + length] == piece:
                rank, token = records[at - 6 : at - 3], records[at - 3 : at]
                return int.from_bytes(rank, "little"), int.from_bytes(token, "little")
            at += length
        return _NEVER, -1

    def may_fit(self, text: str, tokens: int) -> bool:
        return len(memoryview(text)) <= self.longest * tokens  # type: ignore[arg-type]

    def encode(self, *texts: str) -> "array[int]":
        """As one text."""
        data, tokens, at = "".join(texts).encode(), array("i"), 0
        if self.composes:
            self.words.check_composed(memoryview(data), self.pause)
        while at < len(data) and len(tokens) < self.most:
            self.pause()
            end, length, token = self.next_added(data, at)
            part = memoryview(data)[:end]
            while at < end and len(tokens) < self.most:
                start, at = at, self.words.end_of(part, at, _LONGEST_WORD)
                if at - start > _LONGEST_WORD:
                    raise ValueError("a board takes no word of over %d bytes" % _LONGEST_WORD)
                self.merge(part[start:at], tokens)
            if length:
                tokens.append(token)
                at += length
        return tokens

    def next_added(self, data: bytes, start: int) -> "tuple[int, int, int]":
        """The place, length and id of the first token that is found whole. The file has the longest first."""
        found = len(data), 0, 0
        for at in range(self.added, self.added_end, 4):
            token = self.read(at, "<I")[0]
            spelling = self.spelling(token)[0]
            if 0 <= (place := data.find(spelling, start)) < found[0]:
                found = place, len(spelling), token
        return found

    def merge(self, word: "Buffer", tokens: "array[int]") -> None:
        """Adds its ids. Joins the pair with the lowest rank, leftmost first, until none is left."""
        self.pause()
        if (token := self.find(word)[1]) >= 0:
            tokens.append(token)
            return
        # Of each piece: where it begins, and the rank of its pair with the next.
        starts, ranks = array("H", range(len(word) + 1)), array("i", range(len(word)))
        ranks[-1], new = _NEVER, range(len(word) - 1)
        while True:
            for at in new:
                self.pause()
                ranks[at] = self.find(word[starts[at] : starts[at + 2]])[0]
            if (best := min(ranks)) == _NEVER:
                break
            at = 0
            while ranks[at] != best:
                at += 1
            starts[at + 1 : at + 2], ranks[at : at + 1] = array("H"), array("i")
            new = range(max(at - 1, 0), min(at + 1, len(ranks) - 1))
        for at in range(len(ranks)):
            self.pause()
            tokens.append(self.find(word[starts[at] : starts[at + 1]])[1])
            if tokens[-1] < 0:
                raise ValueError("the model has no token for a character of the prompt")
