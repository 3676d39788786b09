"""A tokenizer whose tables stay on flash. espflock.models.tokenizer.board_file writes them."""

import struct
from binascii import crc32

from flockcore import const

_MAGIC = const(b"FLKT\x01")
_BYTES = const(12)  # where each byte's id lies, after the header
_ENTRIES = const(524)
_NEVER = const(0x10000)  # the rank of a pair that makes no piece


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

    def encode(self, text: str) -> "list[int]":
        """Joins the best pair, leftmost first, until none is left."""
        tokens, pieces = [], []
        for character in " " + text if text else "":
            piece = character.encode()
            rank, token = self.find(piece)
            ids = [token] if rank < _NEVER else [self.read(_BYTES + 2 * byte, "<H")[0] for byte in piece]
            tokens += ids
            pieces += [piece if rank < _NEVER else b""] * len(ids)

        def joined(left: int) -> "tuple[int, int]":
            pair = pieces[left : left + 2]
            return self.find(b"".join(pair)) if len(pair) == 2 and all(pair) else (_NEVER, 0)

        offers = [joined(left) for left in range(len(pieces))]
        while offers and (best := min(offer[0] for offer in offers)) < _NEVER:
            left = [offer[0] for offer in offers].index(best)
            tokens[left] = offers[left][1]
            pieces[left] += pieces.pop(left + 1)
            del tokens[left + 1], offers[left + 1]
            for near in range(max(left - 1, 0), left + 1):
                offers[near] = joined(near)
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
