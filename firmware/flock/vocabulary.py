"""A tokenizer whose tables stay on flash. espflock.models.tokenizer.conversion writes them."""

import struct
from array import array
from binascii import crc32

from flockcore import const

if False:
    from typing import Any

_MAGIC = const(b"FLKT\x01")
_BYTES = const(12)  # where each byte's id lies, after the header
_ENTRIES = const(524)
_NEVER = const(0xFFFF)  # the rank of a pair that makes no piece
_BARRED = const(0xFFFE)  # that of a pair with a lone byte of a character, which joins nothing


class Vocabulary:
    """It calls `pause` between short spells of encoding."""

    def __init__(self, path: str, pause: "Any" = bool) -> None:
        self.pause = pause
        self.file = open(path, "rb")  # noqa: SIM115
        magic, self.adds_space, size, self.slots = struct.unpack("<5sBHI", self.file.read(_BYTES))
        if magic != _MAGIC:
            raise ValueError("damaged or foreign tokenizer; run `espflock deploy` again")
        self.table = _ENTRIES + 8 * size
        self.pending = b""  # the start of a character

    def read(self, at: int, layout: str) -> "tuple[int, ...]":
        self.file.seek(at)
        return struct.unpack(layout, self.file.read(struct.calcsize(layout)))

    def spelling(self, token: int, wanted: int = 0) -> "tuple[bytes, int]":
        """With its rank among the merges. One of another length than is `wanted` is not read."""
        at, length, rank = self.read(_ENTRIES + 8 * token, "<IHH")
        if wanted not in (0, length):
            return b"", rank
        self.file.seek(at)
        return self.file.read(length), rank

    def find(self, piece: bytes) -> "tuple[int, int]":
        """Its rank and its id."""
        slot = crc32(piece) % self.slots
        while token := self.read(self.table + 2 * slot, "<H")[0]:
            spelling, rank = self.spelling(token - 1, len(piece))
            if spelling == piece:
                return rank, token - 1
            slot = (slot + 1) % self.slots
        return _NEVER, 0

    def may_fit(self, text: str, tokens: int) -> bool:
        """False if even the longest pieces could not spell it in so many."""
        size = len(memoryview(text))  # type: ignore[arg-type]
        for at in range(_ENTRIES + 4, self.table, 8):
            if self.read(at, "<H")[0] * tokens >= size:
                return True
        return False

    def encode(self, *texts: str) -> "array[int]":
        """As one text. Joins the best pair, leftmost first, until none is left. A byte of text takes five."""
        text = "".join((" ",) + texts)
        data = memoryview(text)  # type: ignore[arg-type]
        # Of each piece: its bytes, and the rank of its pair with the next. Flash is too slow to spell them.
        lengths, ranks = array("H", range(len(data))), array("H", range(len(data)))
        end = left = at = 0
        for character in text:
            self.pause()
            piece = character.encode()
            is_lone = self.find(piece)[0] == _NEVER
            for _ in piece if is_lone else b" ":
                lengths[end] = 1 if is_lone else len(piece)
                if is_lone:
                    ranks[max(end - 1, 0)] = ranks[end] = _BARRED
                end += 1
        ranks[end - 1] = _BARRED
        lengths[end:] = ranks[end:] = none = array("H")
        while True:
            for near in range(left, end):  # the pairs that are new
                self.pause()
                if ranks[near] != _BARRED:
                    ranks[near] = self.find(bytes(data[at : at + lengths[near] + lengths[near + 1]]))[0]
                at += lengths[near]
            if (best := min(ranks)) >= _BARRED:
                break
            end = 1
            while ranks[end - 1] != best:
                end += 1
            lengths[end - 1] += lengths[end]
            lengths[end : end + 1] = ranks[end - 1 : end] = none
            left = max(end - 2, 0)
            at = sum(memoryview(lengths)[:left])
        at = 0
        for left, length in enumerate(lengths):  # each becomes its id
            self.pause()
            best, token = self.find(bytes(data[at : at + length]))
            lengths[left] = token if best < _NEVER else self.read(_BYTES + 2 * data[at], "<H")[0]
            at += length
        return lengths if len(text) > 1 else none

    def decode(self, token: int, is_first: bool) -> str:
        """The characters that this token completes."""
        spelling, text = self.spelling(token)[0], ""
        for byte in spelling[is_first and self.adds_space and spelling[:1] == b" " :]:
            if self.pending and byte & 0xC0 != 0x80:
                text, self.pending = text + "\ufffd", b""
            self.pending += bytes((byte,))
            first = self.pending[0]
            if len(self.pending) == (1 if first < 0xC2 else 2 if first < 0xE0 else 3 if first < 0xF0 else 4):
                try:
                    text += self.pending.decode()
                except UnicodeError:
                    text += "\ufffd"
                self.pending = b""
        return text
