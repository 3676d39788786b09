"""A layer of a classifier. All but the first begin with a ReLU, and the last scores the chunk's `target`."""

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
    return 2, max(header.dim, header.inner), header.inner, 0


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
        s, inner = self.scratch, self.inner
        x, out = s.vectors[0], s.vectors[1]
        pack_into(self.sizes[0], self.saved, 0, chunk.x)
        exponent = self.dense.product(self.dense.prepare(x, self.rectify(x)), out)
        pack_into(self.sizes[1], chunk.x, 0, self.bias)
        pack(inner, exponent, out, chunk.x, True)
        if self.is_last:
            cross_entropy(s, inner, unpack(inner, chunk.x, s.scores), chunk)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        gradient, x, out = self.scratch.scores, self.scratch.vectors[0], self.scratch.vectors[1]
        if self.is_last:  # a row's gradient is halved for every 4 nats of its loss
            gradient[chunk.target] -= 0x20000000
            exponent = -29 - (chunk.loss >> _HALVING_LOSS_BITS)
        else:
            exponent = unpack(self.inner, chunk.x, gradient)
        exponent = self.dense.backward(gradient, exponent, x, self.rectify(x), None if self.is_first else out)
        if not self.is_first:
            pack(self.dim, exponent + 1, out, chunk.x, False)
            relu(self.dim, self.saved, chunk.x, x)
        return 0
