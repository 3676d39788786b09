"""Finds where weights lie in the partition, by noting what a second copy of the filesystem reads for them.

That copy is never mounted, and cannot write. A file's blocks stay in place until it is written or removed.
"""

import struct
from array import array
from binascii import crc32

import uctypes
import vfs
from flashbdev import bdev

from flock.stages.flash import Store
from flockcore import const

if False:
    from collections.abc import Callable
    from typing import Any

_BLOCK_COUNT = const(4)
_BLOCK_SIZE = const(5)
_MOST_POINTERS = const(64)  # bytes of them in a block


class Reader:
    """A block device that remembers the last block read."""

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        self.block = block
        bdev.readblocks(block, buffer, offset)

    def ioctl(self, request: int, _: int) -> "int | None":
        return bdev.ioctl(request, 0) if request in (_BLOCK_COUNT, _BLOCK_SIZE) else 0


def _store(piece: bytearray, pieces: int, blocks: int) -> "Any":
    store, word = Store(), struct.calcsize("P")
    store.starts, store.parts = array("i", range(pieces + 1)), array("i", range(2 * (pieces + blocks)))
    store.view = memoryview(piece)[1:3]
    layout: Any = {"offset": word | uctypes.UINT32, "size": 2 * word | uctypes.UINT32}  # py/objarray.h
    store.fields = uctypes.struct(id(store.view), layout)
    if (store.fields.offset >> 8, store.fields.size) != (1, 2):
        raise OSError("weights cannot stay on flash with this MicroPython")
    return store


def load(matrices: "list[Any]", piece: bytearray, pause: "Callable[[], object]") -> None:
    """With each matrix come its path, its range there, a piece's size, and the file's CRC at both ends."""
    device: Any = Reader()
    try:
        filesystem, pointer = vfs.VfsLfs2(device), 4  # type: ignore[abstract]
    except OSError:
        filesystem, pointer = vfs.VfsFat(device), 0  # type: ignore[abstract, assignment]
    block, number, used = device.ioctl(_BLOCK_SIZE, 0), 0, 0
    pieces = sum(len(range(*each[2:5])) for each in matrices)
    store = _store(
        piece, pieces, sum((each[3] - each[2]) // (block - _MOST_POINTERS) + 1 for each in matrices)
    )
    sequencer = matrices[0][0].sequencer
    read, buffer = sequencer.word(store), sequencer.word(piece)
    for matrix, path, start, end, size, crc, expected in matrices:
        matrix.read, matrix.buffer, matrix.first_piece = read, buffer, number - len(matrix.pieces)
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
                    store.parts[used] = (device.block + 1) * block - (last - at)
                    store.parts[used + 1] = min(stop, last) - at
                    at, used = min(stop, last), used + 2
                store.starts[number + 1] = used
                store(number)
                crc = crc32(memoryview(piece)[: stop - first], crc)
                number += 1
        if crc != expected:
            raise OSError("weights cannot stay on this filesystem")
