"""Training a classifier on the PC, with scikit-learn."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.models.classifier.fidelity import answers
from espflock.models.classifier.model import Classifier

FEWEST_ROWS = 10  # different ones, for their mean to give none of them away
FEATURE_GAP = 8
SAMPLE_GAP = 64  # a knock is a real sample, and a window's counts have bits to spare for it

_BATCH = 200
_STEPS = 2400  # so a small table gets more epochs
_FEWEST_EPOCHS = 10
_ROUNDING = 2.0**-21  # of a value: a few steps of a board's single precision
_DOUBLE_ROUNDING = 1e-12
_ROUNDED_VALUES = 16
_WORTH_KEEPING = 0.01  # of accuracy
_LEAST_RANGE = 1e-6  # of a value


def fit(
    values: NDArray[np.float64],
    targets: NDArray[np.int64],
    features: Sequence[str],
    labels: Sequence[str],
    hidden: Sequence[int],
    seed: int,
) -> tuple[Classifier, NDArray[np.float64]]:
    """A model, and the values that it learned from: those given, if the far ones prove to be no glitches.

    `targets` are indices into `labels`. The model has those labels that occur.
    """
    from sklearn.neural_network import MLPClassifier

    occurring, indices = np.unique(targets, return_inverse=True)
    present = tuple(labels[index] for index in occurring)
    batch = min(_BATCH, len(values))
    epochs = max(math.ceil(_STEPS / math.ceil(len(values) / batch)), _FEWEST_EPOCHS)

    def trained_on(rows: NDArray[np.float64]) -> Classifier:
        mean, deviation = scaling_of(rows)
        network = MLPClassifier(hidden, batch_size=batch, max_iter=epochs, random_state=seed)
        with warnings.catch_warnings(record=True, action="always") as caught:
            network.fit((rows - mean) / deviation, targets)
        if any("interrupted" in str(warning.message) for warning in caught):
            raise KeyboardInterrupt  # which scikit-learn swallows
        weights, biases = layers_of(network)
        weights[0] = weights[0] * ~constants(rows)  # a constant's weights were never trained
        return Classifier("", tuple(weights), tuple(biases), mean, deviation, tuple(features), present)

    model = trained_on(mended := without_glitches(values, targets))
    if np.array_equal(mended, values):
        return model, values
    plain = trained_on(values)
    before, after = (np.mean(answers(each, values)[:, 1] == indices) for each in (plain, model))
    return (plain, values) if before > after + _WORTH_KEEPING else (model, mended)


def layers_of(network: Any) -> tuple[list[Any], list[Any]]:
    """Weights and biases. For two classes scikit-learn has one output, which is the difference of ours."""
    weights, biases = [each.T for each in network.coefs_], list(network.intercepts_)
    if len(biases[-1]) == 1:
        weights[-1], biases[-1] = (np.concatenate([-each, each]) / 2 for each in (weights[-1], biases[-1]))
    return weights, biases


def constants(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """True of each column that varies by no more than rounding, which scaling would blow up."""
    spread, size = np.ptp(values, axis=0), np.abs(values).max(axis=0)
    constant: NDArray[np.bool_] = spread <= _DOUBLE_ROUNDING * size
    for place in np.flatnonzero(~constant & (spread <= _ROUNDING * size)):
        constant[place] = len(np.unique(values[:, place])) <= _ROUNDED_VALUES
    return constant


def scaling_of(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    mean, deviation = values.mean(axis=0), values.std(axis=0)
    # A large constant's rounding to single precision must stay a small input.
    return mean, np.where(
        constants(values) | (deviation <= 1e-30), np.maximum(abs(mean) / 1024, 1), deviation
    )


def distinct(values: NDArray[np.float64]) -> int:
    return len(np.unique(values + 0.0, axis=0))


def with_class_statistics(
    model: Classifier, values: NDArray[np.float64], targets: NDArray[np.int64]
) -> tuple[Classifier, list[str]]:
    """Also the labels with too few rows. If there is one, the model is left without statistics.

    Those of the other classes would not do either: with the mean of all rows they tell the rest.
    """
    classes = [model.scaled(values[targets == index]) for index in range(len(model.labels))]
    counts = list(map(distinct, classes))
    if scarce := [label for label, count in zip(model.labels, counts, strict=True) if count < FEWEST_ROWS]:
        return model, scarce
    # A full covariance of few rows would show the plane that they lie in.
    covariances = [
        np.atleast_2d(np.cov(rows.T))
        if count > 2 * len(model.features)
        else np.diag(rows.var(axis=0, ddof=1))
        for rows, count in zip(classes, counts, strict=True)
    ]
    means = np.array([rows.mean(axis=0) for rows in classes], np.float32)
    return replace(model, class_means=means, class_covariances=np.array(covariances, np.float32)), []


def without_glitches(
    values: NDArray[np.float64], labels: NDArray[np.int64], gap: float = FEATURE_GAP
) -> NDArray[np.float64]:
    """A glitch, such as the -9999 of a failed reading, is over `gap` ranges away from the ordinary values.

    It would set the column's scale, and leave the real values too close together to tell apart.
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
        gaps = np.flatnonzero((np.diff(steps) > gap * reaches) & (reaches > _LEAST_RANGE * abs(high)))
        if len(gaps):
            ordinary = column[distances <= steps[gaps[0]]]
            column.clip(ordinary.min() - np.ptp(ordinary), ordinary.max() + np.ptp(ordinary), out=column)
    return mended
