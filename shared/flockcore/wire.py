"""Frames in a stream of bytes: a mark, the length, its complement, the frame, its CRC-32."""

import struct
from binascii import crc32

from flockcore import const
from flockcore.frames import check_crc

if False:
    from flockcore.frames import Buffer

IDLE_BAUD = 115_200
LEASE_MS = 3000  # for which the rate in a greeting holds

_MARK = const(b"\xa5")


def wrap(frame: "Buffer") -> bytearray:
    size = len(frame)
    data = bytearray(size + 7)
    data[0], data[1], data[2] = _MARK[0], size, size ^ 255
    data[3:-4] = frame
    struct.pack_into("<I", data, size + 3, crc32(frame))
    return data


class Unwrapper:
    """Finds the next good frame after noise, or after bytes were lost."""

    def __init__(self) -> None:
        self.pending = b""
        self.damaged = 0

    def take(self) -> "Buffer | None":
        """The first whole frame in `pending`."""
        while len(self.pending) >= 3:
            data = self.pending
            if data.startswith(_MARK) and data[1] ^ data[2] == 255:
                end = data[1] + 7
                if len(data) < end:
                    break
                frame = check_crc(memoryview(data)[3:end])
                if frame:
                    self.pending = data[end:]
                    return frame
                self.damaged += 1
            start = data.find(_MARK, 1)
            self.pending = data[start:] if start > 0 else b""
        return None
