"""A tokenizer whose tables stay on flash. espflock.models.tokenizer.conversion writes them."""

import struct
from array import array
from binascii import crc32

from flockcore import const

_MAGIC = const(b"FLKT\x01")
_BYTES = const(12)  # where each byte's id lies, after the header
_ENTRIES = const(524)
_NEVER = const(0xFFFF)  # the rank of a pair that makes no piece


class Vocabulary:
    def __init__(self, path: str) -> None:
        self.file = open(path, "rb")  # noqa: SIM115
        magic, self.adds_space, size, self.slots = struct.unpack("<5sBHI", self.file.read(_BYTES))
        if magic != _MAGIC:
            raise ValueError("damaged or foreign tokenizer; run `espflock deploy` again")
        self.table = _ENTRIES + 8 * size
        self.pending = b""  # the start of a character

    def read(self, at: int, layout: str) -> "tuple[int, ...]":
        self.file.seek(at)
        return struct.unpack(layout, self.file.read(struct.calcsize(layout)))

    def spelling(self, token: int) -> "tuple[bytes, int]":
        """With its rank among the merges."""
        at, length, rank = self.read(_ENTRIES + 8 * token, "<IHH")
        self.file.seek(at)
        return self.file.read(length), rank

    def find(self, piece: bytes) -> "tuple[int, int]":
        """Its rank and its id."""
        slot = crc32(piece) % self.slots
        while token := self.read(self.table + 2 * slot, "<H")[0]:
            spelling, rank = self.spelling(token - 1)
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
        size = 1
        for text in texts:
            size += len(memoryview(text))  # type: ignore[arg-type]
        tokens, ranks = array("H", range(size)), array("H", range(size))  # of each one's pair with the next
        joins = bytearray(size)  # a lone byte of a character does not
        count = 0
        for characters in (" ",) + texts if size > 1 else ():
            for character in characters:
                piece = character.encode()
                rank, token = self.find(piece)
                for byte in piece if rank == _NEVER else b" ":
                    tokens[count] = self.read(_BYTES + 2 * byte, "<H")[0] if rank == _NEVER else token
                    joins[count] = rank < _NEVER
                    count += 1
        none = array("H")
        tokens[count:] = ranks[count:] = none

        def joined(left: int) -> "tuple[int, int]":
            if left + 1 < len(tokens) and joins[left] and joins[left + 1]:
                return self.find(self.spelling(tokens[left])[0] + self.spelling(tokens[left + 1])[0])
            return _NEVER, 0

        for left in range(count):
            ranks[left] = joined(left)[0]
        while ranks and (best := min(ranks)) < _NEVER:
            left = 0
            while ranks[left] != best:
                left += 1
            tokens[left] = joined(left)[1]
            tokens[left + 1 : left + 2] = ranks[left + 1 : left + 2] = none
            joins[left + 1 : left + 2] = b""
            for near in range(max(left - 1, 0), left + 1):
                ranks[near] = joined(near)[0]
        return tokens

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
