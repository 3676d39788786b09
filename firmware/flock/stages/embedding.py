"""A token's id, in two bytes, becomes its vector."""

from flock import stages
from flock.kernels.vectors import pack

if False:
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Header


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 0, header.dim, 0, 0, 0


def read(stage: "Stage", reader: "Reader", limits: "Limits") -> None:
    reader.begin(stage)
    stage.in_bytes = 2
    stage.table = reader.matrix(stage.inner, stage.dim)


def hand_over() -> "Any":
    own = globals()
    del own["hand_over"]
    return own.pop("needs"), own.pop("read")


class Stage(stages.Stage):
    if False:
        table: Matrix

    def forward(self, chunk: "Chunk", step: int) -> int:
        for token in chunk.tokens:
            x = token.x
            pack(self.dim, self.table.row(x[0] | x[1] << 8, token.out), token.out, x, False)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        return 0  # it does not learn
