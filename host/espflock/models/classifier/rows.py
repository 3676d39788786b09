"""A classifier's rows in integers, and the spread of each class that tuning draws its stand-in rows from.

Only correctly rounded float operations are used, so every PC makes the same files.
"""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock.models.reference import ROW_EXPONENT
from espflock.models.reference.arithmetic import Ints

if TYPE_CHECKING:
    from espflock.models.classifier.model import Classifier

DIRECTIONS = 16
MEAN_WEIGHT = 128

_WEIGHT_DEVIATION = math.sqrt((256**2 - 1) / 3)  # of the odd numbers within 255
_SCALED_BITS = 11  # of a deviation, once it is shifted
_REACH = 1 << 18  # of a shifted value from its offset: at least 128 deviations
_PROBES = 4096
_NEAREST = 64  # probes that stand for a class
_NARROWEST, _WIDEST = 32, 384  # a probe's width; 128 is about one deviation
_DEVIATION = 1 << 13  # in a probe's units


@dataclass(frozen=True, eq=False)
class IntegerRows:
    """In the order of their classes, and within a class in the order given."""

    values: Ints  # (rows, features)
    counts: tuple[int, ...]  # by class

    def __len__(self) -> int:
        return len(self.values)

    @property
    def labels(self) -> Ints:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def blob(self) -> bytes:
        header = struct.pack("<5sBH", b"FLKR\x01", len(self.counts), self.values.shape[1])
        return header + np.array(self.counts, "<u4").tobytes() + self.values.astype("<i2").tobytes()


@dataclass(frozen=True)
class Scaling:
    """For each feature. Only a shift touches the float, so single and double precision agree."""

    shifts: tuple[int, ...]
    offsets: tuple[int, ...]
    factors: tuple[int, ...]

    @classmethod
    def of(cls, mean: NDArray[np.float64], deviation: NDArray[np.float64]) -> Self:
        shifts = _SCALED_BITS - np.frexp(deviation)[1]
        offsets = np.rint(np.ldexp(mean, shifts))
        factors = np.rint(2.0 ** (13 - ROW_EXPONENT) / np.ldexp(deviation, shifts))
        return cls(*(tuple(map(int, each)) for each in (shifts, offsets, factors)))

    def apply(self, values: ArrayLike) -> Ints:
        with np.errstate(over="ignore"):
            singles = np.asarray(values, np.float32).reshape(-1, len(self.shifts))
        shifted = np.trunc(np.ldexp(singles.astype(np.float64), self.shifts))
        centred = np.clip(shifted - np.array(self.offsets, np.float64), -_REACH, _REACH).astype(np.int64)
        scaled: Ints = np.clip(centred * self.factors + 4096 >> 13, -32767, 32767)
        return scaled

    def saturated(self, values: ArrayLike) -> NDArray[np.bool_]:
        """True of each value that a board cuts off, at about 128 deviations."""
        cut: NDArray[np.bool_] = np.abs(self.apply(values)) == 32767
        return cut


def spreads_of(model: "Classifier") -> Ints:
    """(classes, the mean and then DIRECTIONS, features)"""
    spreads = [
        [mean, *_directions(covariance) * (MEAN_WEIGHT / _WEIGHT_DEVIATION)]
        for mean, covariance in _class_statistics(model)
    ]
    return np.asarray(np.rint(np.ldexp(np.array(spreads), -ROW_EXPONENT)).clip(-32767, 32767), np.int64)


def _directions(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """The first rows of a pivoted Cholesky factor. LAPACK's would differ from PC to PC in the last bit."""
    directions = np.zeros((DIRECTIONS, len(covariance)))
    for direction in directions:
        pivot = covariance.diagonal().argmax()
        if covariance[pivot, pivot] < 4.0**ROW_EXPONENT:
            break
        direction[:] = covariance[pivot] / math.sqrt(covariance[pivot, pivot])
        covariance = covariance - direction[:, None] * direction
    return directions


def _class_statistics(model: "Classifier") -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Each class's mean and covariance.

    If the file has none, they are those of the made-up rows nearest the centre that the model gives to that
    class. These are whole numbers, so that their sums are the same on every PC.
    """
    if model.class_means is not None and model.class_covariances is not None:
        for mean, covariance in zip(model.class_means, model.class_covariances, strict=True):
            yield mean.astype(np.float64), covariance.astype(np.float64)
        return
    noise = np.frombuffer(hashlib.shake_256(b"probes").digest(_PROBES * len(model.features)), np.int8)
    widths = _NARROWEST + (_WIDEST - _NARROWEST) * np.arange(_PROBES, dtype=np.int64) ** 2 // _PROBES**2
    probes = (noise.reshape(_PROBES, -1) * widths[:, None]).astype(np.float64)
    logits = model.logits(probes / _DEVIATION * model.deviation + model.mean)
    for shortfalls in logits.max(axis=1) - logits.T:
        nearest = probes[np.argsort(shortfalls, kind="stable")[:_NEAREST]]
        mean = np.rint(nearest.mean(axis=0))
        yield mean / _DEVIATION, (nearest - mean).T @ (nearest - mean) / (_NEAREST * _DEVIATION**2)
