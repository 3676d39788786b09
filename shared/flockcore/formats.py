"""The stage file and the adapter blob. docs/reference/formats.md gives both, byte by byte.

Each is a run of sealed parts: bytes, then their CRC-32. Damage raises ValueError.
"""

import struct
from binascii import crc32

from flockcore import const
from flockcore.adapters import ADAPTER_START, RANK, is_sealed

if False:
    from collections.abc import Callable, Sequence
    from typing import Any

    Buffer = Any  # what a kernel takes: a bytearray, a memoryview or an array
    Shapes = Sequence[tuple[int, int]]  # the rows and columns of each matrix that an adapter may have

# A file gives its kind as an index, so a new kind goes last. Each names a module of `flock.stages`, and one
# of `espflock.models.stages`.
KINDS = ("embedding", "attention", "feedforward", "head", "dense", "biased_attention", "normed_attention")

MAX_RANK = const(16)
MAX_CONTEXT = const(8192)
MAX_ROWS = const(65535)  # of a vocabulary in one file
STAGE_MAGIC = b"FLKS\x01"  # with the version
HEADER = "<5sBBBHHHHhh"  # the magic, the kind's index, and the rest of `Header`, `bits` second

_HEADER_BYTES = const(20)
_PIECE_BYTES = const(2048)
_PSRAM_PIECE_BYTES = const(16384)  # half of the cache


def padded(count: int) -> int:
    return count + 15 & -16


def piece_rows(columns: int, psram: bool = False) -> int:
    """A board holds a matrix in pieces of this many rows, since its heap has no long free stretch.

    From PSRAM, a piece stays in the cache while all of a chunk's tokens pass over it.
    """
    return max((_PSRAM_PIECE_BYTES if psram else _PIECE_BYTES) // padded(columns) & -16, 16)


def checksum(data: "bytes | memoryview", start: int = 0) -> bytes:
    return struct.pack("<I", crc32(data, start))


def adapter_header(kind: str, rank: int, omitted: int = 0) -> bytes:
    """`omitted` has a bit for each matrix that the adapter leaves as it is."""
    index = KINDS.index(kind)
    version = 2 if _inverted(index) & ~omitted else 1
    return struct.pack("<4s4B", b"FLKA", version, index, rank, omitted ^ _inverted(index))


def _inverted(kind: int) -> int:
    """Version 2 adds bits for keys and values, which are set if it has them, since version 1 has zeros."""
    return 12 if KINDS[kind % len(KINDS)] == "attention" else 0


def rank_and_omitted(blob: "bytes | bytearray") -> "tuple[int, int]":
    """From the header alone, which is not checked."""
    return (blob[RANK], blob[RANK + 1] ^ _inverted(blob[RANK - 1])) if len(blob) >= ADAPTER_START else (0, 0)


def adapter_bytes(shapes: "Shapes", rank: int, omitted: int = 0) -> int:
    widths = sum(sum(shape) for bit, shape in enumerate(shapes) if not omitted >> bit & 1)
    return ADAPTER_START + 2 * rank * widths + 4


def check_adapter(blob: "bytes | bytearray", kind: str, shapes: "Shapes") -> "tuple[int, int]":
    """Gives its rank and its omitted bits, if `blob` is a whole adapter for such a stage."""
    rank, omitted = rank_and_omitted(blob)
    if (
        not 0 < rank <= MAX_RANK
        or blob[:ADAPTER_START] != adapter_header(kind, rank, omitted)
        or len(blob) != adapter_bytes(shapes, rank, omitted)
        or not is_sealed(blob)
    ):
        raise ValueError("damaged or foreign adapter")
    return rank, omitted


class Header:
    """`inner` is the vocabulary, the hidden size, the width of all query heads or the outputs, by kind.

    `follows_embedding` marks the first attention stage, and a head that uses the embedding's matrix.
    """

    if False:  # only `Reader` gives it
        bits: int  # of narrow weights, or 0 for int8

    def __init__(
        self,
        kind: str,
        follows_embedding: bool,
        dim: int,
        inner: int,
        kv_heads: int = 0,
        head_size: int = 0,
        key_exponent: int = 0,
        value_exponent: int = 0,
    ) -> None:
        self.kind = kind
        self.follows_embedding = follows_embedding
        self.dim = dim
        self.inner = inner
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.key_exponent = key_exponent
        self.value_exponent = value_exponent


class Reader:
    """Hands out a stage file's sections in order. Nothing read can be trusted until `verify` returns."""

    def __init__(self, readinto: "Callable[[bytearray], int]") -> None:
        self.readinto = readinto
        self.crc = 0
        fields = struct.unpack(HEADER, self.take(_HEADER_BYTES))
        if checksum(b"", self.crc) != self.take(4) or fields[0] != STAGE_MAGIC or fields[1] >= len(KINDS):
            raise ValueError("damaged or foreign stage")
        self.header = Header(KINDS[fields[1]], fields[2], *fields[4:])
        self.header.bits = fields[3]
        self.crc = 0

    def take(self, size: int) -> bytearray:
        data = bytearray(size)
        self.fill(data)
        return data

    def fill(self, data: "Buffer") -> None:
        if self.readinto(data) != len(data):
            raise ValueError("damaged or foreign stage")
        self.crc = crc32(data, self.crc)

    def verify(self) -> None:
        if checksum(b"", self.crc) != self.take(4) or self.readinto(bytearray(1)):
            raise ValueError("damaged or foreign stage")
