"""A layer of a classifier. All but the first begin with a ReLU, and the last scores the row's `target`."""

from flock.kernels.vectors import copy, pack, relu, unpack
from flock.stages.chunk import Stage
from flock.stages.records import int16, int32
from flockcore import const

if False:
    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Buffer, Header

_HALVING_LOSS_BITS = const(14)  # 4 nats


class Dense(Stage):
    """A classifier's stages are all on one board, and its chunk has one row."""

    dense: "Matrix"
    bias: "Buffer"
    input: "Buffer"  # packed, before the ReLU

    def rectify(self, out: "Buffer") -> int:
        """Gives the matrix's input, and returns its exponent."""
        if not self.preceding:
            return unpack(self.dim, self.input, out)
        relu(self.dim, self.input, 0, out)
        return int16(self.input)[self.dim] - 14

    def forward(self, chunk: "Chunk"):
        row = chunk.tokens[0]
        copy(self.dim + 1, row.x, self.input)
        self.dense.prepare(row, self.rectify(row.input))
        self.dense.product(chunk.tokens)
        copy(self.inner + 1, self.bias, row.x)
        pack(self.inner, row.exponent, row.out, row.x, True)
        if not self.following:
            row.cross_entropy(self.inner, unpack(self.inner, row.x, row.out), chunk.powers, False)

    def backward(self, chunk: "Chunk"):
        row = chunk.tokens[0]
        if self.following:
            exponent = unpack(self.inner, row.x, row.out)
        else:  # a row's gradient is halved for every 4 nats of its loss
            int32(row.out)[row.target] -= 0x20000000
            exponent = -29 - (row.loss >> _HALVING_LOSS_BITS)
        if not self.preceding:
            self.dense.learn(row, row.out, exponent, row.input, self.rectify(row.input))
            return
        self.dense.prepare_gradient(row, row.out, exponent, row.input, self.rectify(row.input))
        self.dense.transposed(chunk.tokens)
        pack(self.dim, row.exponent + 1, row.out, row.x, False)
        relu(self.dim, self.input, row.x, row.input)


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 0, max(header.dim, header.inner), 0, 0, 0


def read(reader: "Reader", limits: "Limits") -> Dense:
    stage = reader.begin(Dense)
    stage.out_bytes = 2 * stage.inner + 2
    stage.dense = reader.projection(stage.inner, stage.dim)
    stage.bias, stage.input = reader.take(stage.out_bytes), bytearray(stage.in_bytes)
    return stage
