"""A layer of a classifier. All but the first begin with a ReLU, and the last scores the row's `target`."""

from array import array
from struct import pack_into

from flock import stages
from flock.kernels.vectors import pack, relu, unpack
from flock.stages.projection import cross_entropy
from flockcore import const

if False:
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Buffer, Header

_HALVING_LOSS_BITS = const(14)  # 4 nats


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 0, max(header.dim, header.inner), 0, 0, 0


def read(stage: "Stage", reader: "Reader", limits: "Limits") -> None:
    reader.begin(stage)
    stage.out_bytes = 2 * stage.inner + 2
    stage.is_first = stage.is_last = True
    for other in reader.earlier:
        if isinstance(other, Stage):
            other.is_last = stage.is_first = False
    stage.dense = reader.projection(stage.inner, stage.dim)
    stage.bias = reader.take(stage.out_bytes)
    stage.saved = array("h", bytes(stage.in_bytes))  # before the ReLU
    stage.sizes = "%ds" % stage.in_bytes, "%ds" % stage.out_bytes  # for copies, since a slice allocates


def hand_over() -> "Any":
    own = globals()
    del own["hand_over"]
    return own.pop("needs"), own.pop("read")


class Stage(stages.Stage):
    if False:
        is_first: bool
        is_last: bool
        dense: Matrix
        bias: bytearray
        saved: array[int]
        sizes: tuple[str, str]

    def rectify(self, out: "Buffer") -> int:
        """Gives the matrix's input, and returns its exponent."""
        if self.is_first:
            return unpack(self.dim, self.saved, out)
        relu(self.dim, self.saved, 0, out)
        return self.saved[-1] - 14

    def forward(self, chunk: "Chunk", step: int) -> int:
        """A chunk has one row."""
        row, inner = chunk.tokens[0], self.inner
        pack_into(self.sizes[0], self.saved, 0, row.x)
        self.dense.prepare(row, self.rectify(row.input))
        self.dense.product(chunk.tokens)
        pack_into(self.sizes[1], row.x, 0, self.bias)
        pack(inner, row.exponent, row.out, row.x, True)
        if self.is_last:
            cross_entropy(row, inner, unpack(inner, row.x, row.out), self.scratch.powers, False)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        row = chunk.tokens[0]
        if self.is_last:  # a row's gradient is halved for every 4 nats of its loss
            row.out[row.target] -= 0x20000000
            exponent = -29 - (row.loss >> _HALVING_LOSS_BITS)
        else:
            exponent = unpack(self.inner, row.x, row.out)
        if self.is_first:
            self.dense.learn(row, row.out, exponent, row.input, self.rectify(row.input))
            return 0
        self.dense.prepare_gradient(row, row.out, exponent, row.input, self.rectify(row.input))
        self.dense.transposed(chunk.tokens)
        pack(self.dim, row.exponent + 1, row.out, row.x, False)
        relu(self.dim, self.saved, row.x, row.input)
        return 0
