"""A fitted scikit-learn `MLPClassifier`, alone or behind scalers, as a `Classifier`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.models.classifier.model import Classifier

Values = NDArray[np.float64]


def from_scikit_learn(
    estimator: Any, features: Sequence[str] | None, labels: Sequence[str] | None
) -> tuple[Classifier, bool]:
    """Also whether a scaler tells how large its inputs are."""
    from sklearn.pipeline import Pipeline  # type: ignore[import-untyped]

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


def layers_of(network: Any) -> tuple[list[Any], list[Any]]:
    """Weights and biases. For two classes scikit-learn has one output, which is the difference of ours."""
    weights, biases = [each.T for each in network.coefs_], list(network.intercepts_)
    if len(biases[-1]) == 1:
        weights[-1], biases[-1] = (np.concatenate([-each, each]) / 2 for each in (weights[-1], biases[-1]))
    return weights, biases


def _check(network: Any) -> None:
    from sklearn.neural_network import MLPClassifier  # type: ignore[import-untyped]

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
    from sklearn.preprocessing import (  # type: ignore[import-untyped]
        MaxAbsScaler,
        MinMaxScaler,
        RobustScaler,
        StandardScaler,
    )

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
