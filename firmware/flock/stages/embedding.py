"""A token's id, in two bytes, becomes its vector."""

from flock.kernels.vectors import pack
from flock.stages.chunk import Stage
from flock.stages.records import int16

if False:
    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flock.stages.token import Token
    from flockcore.formats import Header


class Embedding(Stage):
    """It does not learn."""

    table: "Matrix"

    def forward(self, chunk: "Chunk"):
        for token in chunk.tokens:
            self.look_up(token, int16(token.x)[0] & 65535)

    def look_up(self, token: "Token", row: int):
        pack(self.dim, self.table.row(row, token.out), token.out, token.x, False)


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 0, header.dim, 0, 0, 0


def read(reader: "Reader", limits: "Limits") -> Embedding:
    stage = reader.begin(Embedding)
    stage.in_bytes = 2
    stage.table = reader.matrix(stage.inner, stage.dim)
    return stage
