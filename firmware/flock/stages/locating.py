"""Finds where weights lie in the partition, by noting what a second copy of the filesystem reads for them.

That copy is never mounted, and cannot write. A file's blocks stay in place until it is written or removed.
"""

from binascii import crc32

import vfs
from flashbdev import bdev

from flock.stages.flash import Store
from flockcore import const

if False:
    from collections.abc import Callable
    from typing import Any

_BLOCK_COUNT = const(4)
_BLOCK_SIZE = const(5)


class Reader:
    """A block device that remembers the last block read."""

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        self.block = block
        bdev.readblocks(block, buffer, offset)

    def ioctl(self, request: int, _: int) -> "int | None":
        return bdev.ioctl(request, 0) if request in (_BLOCK_COUNT, _BLOCK_SIZE) else 0


def load(matrices: "list[Any]", piece: bytearray, pause: "Callable[[], object]") -> None:
    """With each matrix come its path, its range there, a piece's size, and the file's CRC at both ends."""
    device: Any = Reader()
    try:
        filesystem, pointer = vfs.VfsLfs2(device), 4  # type: ignore[abstract]
    except OSError:
        filesystem, pointer = vfs.VfsFat(device), 0  # type: ignore[abstract, assignment]
    block, whole = device.ioctl(_BLOCK_SIZE, 0), memoryview(piece)
    for matrix, path, start, end, size, crc, expected in matrices:
        parts: list[Any] = []
        starts = [0]
        full = whole[:size]
        index = last = 0  # of the file's next block, and where in the file that begins
        with filesystem.open(path, "rb") as file:
            for first in range(start, end, size):
                pause()
                at, stop = first, min(first + size, end)
                while at < stop:
                    if last <= at:
                        while last <= at:
                            # littlefs begins block n > 0 with one pointer more than n has factors of 2.
                            last += block - (index and pointer * (len(bin(index & -index)) - 2))
                            index += 1
                        file.seek(at)
                        file.read(1)
                    count = min(stop, last) - at
                    view = full if count == size else whole[at - first : at - first + count]
                    parts += (device.block + 1) * block - (last - at), view
                    at += count
                starts.append(len(parts))
        store = matrix.read = Store()
        matrix.buffer, store.parts, store.starts = piece, tuple(parts), tuple(starts)
        for index, first in enumerate(range(start, end, size)):
            pause()
            store(index)
            crc = crc32(whole[: min(size, end - first)], crc)
        if crc != expected:
            raise OSError("weights cannot stay on this filesystem")
