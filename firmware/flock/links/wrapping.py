"""Wraps a frame for a wire, as `flockcore.wire` describes.

`binascii.crc32` would allocate its result, which is seldom a small integer on a chip.
"""

from array import array
from binascii import crc32

import micropython

from flockcore import const

_MARK = const(0xA5)

TABLE = array("I", (crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)))


@micropython.viper
def wrap(v: uint, table: ptr32, frame: ptr8, target: ptr8):
    # It starts at the second byte of `target`, so that the frame's words are aligned there.
    # `v` brings the frame's size and then holds the CRC, since it lives in a register.
    size = int(v)
    v = uint(0xFFFF)
    v = v << 16 | v
    at = 0
    words = 0 if int(frame) & 3 else size >> 2
    while at < words:
        word = ptr32(frame)[at]
        at += 1
        ptr32(target)[at] = word
        v ^= uint(word)
        v = uint(table[v & 255]) ^ v >> 8
        v = uint(table[v & 255]) ^ v >> 8
        v = uint(table[v & 255]) ^ v >> 8
        v = uint(table[v & 255]) ^ v >> 8
    at <<= 2
    while at < size + 4:
        if at < size:
            word = frame[at]
            v = uint(table[(v ^ uint(word)) & 255]) ^ v >> 8
        else:
            word = int(v) ^ 255
            v >>= 8
        target[at + 4] = word
        at += 1
    target[1] = _MARK + (size >> 8)
    target[2] = size
    target[3] = size ^ 255
