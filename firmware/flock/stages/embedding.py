"""A token's id, in two bytes, becomes its vector."""

from flock.kernels.vectors import pack
from flock.stages import chain

if False:
    from flock.stages.chain import Chunk
    from flock.stages.loader import Limits, Reader, Scratch
    from flockcore.formats import Header


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 1, header.dim, 0, 0


class Stage(chain.Stage):
    def __init__(self, reader: "Reader", scratch: "Scratch", limits: "Limits") -> None:
        super().__init__(reader, scratch, limits)
        self.in_bytes = 2
        self.table = reader.matrix(self.inner, self.dim)

    def forward(self, chunk: "Chunk", step: int) -> int:
        x, row = chunk.x, self.scratch.vectors[0]
        pack(self.dim, self.table.row(x[0] | x[1] << 8, row), row, x, False)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        return 0  # it does not learn
