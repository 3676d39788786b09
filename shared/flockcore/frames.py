"""The frame: what one link carries in one piece.

byte 0       version | type
byte 1       hops so far
bytes 2-4    source address
bytes 5-7    destination address
bytes 8-10   connection id
bytes 11-12  sequence number
bytes 13-    payload
"""

if False:
    from typing import Any

    Buffer = bytes | bytearray | memoryview

VERSION = 0x10  # as it stands in the first byte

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
LONG_FRAME = 1455  # and this the 1,470 of version 2. Only boards that have agreed on it send one.

# The host's address is that of the board whose console it uses, with this bit set.
# So a route to the host is a route to that board, and no frame can redirect it.
HOST = 0x800000
EVERYONE = 0xFFFFFF

CRC_OF_CHECKED_DATA = 0x2144DF1C  # a small integer, so checking a sound frame allocates nothing
REMEMBERED = 16  # sizes


def address_of(mac: "Buffer") -> int:
    return (mac[3] << 16 | mac[4] << 8 | mac[5]) % 0x7FFFFF


def field(frame: "Buffer", at: int) -> int:
    return frame[at] | frame[at + 1] << 8 | frame[at + 2] << 16


def type_of(frame: "Buffer") -> int:
    return frame[0] & 15


def sequence_of(frame: "Buffer") -> int:
    return frame[11] | frame[12] << 8


def stamp(frame: bytearray, connection: int, sequence: int) -> bytearray:
    frame[CONNECTION:HEADER] = connection.to_bytes(3, "little") + sequence.to_bytes(2, "little")
    return frame


def build(frame_type: int, source: int, destination: int, payload: "Buffer" = b"") -> bytearray:
    frame = bytearray(HEADER + len(payload))
    frame[0] = VERSION | frame_type
    frame[SOURCE:CONNECTION] = source.to_bytes(3, "little") + destination.to_bytes(3, "little")
    frame[HEADER:] = payload
    return frame


def remember(kept: "dict[int, Any]", size: int, views: "Any", most: int = REMEMBERED) -> "Any":
    """Making a view allocates, and a plan's frames have few sizes. So the views for each size are kept."""
    if len(kept) >= most:
        kept.clear()
    kept[size] = views
    return views
