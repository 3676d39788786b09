"""What a board needs of an adapter while it trains. flockcore.formats has the rest, and leaves the heap.

A blob is a header, the masters, and their CRC-32. An update says how a batch's gradient moves the masters.
"""

import struct
from binascii import crc32

from flockcore import const

RANK = 6  # offsets in a blob
ADAPTER_START = 8
_CRC_OF_SEALED_DATA = const(0x2144DF1C)

# The gradient's squared length so far and its exponent; rate, decay, pull, clip, and 1 to measure importance
UPDATE_LAYOUT = "<hhHHHBB"


def masters_of(blob: "bytes | bytearray") -> memoryview:
    return memoryview(blob)[ADAPTER_START:-4]


def seal(blob: bytearray) -> bytearray:
    """Brings the checksum up to date."""
    blob[-4:] = struct.pack("<I", crc32(memoryview(blob)[:-4]))
    return blob


def is_sealed(blob: "bytes | bytearray") -> bool:
    return crc32(blob) == _CRC_OF_SEALED_DATA
