"""What a language model's stages have after the embedding: each begins with an RMSNorm."""

from flock.kernels.language import consolidate, normalise, normalise_backward
from flock.kernels.vectors import multiply, pack
from flock.stages.chunk import Stage
from flock.stages.records import int16
from flockcore import const

if False:
    from collections.abc import Sequence

    from flock.stages.chunk import Chunk
    from flock.stages.factor import Factor
    from flock.stages.matrix import Matrix
    from flock.stages.token import Token
    from flockcore.formats import Buffer

_ONE = const(0x1FFFFFFF)


class Normed(Stage):
    gain: "Buffer"
    saved: "Sequence[Sequence[Buffer]]"  # for each token: its unit vector, and what its kind adds

    def norm(self, token: "Token", matrix: "Matrix"):
        """Makes the normed vector the token's `input`, ready for that matrix."""
        unit = self.saved[token.place][0]
        matrix.prepare(token, normalise(self.dim, _ONE, token.x, self.gain, unit, token.input))

    def norm_backward(self, token: "Token", add: bool):
        """From the gradient of the normed vector, in the token's `out`, to that of its input, in its `x`.

        With `add`, a packed part of the first lies in its `input`, and of the second in its `x`.
        """
        pack(self.dim, token.exponent, token.out, token.input, add)
        pack(self.dim, multiply(self.dim, token.input, self.gain, token.out), token.out, token.input, False)
        shift, unit = int16(self.gain)[self.dim + 3], self.saved[token.place][0]
        pack(
            self.dim,
            normalise_backward(self.dim, shift, token.input, unit, token.out),
            token.out,
            token.x,
            add,
        )

    def consolidate(self, factor: "Factor", chunk: "Chunk"):
        if factor.prior:
            size, pull = factor.rank * factor.width, -1 if chunk.measures else chunk.pull
            consolidate(size, pull, factor.masters, factor.gradient, factor.prior, factor.importance)
