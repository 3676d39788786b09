"""What the reference's stages share: base matrices with their adapters."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from espflock.models.adapter import Adapter
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import LOWEST, Ints, Vector
from espflock.models.reference.fixed import Update

if TYPE_CHECKING:
    from espflock.models.stages.matrix import Matrix
    from espflock.models.stages.spec import StageSpec

Cache = dict[object, tuple[Ints, Ints]]  # What each stage keeps of one text so far.
Order = slice | tuple[Ints, Ints]  # Picks tokens; from several windows, by their windows and positions.

_BLOCK = 64  # Tokens whose 24-bit terms fit above a sum of 29 bits.


class Factor:
    """A, or the transpose of B: `rank` rows of Q14 masters."""

    def __init__(self, adapter: Adapter, name: str) -> None:
        self.masters = adapter.rows(name)
        self.prior = adapter.prior.adapter.rows(name) if adapter.prior else None
        self.importance = adapter.prior.importance.rows(name) if adapter.prior else 0 * self.masters
        self.offered: tuple[Vector, Vector]  # by the latest backward pass
        self._clear()

    def _clear(self) -> None:
        self.gradient, self.exponent, self.terms = np.zeros_like(self.masters), LOWEST, 0

    def reduce(self, narrowed: Vector) -> Vector:
        return Vector(ar.exact_product(narrowed.values, self.masters.T), narrowed.exponent - 14)

    def expand(self, weights: Vector, onto: Vector) -> Vector:
        sums, narrowed = ar.make_room(onto, Vector(weights.values, weights.exponent - 14))
        return Vector(ar.word(sums.values + ar.exact_product(narrowed, self.masters)), sums.exponent)

    def gather(self, order: Order) -> None:
        """Sums the tokens' outer products `offered` in that order, under an exponent that only rises."""
        weights, vectors = (Vector(each.values[order], each.exponent[order]) for each in self.offered)
        offered = weights.exponent + vectors.exponent
        needed = (offered + ar.narrowing(weights.values))[:, 0]
        sums, exponent, first = self.gradient, self.exponent, 0
        while first < len(needed):
            if self.terms and not self.terms % _BLOCK:
                shift = max(ar.narrowing(sums.ravel(), 29, 60).item(), 0)
                sums, exponent = ar.rounded(sums, shift), exponent + shift
            block = needed[first : first + _BLOCK - self.terms % _BLOCK]
            self.terms += len(block)
            for raised, run in itertools.groupby(np.maximum.accumulate(np.maximum(block, exponent)).tolist()):
                tokens = slice(first, first := first + len(list(run)))
                if raised > exponent:
                    sums, exponent = ar.rounded(sums, raised - exponent), raised
                narrowed = ar.rounded(weights.values[tokens], exponent - offered[tokens])
                sums = ar.word(sums + ar.exact_product(narrowed.T, vectors.values[tokens]))
        self.gradient, self.exponent = sums, exponent

    def update(self, update: Update) -> Vector:
        """Returns the gradient's squared length."""
        bits = ar.ceil_log2(self.gradient.size)
        shift, down = ar.narrowing(self.gradient.ravel(), 15, bits + 10), max(bits - 4, 0)
        gradient = ar.rounded(self.gradient, shift)
        squares = Vector(ar.total(ar.word(gradient**2).ravel() >> down), 2 * (self.exponent + shift) + down)
        steps = ar.scale(gradient, update.rate, update.clip)
        if self.prior is not None and update.measures:
            self.importance, steps = ar.gain_importance(self.importance, steps), 0 * steps
        elif self.prior is not None:
            steps = ar.pull_back(steps, self.masters - self.prior, self.importance, update.pull)
        self.masters = ar.descend(self.masters, steps, update.decay)
        self._clear()
        return squares


class Projection:
    def __init__(self, matrix: "Matrix") -> None:
        self.matrix, self.prepare = matrix, matrix.prepare
        self.lora: tuple[Factor, Factor] | None = None
        self._latest: tuple[Vector, Vector, Vector]  # inputs, those narrowed, and their product with A

    def forward(self, inputs: Vector, prepared: Vector) -> Vector:
        out = self.matrix.product(prepared)
        if self.lora is None:
            return out
        a, b = self.lora
        self._latest = inputs, (narrowed := ar.narrow(inputs)), (middle := a.reduce(narrowed))
        return b.expand(middle, out)

    def backward(self, gradient: Vector, inputs: Vector) -> Vector:
        out = self.matrix.transposed(gradient)
        if self.lora is None:
            return out
        a, b = self.lora
        latest, narrowed, middle = self._latest
        if inputs is not latest:
            middle = a.reduce(narrowed := ar.narrow(inputs))
        middle_gradient = b.reduce(gradient := ar.narrow(gradient))
        a.offered, b.offered = (middle_gradient, narrowed), (middle, gradient)
        return a.expand(middle_gradient, out)

    def forget(self) -> None:
        drop(self, "_latest")
        for factor in self.lora or ():
            drop(factor, "offered")


def drop(holder: object, *names: str) -> None:
    for name in names:
        vars(holder).pop(name, None)


class ReferenceStage:
    """Takes and gives packed vectors, of whole windows where a board's stage takes a chunk of it."""

    def __init__(self, spec: "StageSpec", adapter: Adapter | None) -> None:
        self.projections = {name: Projection(matrix) for name, matrix in spec.matrices.items()}
        self.factors: dict[str, Factor] = {}  # by tensor, in the blob's order
        if adapter is not None:
            for matrix in spec.targeted(adapter.targets):
                a, b = spec.tensor_names(matrix)
                self.factors |= {a: Factor(adapter, a), b: Factor(adapter, b)}
                self.projections[matrix].lora = self.factors[a], self.factors[b]

    def forward(self, x: Vector, cache: Cache) -> Vector:
        raise NotImplementedError

    def backward(self, x: Vector) -> Vector:
        """From the gradient of the last outputs to that of their inputs."""
        raise NotImplementedError

    def forget(self) -> None:
        """Frees what the last passes saved. Those of all a large model's stages would take gigabytes."""
        for projection in self.projections.values():
            projection.forget()


class LastStage(ReferenceStage):
    """One that can end a model. Logits and their gradient are never packed."""

    is_fine = False  # in its softmax

    def logits(self, x: Vector) -> Vector:
        raise NotImplementedError

    def from_probabilities(self, probabilities: Ints, targets: Ints, losses: Ints) -> Vector:
        """The gradient of the losses, in bits, by its inputs."""
        raise NotImplementedError
