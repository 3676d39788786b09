"""A classifier in integers: its stages, its input scaling, and the files that a board stores.

    model = quantise_classifier(Classifier.load(path))
    adapter = Adapter.fresh(model, RANK, seed)
    rows = model.encode(table.values, table.labels)

A board needs each `stage.blob()`, each `adapter.blob(index)`, `rows.blob()`, and
`model.stand_ins_blob()`. Only correctly rounded float operations are used, so every PC makes the same files.
"""

import math
import struct
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock.errors import UserError
from espflock.models.classifier.class_statistics import class_statistics
from espflock.models.classifier.model import Classifier
from espflock.models.quantise import MAX_WEIGHT, MAX_WIDTH, Matrix, Stage, quantise_matrix
from espflock.models.reference.arithmetic import Ints
from flockcore import formats

MAX_CLASSES = 255
ROW_EXPONENT = -8  # a row counts in 256ths of a deviation
DIRECTIONS = 16
MEAN_WEIGHT = 128

_LOG2_E = 1.4426950408889634
_WEIGHT_DEVIATION = math.sqrt((256**2 - 1) / 3)  # of the odd numbers within 255
_SCALED_BITS = 11  # of a deviation, once it is shifted
_REACH = 1 << 18  # of a shifted value from its offset: at least 128 deviations


@dataclass(frozen=True, eq=False)
class Bias:
    values: NDArray[np.int16]
    exponent: int

    def section(self) -> bytes:
        return self.values.astype("<i2").tobytes() + struct.pack("<h", self.exponent)


@dataclass(frozen=True, eq=False)
class Dense(Stage):
    """The last one carries log2(e), so that logits are base 2."""

    dense: Matrix
    bias: Bias

    adapted = (formats.DENSE,)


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


@dataclass(frozen=True, eq=False)
class QuantisedClassifier:
    source: Classifier
    stages: tuple[Dense, ...] = field(repr=False)
    scaling: Scaling = field(repr=False)
    spreads: Ints = field(repr=False)  # (classes, the mean and then DIRECTIONS, features)

    @property
    def sha256(self) -> str:
        return self.source.sha256

    def encode(self, values: ArrayLike, labels: ArrayLike) -> IntegerRows:
        """From unscaled features, and the index of each row's class."""
        classes = np.asarray(labels, np.int64)
        counts = np.bincount(classes, minlength=len(self.source.labels))
        return IntegerRows(
            self.scaling.apply(values)[np.argsort(classes, kind="stable")], tuple(counts.tolist())
        )

    def stand_ins_blob(self) -> bytes:
        """A rows file whose values are offset by 32768."""
        classes, each, features = self.spreads.shape
        return IntegerRows(self.spreads.reshape(-1, features) + 32768, (each,) * classes).blob()


def quantise_classifier(model: Classifier) -> QuantisedClassifier:
    _check(model)
    stages = []
    for layer, (weights, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
        factor = _LOG2_E if layer == len(model.weights) - 1 else 1.0
        header = formats.Header(formats.DENSE, False, *weights.shape[::-1])
        stages.append(Dense(f"dense {layer}", header, quantise_matrix(weights, factor), _bias(bias, factor)))
    return QuantisedClassifier(model, tuple(stages), _scaling(model), _spreads(model))


def _check(model: Classifier) -> None:
    if len(model.labels) > MAX_CLASSES or max(model.sizes) > MAX_WIDTH:
        raise UserError(
            f"{model.name} has layers of {', '.join(map(str, model.sizes))}. Boards take up to {MAX_WIDTH} "
            f"in a layer and {MAX_CLASSES} labels. Pretrain a smaller model."
        )
    if max(np.abs(values).max() for values in (*model.weights, *model.biases)) > MAX_WEIGHT:
        raise UserError(f"{model.name} holds a weight beyond {MAX_WEIGHT:.0f}. Pretrain it on scaled inputs.")


def _bias(bias: NDArray[np.float32], factor: float) -> Bias:
    values = bias.astype(np.float64) * factor
    exponent = math.frexp(max(np.abs(values).max(), 2.0**-200) / 32767)[1]
    return Bias(np.rint(np.ldexp(values, -exponent)).astype(np.int16), exponent)


def _scaling(model: Classifier) -> Scaling:
    shifts = _SCALED_BITS - np.frexp(model.deviation)[1]
    offsets = np.rint(np.ldexp(model.mean, shifts))
    factors = np.rint(2.0 ** (13 - ROW_EXPONENT) / np.ldexp(model.deviation, shifts))
    return Scaling(*(tuple(map(int, each)) for each in (shifts, offsets, factors)))


def _spreads(model: Classifier) -> Ints:
    spreads = [
        [mean, *_directions(covariance) * (MEAN_WEIGHT / _WEIGHT_DEVIATION)]
        for mean, covariance in class_statistics(model)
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
