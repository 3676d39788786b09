"""The SwiGLU feed-forward network."""

from array import array

from flock.kernels.language import swiglu
from flock.kernels.vectors import multiply, pack, unpack
from flock.stages.normed import Normed

if False:
    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Buffer, Header

SIGMOIDS = array("H", range(129))  # sigmoid(i / 8) - 1/2, in Q15
power = 1 << 30
for i in range(129):
    SIGMOIDS[i] = ((1 << 46) // ((1 << 30) + power) + 1 >> 1) - 16384
    power = power * 947573834 >> 30


class FeedForward(Normed):
    """It saves the gate and `up` of each token."""

    gate: "Matrix"
    up: "Matrix"
    down: "Matrix"
    sigmoids: "Buffer"

    def forward(self, chunk: "Chunk"):
        for token in chunk.tokens:
            self.norm(token, self.gate)
        for token in self.gate.product(chunk.tokens):
            pack(self.inner, token.exponent, token.out, self.saved[token.place][1], False)
        for token in self.up.product(chunk.tokens):
            _, gate, up = self.saved[token.place]
            pack(self.inner, token.exponent, token.out, up, False)
            if chunk.last is not self:
                self.down.prepare(token, swiglu(self.inner, False, gate, up, token.input, self.sigmoids))
        if chunk.last is not self:
            for token in self.down.product(chunk.tokens):
                pack(self.dim, token.exponent, token.out, token.x, True)

    def backward(self, chunk: "Chunk"):
        """A token's `input` holds the packed gradient of the hidden vector, and then that of the normed."""
        dim, inner, gradient = self.dim, self.inner, chunk.vectors[0]
        for token in chunk.tokens:
            _, by_up, by_gate = self.saved[token.place]
            exponent = swiglu(inner, True, by_up, by_gate, token.out, self.sigmoids)
            self.down.prepare_gradient(token, gradient, unpack(dim, token.x, gradient), token.out, exponent)
        for token in self.down.transposed(chunk.tokens):
            unit, _, by_gate = self.saved[token.place]
            pack(inner, token.exponent, token.out, token.input, False)
            exponent = multiply(inner, token.input, by_gate, gradient)
            normed = multiply(dim, unit, self.gain, token.out)
            self.gate.prepare_gradient(token, gradient, exponent, token.out, normed)
        for token in self.gate.transposed(chunk.tokens):
            unit, by_up, _ = self.saved[token.place]
            exponent = multiply(inner, token.input, by_up, gradient)
            pack(dim, token.exponent, token.out, token.input, False)
            normed = multiply(dim, unit, self.gain, token.out)
            self.up.prepare_gradient(token, gradient, exponent, token.out, normed)
        for token in self.up.transposed(chunk.tokens):
            self.norm_backward(token, True)


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 2 * limits.training, max(header.dim, header.inner), 0, 0, 0


def read(reader: "Reader", limits: "Limits") -> FeedForward:
    stage = reader.begin(FeedForward)
    dim, inner = stage.dim, stage.inner
    stage.gain, stage.sigmoids = reader.take(2 * dim + 8), SIGMOIDS
    stage.saved = reader.saved(2 * dim + 6, 2 * inner + 2, 2 * inner + 2)
    stage.gate = reader.projection(inner, dim)
    stage.up = reader.projection(inner, dim)
    stage.down = reader.projection(dim, inner)
    return stage
