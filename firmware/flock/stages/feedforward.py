"""The SwiGLU feed-forward network."""

from array import array

from flock import stages
from flock.kernels.vectors import multiply, normalise, pack, swiglu, unpack
from flock.stages.projection import norm_backward
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Header

_ONE = const(0x1FFFFFFF)

SIGMOIDS = array("H", range(129))  # sigmoid(i / 8) - 1/2, in Q15
power = 1 << 30
for i in range(129):
    SIGMOIDS[i] = ((1 << 46) // ((1 << 30) + power) + 1 >> 1) - 16384
    power = power * 947573834 >> 30
del array, i, power


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 4, max(header.dim, header.inner), 0, 0


def read(stage: "Stage", reader: "Reader", limits: "Limits") -> None:
    reader.begin(stage)
    stage.gain = reader.take(2 * stage.dim + 8)
    stage.saved = reader.saved(2 * stage.dim + 6, 2 * stage.inner + 2, 2 * stage.inner + 2)
    stage.gate = reader.projection(stage.inner, stage.dim)
    stage.up = reader.projection(stage.inner, stage.dim)
    stage.down = reader.projection(stage.dim, stage.inner)


def hand_over() -> "Any":
    own = globals()
    del own["hand_over"]
    return own.pop("needs"), own.pop("read")


class Stage(stages.Stage):
    if False:
        gain: bytearray
        saved: Sequence[Any]
        gate: Matrix
        up: Matrix
        down: Matrix

    def forward(self, chunk: "Chunk", step: int) -> int:
        dim, inner = self.dim, self.inner
        normed, hidden, out, _ = self.scratch.vectors
        unit, gate, up = self.saved[chunk.positions[0] % len(self.saved)]
        prepared = self.gate.prepare(normed, normalise(dim, _ONE, chunk.x, self.gain, unit, normed))
        pack(inner, self.gate.product(prepared, out), out, gate, False)
        pack(inner, self.up.product(prepared, out), out, up, False)
        prepared = self.down.prepare(hidden, swiglu(inner, False, gate, up, hidden, SIGMOIDS))
        pack(dim, self.down.product(prepared, out), out, chunk.x, True)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        dim, inner = self.dim, self.inner
        normed, hidden, gradient, out = self.scratch.vectors
        unit, by_up, by_gate = self.saved[chunk.positions[0] % len(self.saved)]
        exponent = swiglu(inner, True, by_up, by_gate, hidden, SIGMOIDS)
        exponent = self.down.backward(gradient, unpack(dim, chunk.x, gradient), hidden, exponent, out)
        packed = hidden  # which has served
        pack(inner, exponent, out, packed, False)
        normed_exponent = multiply(dim, unit, self.gain, normed)
        exponent = multiply(inner, packed, by_gate, gradient)
        through_gate = self.gate.backward(gradient, exponent, normed, normed_exponent, out)
        exponent = multiply(inner, packed, by_up, gradient)
        pack(dim, through_gate, out, packed, False)
        pack(dim, self.up.backward(gradient, exponent, normed, normed_exponent, out), out, packed, True)
        norm_backward(self, packed, unit, chunk.x, True)
        return 0
