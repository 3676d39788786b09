"""A fitted scikit-learn `MLPClassifier`, alone or behind scalers, as a `Classifier` that suits integers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from espflock.errors import UserError
from espflock.models.classifier import fidelity
from espflock.models.classifier.fitting import constants, layers_of, scaling_of
from espflock.models.classifier.model import Classifier

Values = NDArray[np.float64]

_PEAK = 4  # of a hidden unit, about as in a network that was trained on scaled inputs
_GOOD_AGREEMENT = 0.99


def from_scikit_learn(
    estimator: Any, features: Sequence[str] | None, labels: Sequence[str] | None
) -> tuple[Classifier, bool]:
    """Also whether a scaler tells how large its inputs are."""
    steps = [step for _, step in estimator.steps] if isinstance(estimator, Pipeline) else [estimator]
    *scalers, network = [step for step in steps if step not in (None, "passthrough")] or [None]
    _check(network)
    count = network.n_features_in_
    mean, deviation, is_scaled = np.zeros(count), np.ones(count), False
    for scaler in scalers:
        centre, scale = _scaling(scaler)
        mean = mean + deviation * (0 if centre is None else centre)
        if scale is not None:
            deviation, is_scaled = deviation * scale, True
    if features is None:
        features = getattr([*scalers, network][0], "feature_names_in_", [f"x{n}" for n in range(count)])
    names = tuple(map(str, features)), tuple(map(str, network.classes_ if labels is None else labels))
    weights, biases = layers_of(network)
    try:
        return Classifier("", tuple(weights), tuple(biases), mean, deviation, *names), is_scaled
    except ValueError as error:
        raise UserError(
            f"Cannot import this model: {error}.\n"
            f"It needs {count} names in `features`, {len(network.classes_)} in `labels`, and finite weights."
        ) from None


def _check(network: Any) -> None:
    if not isinstance(network, MLPClassifier):
        raise UserError(
            f"A {type(network).__name__} cannot be imported.\n"
            "Give an MLPClassifier, or a Pipeline that ends in one. Of a search, give its best_estimator_."
        )
    if network.activation != "relu":
        raise UserError(
            f"The model's activation is {network.activation}, and boards compute only relu.\n"
            'Fit it again with activation="relu".'
        )
    if not hasattr(network, "coefs_"):
        raise UserError("The MLPClassifier is not fitted.\nCall its fit() first.")
    if len(network.classes_) < 2 or (network.out_activation_ != "softmax" and network.n_outputs_ > 1):
        raise UserError(
            "The model was fitted on one class, or on several labels a row.\n"
            "Fit it on one column of labels, not on a one-hot table."
        )


def _scaling(scaler: Any) -> tuple[Values | None, Values | None]:
    """What it subtracts, and what it then divides by."""
    name = type(scaler).__name__
    if not isinstance(scaler, StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler):
        raise UserError(
            f"Boards cannot compute the pipeline's {name}.\n"
            "Use only StandardScaler, RobustScaler, MinMaxScaler or MaxAbsScaler before the MLPClassifier."
        )
    if getattr(scaler, "clip", False):
        raise UserError(f"Boards do not clip as this {name} does.\nSet its clip to False.")
    if not hasattr(scaler, "scale_"):
        raise UserError(f"The pipeline's {name} is not fitted.\nCall the pipeline's fit() first.")
    if isinstance(scaler, MinMaxScaler):
        return -scaler.min_ / scaler.scale_, 1 / scaler.scale_
    if isinstance(scaler, StandardScaler):
        return scaler.mean_ if scaler.with_mean else None, scaler.scale_
    return getattr(scaler, "center_", None), scaler.scale_


def for_integers(model: Classifier, values: Values, scaled_by: Sequence[Values] = ()) -> Classifier:
    """Other scalings and weights give the same answers in fewer bits. Refuses a model that is poor in all.

    It takes the first form whose integers agree with float on `values`, or else the best.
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
