"""Training a classifier on the PC, and taking one over from scikit-learn."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_ROWS = 10  # different ones of each class, for its mean to stand for none of them


def fit(
    values: NDArray[np.float64], labels: NDArray[np.int64], hidden: Sequence[int], seed: int
) -> dict[str, Any]:
    from sklearn.neural_network import MLPClassifier  # type: ignore

    mean, deviation = values.mean(axis=0), values.std(axis=0)
    deviation[deviation == 0] = 1
    scaled = (values - mean) / deviation
    with warnings.catch_warnings(action="ignore"):
        network = MLPClassifier(hidden, random_state=seed, max_iter=100).fit(scaled, labels)
    classes = [scaled[labels == label] for label in network.classes_]
    return {
        "weights": tuple(each.T for each in network.coefs_),
        "biases": tuple(network.intercepts_),
        "mean": mean,
        "deviation": deviation,
        "class_means": [rows.mean(axis=0) for rows in classes],
        "class_covariances": [np.cov(rows.T) for rows in classes],
    }
