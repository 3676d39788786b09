"""What learning takes: the loss, a norm's gradient, and a matrix with a MicroLoRA adapter.

An adapted matrix's output gains B(A(input)). They share a module, as each module costs heap.
"""

from flock import kernels
from flock.kernels.products import dots, mix, outer
from flock.kernels.vectors import descend, largest, multiply, narrow, pack, scale, softmax
from flock.stages.matrix import Matrix, ceil_log2
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    import flock.kernels.language  # noqa: F401
    from flock.stages.matrix import Token, Tokens
    from flockcore.formats import Buffer

_LOWEST = const(-0x100000)  # below any exponent
_MAX_GAP = const(0x100000)  # 256 bits, in Q12


def cross_entropy(token: "Token", count: int, exponent: int, powers: "Buffer", fine: bool):
    """Sets the token's `top` and `loss`. The base-2 logits in its `out` become probabilities in Q29."""
    if token.target >= count:
        raise IndexError
    scores = token.out
    token.top = largest(count, scores)
    bits = (scores[token.top] >> 1) - (scores[token.target] >> 1)
    shift = -13 - exponent
    bits = min(bits >> shift if shift >= 0 else min(bits, _MAX_GAP) << min(-shift, 9), _MAX_GAP)
    total: int = softmax(count, exponent, scores, 1, powers, 29, fine)
    # Add log2(total): its whole part, then a polynomial for the rest.
    while total >> 15:
        total >>= 1
        bits += 4096
    total -= 16384
    series = 1389
    for coefficient in (5335, 11141, 23577):
        series = coefficient - (series * total >> 14)
    bits += series * total + 32768 >> 16
    token.loss = bits * 355 - (bits * 7 >> 6) + 256 >> 9  # times ln 2


def norm_backward(stage: "Any", token: "Token", add: bool):
    """From the gradient of an RMSNorm's output, in the token's `out`, to that of its input, in its `x`.

    With `add`, a packed part of the first lies in its `input`, and of the second in its `x`.
    """
    dim, gain = stage.dim, stage.gain
    packed, wide = token.input, token.out
    pack(dim, token.exponent, wide, packed, add)
    pack(dim, multiply(dim, packed, gain, wide), wide, packed, False)
    pack(
        dim,
        kernels.language.normalise_backward(dim, gain[-2], packed, stage.saved[token.number][0], wide),
        wide,
        token.x,
        add,
    )


def make_room(
    total: bytearray, size: int, exponent: int, weights: bytearray, count: int, offered: int, out: bytearray
) -> int:
    """Narrows `weights` into `out` so that terms made from them can be added to `total`.

    `exponent` is that of `total`, and `offered` that of the terms before narrowing. Returns the one that
    both end with.
    """
    offered += narrow(count, exponent - offered, weights, 0, out, 12, 15)
    if offered > exponent:
        narrow(size, offered - exponent, total, 0, total, 30, 60)
    return offered


class Factor:
    """A, or the transpose of B: `rank` rows of Q14 masters. The loader fills it in."""

    prior: "Sequence[Buffer]" = ()  # earlier masters, and their importance

    if False:
        masters: Buffer
        rank: int
        width: int
        middle: bytearray  # which all share
        weights: bytearray  # likewise
        gradient: bytearray
        exponent: int
        terms: int  # summed in `gradient` since the last update

    def reduce(self, vector: "Buffer", out: "Buffer", middle: bytearray) -> int:
        """Narrows `vector` into `out`, and returns the shift. `middle` becomes its product with each row."""
        shift: int = narrow(self.width, _LOWEST, vector, 0, out, 12, 15)
        dots(self.masters, out, middle, self.rank, self.width, 1)
        return shift

    def expand(self, weights: bytearray, offered: int, out: "Buffer", exponent: int) -> int:
        """Adds the weighted rows to `out`, and returns its exponent."""
        exponent = make_room(out, self.width, exponent, weights, self.rank, offered - 14, self.weights)
        mix(self.masters, out, 0, self.weights, self.rank, self.width, 1, True)
        return exponent

    def gather(self, weights: bytearray, vector: bytearray, offered: int):
        """Adds their outer product to the gradient."""
        total, size, terms = self.gradient, self.rank * self.width, self.terms
        if not terms:
            self.exponent = _LOWEST  # so any old sum is shifted out
        elif not terms & 63:  # 64 terms of 24 bits fit above a sum of 29
            self.exponent += narrow(size, 0, total, 0, total, 29, 60)
        self.exponent = make_room(total, size, self.exponent, weights, self.rank, offered, self.weights)
        outer(total, vector, self.weights, self.rank, self.width)
        self.terms = terms + 1

    def update(self, squares: "Buffer", settings: "Sequence[int]"):
        """The packed number in `squares` gains the gradient's squared length."""
        rate, decay, pull, clip, measures = settings
        total, size = self.gradient, self.rank * self.width
        bits = ceil_log2(size)
        down = max(bits - 4, 0)  # the squares sum to at most the largest magnitude times the sum of all
        exponent = self.exponent + narrow(size, _LOWEST, total, 0, total, 15, bits + 10)
        scale(size, rate, total, clip, down, self.weights)
        pack(1, 2 * exponent + down, self.weights, squares, True)
        if self.prior:
            kernels.language.consolidate(
                size, -1 if measures else pull, self.masters, total, self.prior[0], self.prior[1]
            )
        descend(size, decay, self.masters, total)
        self.terms = 0


class Projection(Matrix):
    """Its `factors` are A and B."""

    def product(self, tokens: "Tokens", row: int = 0, end: int = 0) -> "Tokens":
        """It takes all rows at once, and `out` must have room for the input too."""
        a, b = self.factors
        for token in tokens:
            token.offered = token.input_exponent + a.reduce(token.input, token.out, token.middle) - 14
        for token in Matrix.product(self, tokens):
            token.exponent = b.expand(token.middle, token.offered, token.out, token.exponent)
        return tokens

    def learn(self, token: "Token", gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int):
        a, b = self.factors
        token.offered = exponent + b.reduce(gradient, gradient, token.middle) - 14
        x_exponent += a.reduce(x, x, a.middle) + token.offered
        b.gather(a.middle, gradient, x_exponent)
        a.gather(token.middle, x, x_exponent)

    def transposed(self, tokens: "Tokens", row: int = 0, end: int = 0) -> "Tokens":
        for token in Matrix.transposed(self, tokens):
            token.exponent = self.factors[0].expand(token.middle, token.offered, token.out, token.exponent)
        return tokens
