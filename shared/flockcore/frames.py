"""The frame: what one link carries in one piece.

byte 0       version << 4 | type
byte 1       hops so far
bytes 2-4    source address
bytes 5-7    destination address
bytes 8-10   connection id
bytes 11-12  sequence number
bytes 13-    payload
"""

from binascii import crc32

from flockcore import const

if False:
    Buffer = bytes | bytearray | memoryview

_VERSION = const(1)

# Types 0 to 3 carry a fragment of a message; these two bits say which.
FIRST = 1
LAST = 2
ACK = 4
GAP = 5  # an ACK that also reports a frame out of order
OPEN = 6
OFFER = 7
CAST = 8  # one whole message, never acknowledged

# Offsets. All but the first are 24-bit fields.
HOPS = 1
SOURCE = 2
DESTINATION = 5
CONNECTION = 8

HEADER = 13
MAX_FRAME = 234  # with its nonce and tag, fits the 250 bytes that every ESP-NOW version carries

# The host's address is that of the board whose console it uses, with this bit set.
# So a route to the host is a route to that board, and no frame can redirect it.
HOST = 0x800000
EVERYONE = 0xFFFFFF

_CRC_OF_CHECKED_DATA = const(0x2144DF1C)


def address_of(mac: "Buffer") -> int:
    return (mac[3] << 16 | mac[4] << 8 | mac[5]) % 0x7FFFFF


def field(frame: "Buffer", at: int) -> int:
    return frame[at] | frame[at + 1] << 8 | frame[at + 2] << 16


def set_field(frame: bytearray, at: int, value: int) -> None:
    frame[at] = value & 255
    frame[at + 1] = value >> 8 & 255
    frame[at + 2] = value >> 16


def type_of(frame: "Buffer") -> int:
    return frame[0] & 15


def sequence_of(frame: "Buffer") -> int:
    return frame[11] | frame[12] << 8


def stamp(frame: bytearray, connection: int, sequence: int) -> bytearray:
    set_field(frame, CONNECTION, connection)
    frame[11] = sequence & 255
    frame[12] = sequence >> 8
    return frame


def build(frame_type: int, source: int, destination: int, payload: "Buffer" = b"") -> bytearray:
    frame = bytearray(HEADER + len(payload))
    frame[0] = _VERSION << 4 | frame_type
    set_field(frame, SOURCE, source)
    set_field(frame, DESTINATION, destination)
    frame[HEADER:] = payload
    return frame


def is_frame(data: "Buffer") -> bool:
    return HEADER <= len(data) <= MAX_FRAME and data[0] >> 4 == _VERSION


def add_crc(frame: "Buffer") -> bytes:
    return bytes(frame) + crc32(frame).to_bytes(4, "little")


def check_crc(data: "Buffer") -> "Buffer | None":
    """The frame inside `data`, or None if it is damaged or of another version."""
    frame = memoryview(data)[:-4]
    return frame if crc32(data) == _CRC_OF_CHECKED_DATA and is_frame(frame) else None
