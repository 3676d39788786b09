"""What C code does to buffers and Python cannot do without garbage."""

from array import array

import micropython
from micropython import RingIO

from .blocks import HALVES

if False:
    from typing import Any

_staging = RingIO(2048)
_waste = bytearray(64)
_holder: "Any" = array("O", [0])


def copy(target: memoryview, data: bytes) -> int:
    """Copies what fits of any buffer. Gives the length of `data` in bytes, up to 2048."""
    while _staging.any():
        _staging.readinto(_waste)
    length = _staging.write(data) or 0
    _staging.readinto(target)
    return length


@micropython.viper
def _resize(holder: ptr32, halves: int, length: int) -> int:
    # mp_obj_array_t in py/objarray.h has four words: type; typecode (8 bits) and spare room; length; items.
    address = holder[0]
    if halves == 2:
        address |= holder[1] << 16 << 16
    fields = ptr32(address)
    room = fields[2 * halves] + (fields[halves] >> 8)
    if length < 0:
        length = room
    fields[2 * halves] = length
    fields[halves] = (fields[halves] & 255) | (room - length) << 8
    return room


def resize(buffer: "bytearray | memoryview", length: int) -> int:
    """Sets a bytearray's length in place, to all its room if `length` is -1. Gives that room."""
    if type(buffer) is not bytearray:
        return len(buffer)
    _holder[0] = buffer
    room = _resize(_holder, HALVES, length)
    _holder[0] = None
    return room
