"""The SwiGLU feed-forward network."""

from array import array

from flock import stages
from flock.kernels.language import normalise, swiglu
from flock.kernels.vectors import multiply, pack, unpack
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
    return 2 * limits.training, max(header.dim, header.inner), 0, 0, 0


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
        tokens, saved = chunk.tokens, self.saved  # for each token: the unit, the gate and `up`
        for token in tokens:
            self.gate.prepare(
                token, normalise(dim, _ONE, token.x, self.gain, saved[token.number][0], token.input)
            )
        for token in self.gate.product(tokens):
            pack(inner, token.exponent, token.out, saved[token.number][1], False)
        for token in self.up.product(tokens):
            _, gate, up = saved[token.number]
            pack(inner, token.exponent, token.out, up, False)
            if chunk.last is not self:
                self.down.prepare(token, swiglu(inner, False, gate, up, token.input, SIGMOIDS))
        if chunk.last is not self:
            for token in self.down.product(tokens):
                pack(dim, token.exponent, token.out, token.x, True)
        return 0

    def backward(self, chunk: "Chunk", step: int) -> int:
        """A token's `input` holds the packed gradient of the hidden vector, and then that of the normed."""
        dim, inner, gain = self.dim, self.inner, self.gain
        tokens, saved, gradient = chunk.tokens, self.saved, self.scratch.vectors[0]
        for token in tokens:
            _, by_up, by_gate = saved[token.number]
            exponent = swiglu(inner, True, by_up, by_gate, token.out, SIGMOIDS)
            self.down.prepare_gradient(token, gradient, unpack(dim, token.x, gradient), token.out, exponent)
        for token in self.down.transposed(tokens):
            unit, _, by_gate = saved[token.number]
            pack(inner, token.exponent, token.out, token.input, False)
            exponent = multiply(inner, token.input, by_gate, gradient)
            self.gate.prepare_gradient(
                token, gradient, exponent, token.out, multiply(dim, unit, gain, token.out)
            )
        for token in self.gate.transposed(tokens):
            unit, by_up, _ = saved[token.number]
            exponent = multiply(inner, token.input, by_up, gradient)
            pack(dim, token.exponent, token.out, token.input, False)
            self.up.prepare_gradient(
                token, gradient, exponent, token.out, multiply(dim, unit, gain, token.out)
            )
        for token in self.up.transposed(tokens):
            norm_backward(self, token, True)
        return 0
