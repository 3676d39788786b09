"""Other scalings and weights for an imported classifier, which give the same answers in fewer bits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.models.classifier import fidelity
from espflock.models.classifier.fitting import constants, scaling_of
from espflock.models.classifier.model import Classifier

Values = NDArray[np.float64]

_PEAK = 4  # of a hidden unit, about as in a network that was trained on scaled inputs
_GOOD_AGREEMENT = 0.99


def for_integers(model: Classifier, values: Values, scaled_by: Sequence[Values] = ()) -> Classifier:
    """The first form whose integers agree with float on `values`, or else the best. Refuses a poor one.

    Each of `scaled_by` is rows that may set the scaling of the inputs. With none, the scaling stays.
    """

    def forms() -> Iterator[Classifier]:
        for rows in scaled_by or [values]:
            yield (scaled := _rescaled(model, *scaling_of(rows)) if scaled_by else model)
            yield _balanced(scaled, rows)

    best, most = model, -1.0
    for form in forms():
        if (agreement := fidelity.agreement(form, values)) > most:
            best, most = form, agreement
        if most >= _GOOD_AGREEMENT and not fidelity.shortfall(best, values):
            return best
    fidelity.check(best, values)
    return best


def _rescaled(model: Classifier, mean: Values, deviation: Values) -> Classifier:
    first: NDArray[Any] = model.weights[0] * (deviation / model.deviation)
    bias: NDArray[Any] = model.biases[0] + model.weights[0] @ model.scaled(mean)
    return replace(
        model,
        weights=(first, *model.weights[1:]),
        biases=(bias, *model.biases[1:]),
        mean=mean,
        deviation=deviation,
    )


def _balanced(model: Classifier, values: Values) -> Classifier:
    """A board's weights and activations share their exponents, so one large unit costs the others their bits.

    ReLU lets every unit be scaled to the same peak, and softmax ignores what all logits have in common.
    """
    weights: list[Any] = [each.astype(np.float64) for each in model.weights]
    biases: list[Any] = [each.astype(np.float64) for each in model.biases]
    weights[0][:, constants(values)] = 0  # whose scaled value is 0
    outputs = model.scaled(values)
    for layer in range(len(weights) - 1):
        outputs = outputs @ weights[layer].T + biases[layer]
        peaks = np.abs(outputs).max(axis=0)
        gains = _PEAK / np.where(peaks > 0, peaks, _PEAK)
        weights[layer] *= gains[:, None]
        biases[layer] *= gains
        weights[layer + 1] /= gains
        outputs = np.maximum(outputs * gains, 0)
    weights[-1] -= weights[-1].mean(axis=0)
    biases[-1] -= biases[-1].mean()
    return replace(model, weights=tuple(weights), biases=tuple(biases))
