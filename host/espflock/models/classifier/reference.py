"""The integer classifier in numpy. It is the specification: `flock.learner` must give its bits.

    learner = Learner(model, adapter, model.encode(values, labels), stand_ins=True)
    loss = learner.step(seed, number, rate_to_fixed(0.01))
    loss, right = learner.score(other_rows)
    learner.adapter = average_of(learner.adapter, ...)

A loss is Q12 nats, summed over rows. A step takes BATCH rows. docs/lessons.md gives the method's reasons.
"""

import hashlib
import struct
from dataclasses import replace

import numpy as np

from espflock.errors import UserError
from espflock.models.adapter import Adapter, tensor_names
from espflock.models.classifier.quantised import (
    DIRECTIONS,
    MEAN_WEIGHT,
    ROW_EXPONENT,
    IntegerRows,
    QuantisedClassifier,
)
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Ints, Vector
from espflock.models.reference.fixed import Update, rate_to_fixed
from espflock.models.reference.projection import Factor, Projection
from espflock.models.reference.stages import cross_entropy
from flockcore.formats import DENSE

# How a board tunes on its own: the rate falls evenly to 0.
RANK = 4
RATE = 0.01
BATCHES = 60

BATCH = 16
ENOUGH = 8  # rows of a class, for it to need no stand-ins

_HALVING_LOSS = 4 << 12
_SHIFTED = 64  # stand-ins in 256
_FIRST_BATCHES = 4
# Q14, for each row that a class is short of ENOUGH.
_SHRINK_UNRECOGNISED = 256
_SHRINK_TO_BASE = 768
_SHRINK_TO_ADAPTER = 1408


