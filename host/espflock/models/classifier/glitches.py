"""Values that lie far from all others of their column, such as the -9999 of a failed reading.

One of them would set the column's scale, and leave the real values too close together to tell apart.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import answers

FEATURE_GAP = 8
SAMPLE_GAP = 64  # a knock is a real sample, and a window's counts have bits to spare for it

_WORTH_KEEPING = 0.01  # of accuracy
_ROUNDING = 1e-6  # of a value


def without_glitches(
    values: NDArray[np.float64], labels: NDArray[np.int64], gap: float = FEATURE_GAP
) -> NDArray[np.float64]:
    """A glitch is over `gap` times the range of the ordinary values away from them.

    It is moved to one range away, so that a real but rare event still stands out.
    The middle half of every class is ordinary, however small or far off the class is.
    """
    classes = [values[labels == label] for label in np.unique(labels)]
    lows = np.min([np.quantile(each, 0.25, axis=0, method="higher") for each in classes], axis=0)
    highs = np.max([np.quantile(each, 0.75, axis=0, method="lower") for each in classes], axis=0)
    mended = values.copy()
    for column, low, high in zip(mended.T, lows, highs, strict=True):
        distances = np.maximum(np.maximum(low - column, column - high), 0)
        steps = np.unique(distances)
        reaches = high - low + steps[:-1]
        # Of a column that is mostly one value, the next values tell the range.
        gaps = np.flatnonzero((np.diff(steps) > gap * reaches) & (reaches > _ROUNDING * abs(high)))
        if len(gaps):
            ordinary = column[distances <= steps[gaps[0]]]
            column.clip(ordinary.min() - np.ptp(ordinary), ordinary.max() + np.ptp(ordinary), out=column)
    return mended


def fit_around_glitches(
    values: NDArray[np.float64], labels: NDArray[np.int64], fit: Callable[[NDArray[np.float64]], Classifier]
) -> tuple[Classifier, NDArray[np.float64]]:
    """A model, and the values that it learned from: those given, if the far ones prove to be real."""
    mended = without_glitches(values, labels)
    model = fit(mended)
    if np.array_equal(mended, values):
        return model, values
    plain, indices = fit(values), np.unique(labels, return_inverse=True)[1]
    before, after = (np.mean(answers(each, values)[:, 1] == indices) for each in (plain, model))
    return (plain, values) if before > after + _WORTH_KEEPING else (model, mended)
