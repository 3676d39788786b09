"""The last pieces of a matrix, which stay on flash. `flock.stages.locating` has found and verified them.

It reads the partition itself, since the filesystem would read 128 bytes at a time.
"""

from flashbdev import bdev

if False:
    from collections.abc import Sequence
    from typing import Any


class Store:
    """Calling it brings a piece into the buffer that all stores share."""

    if False:
        # An address in the partition, and the view of the buffer that it fills. Making a view would allocate.
        parts: Sequence[Any]
        starts: Sequence[int]  # of each piece's parts, and then their end

    def __call__(self, piece: int) -> None:
        at, parts = self.starts[piece], self.parts
        while at < self.starts[piece + 1]:
            bdev.readblocks(0, parts[at + 1], parts[at])  # the offset may pass the block's end
            at += 2
