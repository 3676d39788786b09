"""Small random classifiers, and rows for them."""

from itertools import pairwise

import numpy as np

from espflock.models.classifier.model import Classifier


def random_classifier(sizes=(24, 32, 7), seed=0, **changes):
    rng = np.random.default_rng(seed)
    features, classes = sizes[0], sizes[-1]
    roots = rng.normal(size=(classes, features, features)) / np.sqrt(4 * features)
    parts = {
        "weights": tuple(
            rng.normal(size=(rows, columns)) / np.sqrt(columns) for columns, rows in pairwise(sizes)
        ),
        "biases": tuple(rng.normal(size=rows) / 4 for rows in sizes[1:]),
        "mean": rng.normal(size=features) * 10,
        "deviation": np.exp(rng.normal(size=features) * 2),
        "features": tuple(f"f{index}" for index in range(features)),
        "labels": tuple(f"class {index}" for index in range(classes)),
        "class_means": rng.normal(size=(classes, features)),
        "class_covariances": roots @ roots.swapaxes(1, 2),
    }
    return Classifier("random", **parts | changes)


def random_rows(classifier, labels, seed=0):
    """Unscaled values near each label's mean."""
    noise = np.random.default_rng(seed).normal(size=(len(labels), len(classifier.features)))
    return (classifier.class_means[list(labels)] + noise / 2) * classifier.deviation + classifier.mean
