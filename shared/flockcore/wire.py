"""Frames in a stream of bytes: a mark, the length's low byte, its complement, the frame, its CRC-32.

The mark is A5 plus the length's high byte. `flock.links.wrapping` writes this.
"""

from binascii import crc32

from flockcore import const, frames

if False:
    from collections.abc import Callable
    from typing import Any

    from flockcore.frames import Buffer

IDLE_BAUD = 115_200
BAUDS = (2_000_000, 921_600, 460_800, IDLE_BAUD)  # that are tried
FAST_BAUD = 460_800  # from which a window of long frames takes less than a first timeout
LEASE_MS = 3000  # for which the rate in a greeting holds

_MARK = const(0xA5)
WRAPPING = 7  # bytes
_START = const(3)
_READ_BYTES = const(256)


class Unwrapper:
    """Finds the next good frame after noise, or after bytes were lost.

    Bytes stay in the driver's ring until all of a frame is there. `ready` counts them.
    """

    def __init__(self, ready: "Callable[[], int]", readinto: "Callable[[Any], Any]", longest: int) -> None:
        self.any, self.readinto, self.longest = ready, readinto, longest
        self.data = memoryview(bytearray(longest + 4))
        self.start = self.data[:_START]
        self.views: dict[int, Any] = {}  # by size: a frame with its CRC, and without
        self.size = 0  # of the frame that has begun
        self.pending = b""  # what has left the ring, and must be searched
        self.damaged = 0

    def take(self, ready: int) -> "memoryview | None":
        """The next frame, which is valid until the next call. The ring holds at least `ready` bytes."""
        while True:
            size = self.size
            if self.pending:
                ready = 0
            if not size:
                data = self.start
                ready -= _START
                if ready >= 0:
                    self.readinto(data)
                elif not self.fill(data):
                    return None
                size = self.size_at(data, 0)
            if size:
                data, frame = self.views.get(size) or self.cut(size)
                if ready >= size + 4:
                    self.readinto(data)
                elif not self.fill(data):
                    self.size = size
                    return None
                self.size = 0
                if crc32(data) == frames.CRC_OF_CHECKED_DATA and data[0] & 0xF0 == frames.VERSION:
                    return frame  # type: ignore[no-any-return]
                self.damaged += 1
            if not self.search(bytes(data)[not size :]):
                return None  # noise from a loose wire must not hold the board

    def size_at(self, data: "Buffer", at: int) -> int:
        """Of the frame whose mark may be there, or 0."""
        size = data[at] - _MARK << 8 | data[at + 1]
        return size if frames.HEADER <= size <= self.longest and data[at + 2] ^ size & 255 == 255 else 0

    def cut(self, size: int) -> "Any":
        return frames.remember(self.views, size, (self.data[: size + 4], self.data[:size]))

    def fill(self, data: memoryview) -> bool:
        """False while too few bytes have come."""
        size, seen = len(data), -1
        if not self.pending:
            while seen < (ready := self.any()) < size:  # the next may be here already
                seen = ready
            return ready >= size and bool(self.readinto(data))
        while len(self.pending) < size and self.any():
            self.read(size - len(self.pending))
        if len(self.pending) < size:
            return False
        data[:] = self.pending[:size]
        self.pending = self.pending[size:]
        return True

    def read(self, size: int = _READ_BYTES) -> None:
        """Takes up to so many bytes out of the ring."""
        data = bytearray(min(size, self.any()))
        self.pending += data[: self.readinto(data) or 0]

    def search(self, data: bytes) -> bool:
        """Drops all before the next start of a frame, from `data` on. False if it has found none."""
        self.pending = data + self.pending
        if len(self.pending) < _READ_BYTES and self.any():
            self.read()
        data, at = self.pending, 0
        last = len(data) - _START
        while at <= last and not (data[at] & 0xF0 == _MARK & 0xF0 and self.size_at(data, at)):
            at += 1
        self.pending = data[at:]
        return at <= last
