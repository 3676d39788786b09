"""A token's id, in two bytes, becomes its vector."""

from flock import stages
from flock.kernels.vectors import pack

if False:
    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flockcore.formats import Header


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 1, header.dim, 0, 0


class Stage(stages.Stage):
    def __init__(self, reader: "Reader", limits: "Limits") -> None:
        reader.begin(self)
        self.in_bytes = 2
        self.table = reader.matrix(self.inner, self.dim)

    def forward(self, chunk: "Chunk", step: int) -> int:
        x, row = chunk.x, self.scratch.vectors[0]
        pack(self.dim, self.table.row(x[0] | x[1] << 8, row), row, x, False)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        return 0  # it does not learn