class Network:
    def __init__(self, model: QuantisedClassifier, adapter: Adapter | None = None) -> None:
        if adapter is not None and adapter.base_sha256 != model.sha256:
            raise UserError("The adapter was trained on another base model. Use that model, or train again.")
        self.model = model
        self.projections = [Projection(stage.dense) for stage in model.stages]
        for index, projection in enumerate(self.projections if adapter else ()):
            assert adapter
            a, b = (adapter.masters[name].astype(np.int64) for name in tensor_names(index, DENSE))
            projection.lora = Factor(a), Factor(b.T)

    def logits(self, rows: Vector) -> Vector:
        self._inputs: list[Vector] = []
        self._outputs: list[Vector] = []
        x = ar.unpack(rows)
        for stage, projection in zip(self.model.stages, self.projections, strict=True):
            bias = Vector(stage.bias.values.astype(np.int64), np.array([stage.bias.exponent]))
            out = ar.pack(projection.forward(x, projection.prepare(x)), onto=bias)
            self._inputs.append(x)
            self._outputs.append(out)
            x = Vector(np.maximum(out.values, 0) << 14, out.exponent - 14)
        return ar.unpack(out)

    def score(self, rows: Vector, labels: Ints) -> tuple[Ints, Ints, Ints]:
        """For each row: its loss, its likeliest class, and every class's share in Q29."""
        logits = self.logits(rows)
        losses, probabilities = cross_entropy(logits, labels)
        return losses, logits.values.argmax(axis=1), probabilities

    def predict(self, values: Ints) -> tuple[Ints, Ints]:
        """For each row of `model.scaling.apply`: its class, and the confidence in Q29."""
        _, tops, probabilities = self.score(_packed(values), np.zeros(len(values), np.int64))
        return tops, probabilities[np.arange(len(tops)), tops]

    def total(self, rows: IntegerRows) -> tuple[int, int]:
        """The summed loss, and the number right."""
        losses, tops, _ = self.score(_packed(rows.values), rows.labels)
        return int(losses.sum()), int((tops == rows.labels).sum())

    def train(self, rows: Vector, labels: Ints, rate: int) -> int:
        """A row's gradient is halved for every 4 nats of its loss, so that no outlier outweighs the rest."""
        losses, _, probabilities = self.score(rows, labels)
        probabilities[np.arange(len(labels)), labels] -= 1 << 29
        gradient = Vector(probabilities, -29 - losses[:, None] // _HALVING_LOSS)
        for index, projection in reversed(list(enumerate(self.projections))):
            gradient = ar.pack(projection.backward(gradient, self._inputs[index]))
            if index:
                passed = np.where(self._outputs[index - 1].values < 0, 0, gradient.values + 1 >> 1)
                gradient = ar.unpack(Vector(passed, gradient.exponent + 1))
            for factor in projection.lora or ():
                factor.gather(0)
                factor.update(Update(rate))
        return int(losses.sum())


class Learner:
    """With `stand_ins`, classes that have few rows or none get rows drawn from their spread."""

    def __init__(
        self, model: QuantisedClassifier, adapter: Adapter, rows: IntegerRows, stand_ins: bool = False
    ) -> None:
        self.model = model
        self.rows = rows
        self.spreads = model.spreads if stand_ins else None
        self.adapter = adapter
        self._recognised = False  # whether one of the rows was right in the first batches

    @property
    def adapter(self) -> Adapter:
        """As it stands after the steps so far. It may be assigned."""
        masters: dict[str, Ints] = {}
        for index, projection in enumerate(self.network.projections):
            assert projection.lora
            a, b = projection.lora
            masters |= dict(zip(tensor_names(index, DENSE), (a.masters, b.masters.T), strict=True))
        return replace(self._start, masters={name: each.astype(np.int16) for name, each in masters.items()})

    @adapter.setter
    def adapter(self, adapter: Adapter) -> None:
        self._start = adapter
        self.network = Network(self.model, adapter)

    @property
    def _lacking(self) -> int:
        """The rows that the class with the fewest is short of ENOUGH."""
        return max(ENOUGH - min(self.rows.counts), 0)

    def batch(self, seed: int, number: int) -> tuple[Vector, Ints]:
        """The classes lie end to end, each with its rows and its stand-ins.

        A class with no rows gets as many stand-ins as the others have rows, on average. Every class gets
        at least half as many as any other, or the others' stand-ins would crowd it out.
        Each slot draws from its own sixteenth of them, so every batch has the mix of the whole.
        """
        counts = np.array(self.rows.counts)
        level = 0 if self.spreads is None else counts.sum() // np.count_nonzero(counts)
        wanted = level * np.maximum(2 * (ENOUGH - counts), self._lacking)
        sizes = counts + (wanted + 2 * ENOUGH - 1) // (2 * ENOUGH)
        digests = (hashlib.sha256(struct.pack("<IIB", seed, number, slot)).digest() for slot in range(BATCH))
        random_bits = np.array([list(digest) for digest in digests])
        total = sizes.sum()
        places = (np.arange(BATCH) * total + random_bits[:, :3] @ [1, 1 << 8, 1 << 16] % total) // BATCH
        labels = np.searchsorted(sizes.cumsum(), places, side="right")
        indices = places - (sizes.cumsum() - sizes)[labels]
        own = indices < counts[labels]
        rows = _packed(self.rows.values[np.where(own, (counts.cumsum() - counts)[labels] + indices, 0)])
        if number < _FIRST_BATCHES:
            right = self.network.predict(rows.values)[0] == labels
            self._recognised = bool((number and self._recognised) or right[own].any())
        if self.spreads is not None:
            drawn = self._stand_ins(self.spreads, labels, random_bits)
            rows.values[~own], rows.exponent[~own] = drawn.values[~own], drawn.exponent[~own]
        return rows, labels

    def _stand_ins(self, spreads: Ints, labels: Ints, random_bits: Ints) -> Vector:
        """Some are shifted by as much as one of the rows lies from the mean of its class.

        A wearer who differs from the others in one class often differs alike in the rest.
        """
        weights = np.insert(2 * random_bits[:, 4 : 4 + DIRECTIONS] - 255, 0, MEAN_WEIGHT, axis=1)
        mixed = ar.word((weights[:, :, None] * spreads[labels]).sum(axis=1))
        chosen: Ints = random_bits[:, 20:23] @ np.array([1, 1 << 8, 1 << 16]) % len(self.rows)
        own, means = _packed(self.rows.values[chosen]), spreads[self.rows.labels[chosen], 0]
        plain = ar.pack(Vector(mixed, own.exponent - 7))
        shifted = ar.pack(Vector(ar.word(mixed - MEAN_WEIGHT * means), own.exponent - 7), onto=own)
        return Vector(
            np.where(random_bits[:, 3:4] < _SHIFTED, shifted.values, plain.values),
            np.where(random_bits[:, 3:4] < _SHIFTED, shifted.exponent, plain.exponent),
        )

    def step(self, seed: int, number: int, rate: int) -> int:
        """One batch and one update. Returns the batch's loss from before it. With no rows, nothing moves."""
        return self.network.train(*self.batch(seed, number), rate) if len(self.rows) else 0

    def shrink(self) -> None:
        """Ends a tuning. The adapter goes back towards its start, by 3/8 if a class has no rows.

        Nothing says where this wearer's rows of that class lie, and a lesson at full strength overruns them.
        If none of the rows was recognised at first, 3/8 would undo the lesson, so it goes back by 1/8.
        Otherwise it goes back by 11/16 to a start that was tuned, since stand-ins undo what that learned.
        """
        tuned = self.adapter
        last_b = self._start.masters[tensor_names(len(self.model.stages) - 1, DENSE)[1]]
        if_recognised = _SHRINK_TO_ADAPTER if last_b.any() else _SHRINK_TO_BASE
        weight = self._lacking * (if_recognised if self._recognised else _SHRINK_UNRECOGNISED)
        masters = {}
        for name, each in tuned.masters.items():
            moved = each.astype(np.int64) - self._start.masters[name]
            masters[name] = ar.descend(each.astype(np.int64), weight * moved, 0).astype(np.int16)
        self.adapter = replace(tuned, masters=masters)

    def score(self, rows: IntegerRows | None = None) -> tuple[int, int]:
        """The loss of these rows or its own, and the number that it gets right."""
        return self.network.total(self.rows if rows is None else rows)


def tune(model: QuantisedClassifier, rows: IntegerRows, start: Adapter, seed: int) -> Adapter:
    """What a deployed board makes of its rows."""
    learner = Learner(model, start, rows, stand_ins=True)
    for number in range(BATCHES):
        learner.step(seed, number, rate_to_fixed(RATE) * (BATCHES - number) // BATCHES)
    learner.shrink()
    return learner.adapter


def _packed(values: Ints) -> Vector:
    return Vector(values, np.full((len(values), 1), ROW_EXPONENT))
