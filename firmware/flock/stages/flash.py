"""A matrix's store whose last pieces stay on flash. `flock.stages.locating` has found and verified them.

It reads the partition itself, since the filesystem would read 128 bytes at a time.
"""

from flashbdev import bdev

if False:
    from collections.abc import Sequence
    from typing import Any


class Store:
    if False:
        held: Sequence[bytearray]  # the first pieces
        piece: bytearray  # which all stores share
        # An address in the partition, and the view of `piece` that it fills. Making a view would allocate.
        parts: Sequence[Any]
        starts: Sequence[int]  # of each piece's parts, and then their end

    def __getitem__(self, piece: int) -> bytearray:
        piece -= len(self.held)
        if piece < 0:
            return self.held[piece]
        at, parts = self.starts[piece], self.parts
        while at < self.starts[piece + 1]:
            bdev.readblocks(0, parts[at + 1], parts[at])  # the offset may pass the block's end
            at += 2
        return self.piece
