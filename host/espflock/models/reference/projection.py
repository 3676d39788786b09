"""A base matrix and its adapter."""

import itertools

import numpy as np

from espflock.models.quantise import Matrix, ceil_log2, input_bits
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import LOWEST, Ints, Vector

_BLOCK = 64  # Tokens whose 24-bit terms fit above a sum of 29 bits.


class Factor:
    """A, or the transpose of B: `rank` rows of Q14 masters."""

    def __init__(self, masters: Ints) -> None:
        self.masters = masters
        self.gradient = np.zeros_like(masters)

    def reduce(self, narrowed: Vector) -> Vector:
        return Vector(ar.exact_product(narrowed.values, self.masters.T), narrowed.exponent - 14)

    def expand(self, weights: Vector, onto: Vector) -> Vector:
        sums, narrowed = ar.make_room(onto, Vector(weights.values, weights.exponent - 14))
        return Vector(ar.word(sums.values + ar.exact_product(narrowed, self.masters)), sums.exponent)

    def gather(self, weights: Vector, vectors: Vector) -> None:
        """Sums a window's outer products, first token first, under an exponent that only rises."""
        offered = weights.exponent + vectors.exponent
        needed = (offered + ar.narrowing(weights.values))[:, 0]
        sums, exponent = np.zeros_like(self.masters), LOWEST
        for block in range(0, len(needed), _BLOCK):
            if block:
                shift = max(ar.narrowing(sums.ravel(), 29, 60).item(), 0)
                sums, exponent = ar.rounded(sums, shift), exponent + shift
            running = np.maximum.accumulate(np.maximum(needed[block : block + _BLOCK], exponent))
            start = block
            for raised, run in itertools.groupby(running.tolist()):
                tokens = slice(start, start := start + len(list(run)))
                if raised > exponent:
                    sums, exponent = ar.rounded(sums, raised - exponent), raised
                narrowed = ar.rounded(weights.values[tokens], exponent - offered[tokens])
                sums = ar.word(sums + ar.exact_product(narrowed.T, vectors.values[tokens]))
        self.gradient = sums

    def update(self, rate: int) -> None:
        shift = ar.narrowing(self.gradient.ravel(), 29, ceil_log2(self.gradient.size) + 10)
        self.masters = ar.descend(self.masters, ar.rounded(self.gradient, shift), rate)


class Projection:
    def __init__(self, matrix: Matrix, lora: tuple[Factor, Factor] | None = None) -> None:
        self.matrix = matrix
        self.lora = lora

    def prepare(self, inputs: Vector) -> Vector:
        return ar.prepare(inputs, input_bits(self.matrix.weights.shape[1]))

    def forward(self, inputs: Vector, odd: Vector) -> Vector:
        out = ar.product(self.matrix, odd)
        if self.lora is None:
            return out
        a, b = self.lora
        return b.expand(a.reduce(ar.narrow(inputs)), out)

    def backward(self, slope: Vector, inputs: Vector) -> Vector:
        out = ar.transposed(self.matrix, slope, input_bits(len(self.matrix.weights)))
        if self.lora is None:
            return out
        a, b = self.lora
        inputs, slope = ar.narrow(inputs), ar.narrow(slope)
        middle, middle_slope = a.reduce(inputs), b.reduce(slope)
        b.gather(middle, slope)
        a.gather(middle_slope, inputs)
        return a.expand(middle_slope, out)
