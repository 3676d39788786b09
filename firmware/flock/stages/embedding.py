"""From a token to its vector."""

from flock.kernels.matrix import lookup
from flock.kernels.vector import pack
from flock.stages.projection import Projection
from flock.stages.scratch import Scratch
from flockcore import shard


class Stage:
    adapter = None

    def __init__(self, reader: shard.Reader, scratch: Scratch, adapter: None) -> None:
        self.dim = reader.header.dim
        self.table = scratch.embedding = Projection(reader, scratch, reader.header.inner, self.dim)

    def embed(self, x: "shard.Buffer", token: int):
        table, out = self.table, self.table.scratch.first
        row = token % table.step
        start = (row & -16) * table.width + (row & 15)
        lookup(self.dim, table.scales[token], table.pieces[token // table.step], start, out)
        pack(self.dim, table.exponent, out, x, False)
