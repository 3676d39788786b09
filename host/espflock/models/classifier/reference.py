"""How a classifier learns from rows. It is the specification: `flock.learner` must give its bits.

    learner = Learner(model, adapter, model.source.encode(values, labels), stand_ins=True)
    loss = learner.step(seed, number, rate_to_fixed(0.01))
    loss, right = learner.reference.total(other_rows)

A loss is Q12 nats, summed over rows. A step takes BATCH rows. docs/internals/numerics.md says why.
"""

import hashlib
import struct
from dataclasses import replace

import numpy as np

from espflock.models.adapter import Adapter
from espflock.models.classifier.model import ClassifierModel
from espflock.models.classifier.rows import DIRECTIONS, MEAN_WEIGHT, IntegerRows
from espflock.models.cost import Workload
from espflock.models.reference import arithmetic as ar
from espflock.models.reference import packed_rows
from espflock.models.reference.arithmetic import Ints, Vector
from espflock.models.reference.fixed import Update, rate_to_fixed

# How a board tunes on its own: the rate falls evenly to 0.
RANK = 4
RATE = 0.01
BATCHES = 60

BATCH = 16
ENOUGH = 8  # rows of a class, for it to need no stand-ins

_SHIFTED = 64  # stand-ins in 256
_FIRST_BATCHES = 4
# Q14, for each row that a class is short of ENOUGH.
_SHRINK_UNRECOGNISED = 256
_SHRINK_TO_BASE = 768
_SHRINK_TO_ADAPTER = 1408


def row_workload(rank: int, training: bool = True) -> Workload:
    """Under it, a model's work is that of one row, with its share of a batch's update."""
    return Workload(BATCH, in_flight=1, streams=1, rank=rank, training=training)


class Learner:
    """With `stand_ins`, classes that have few rows or none get rows drawn from their spread."""

    def __init__(
        self, model: ClassifierModel, adapter: Adapter, rows: IntegerRows, stand_ins: bool = False
    ) -> None:
        self.model = model
        self.rows = rows
        self.spreads = model.source.spreads if stand_ins else None
        self._start, self.reference = adapter, model.reference(adapter)
        self._recognised = False  # whether one of the rows was right in the first batches

    @property
    def adapter(self) -> Adapter:
        """As it stands after the steps so far."""
        adapter = self.reference.adapter
        assert adapter
        return adapter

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
        rows = packed_rows(self.rows.values[np.where(own, (counts.cumsum() - counts)[labels] + indices, 0)])
        if number < _FIRST_BATCHES:
            right = self.reference.predict(rows.values)[0] == labels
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
        own, means = packed_rows(self.rows.values[chosen]), spreads[self.rows.labels[chosen], 0]
        plain = ar.pack(Vector(mixed, own.exponent - 7))
        shifted = ar.pack(Vector(ar.word(mixed - MEAN_WEIGHT * means), own.exponent - 7), onto=own)
        return Vector(
            np.where(random_bits[:, 3:4] < _SHIFTED, shifted.values, plain.values),
            np.where(random_bits[:, 3:4] < _SHIFTED, shifted.exponent, plain.exponent),
        )

    def step(self, seed: int, number: int, rate: int) -> int:
        """One batch and one update. Returns the batch's loss from before it. With no rows, nothing moves.

        A row's gradient is halved for every 4 nats of its loss, so that no outlier outweighs the rest.
        """
        if not len(self.rows):
            return 0
        rows, labels = self.batch(seed, number)
        losses, _, probabilities = self.reference.classify(rows, labels)
        self.reference.backward(self.reference.last.from_probabilities(probabilities, labels, losses))
        self.reference.descend(Update(rate))
        return int(losses.sum())

    def shrink(self) -> None:
        """Ends a tuning. The adapter goes back towards its start, by 3/8 if a class has no rows.

        Nothing says where this wearer's rows of that class lie, and a lesson at full strength overruns them.
        If none of the rows was recognised at first, 3/8 would undo the lesson, so it goes back by 1/8.
        Otherwise it goes back by 11/16 to a start that was tuned, since stand-ins undo what that learned.
        """
        tuned = self.adapter
        last_b = self._start.masters[self.model.stages[-1].tensor_names("dense")[1]]
        if_recognised = _SHRINK_TO_ADAPTER if last_b.any() else _SHRINK_TO_BASE
        weight = self._lacking * (if_recognised if self._recognised else _SHRINK_UNRECOGNISED)
        masters = {}
        for name, each in tuned.masters.items():
            moved = each.astype(np.int64) - self._start.masters[name]
            masters[name] = ar.descend(each.astype(np.int64), weight * moved, 0).astype(np.int16)
        self._start = replace(tuned, masters=masters)
        self.reference = self.model.reference(self._start)


def tune(model: ClassifierModel, rows: IntegerRows, start: Adapter, seed: int) -> Adapter:
    """What a deployed board makes of its rows."""
    learner = Learner(model, start, rows, stand_ins=True)
    for number in range(BATCHES):
        learner.step(seed, number, rate_to_fixed(RATE) * (BATCHES - number) // BATCHES)
    learner.shrink()
    return learner.adapter
