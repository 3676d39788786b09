"""The pieces of a board's weights that stay on flash. `flock.stages.locating` has found and verified them.

It reads the partition itself, since the filesystem would read 128 bytes at a time.
"""

from flashbdev import bdev

if False:
    from collections.abc import Sequence
    from typing import Any


class Store:
    """Calling it brings a piece into its one buffer. A block's end divides a piece into parts."""

    if False:
        parts: Sequence[int]  # of each: its address in the partition, and its size
        starts: Sequence[int]  # of each piece's parts, and then their end
        # A new view of the buffer for each part would allocate, so one view is moved.
        view: memoryview
        fields: Any  # of that view: its `offset` above its type, and its `size`

    def __call__(self, piece: int) -> None:
        at, fields, filled = self.starts[piece], self.fields, 0
        while at < self.starts[piece + 1]:
            fields.offset, fields.size = filled << 8 | fields.offset & 255, self.parts[at + 1]
            bdev.readblocks(0, self.view, self.parts[at])  # the offset may pass the block's end
            filled += fields.size
            at += 2
