"""Small random classifiers, and rows for them."""

import contextlib
from itertools import pairwise
from pathlib import Path

import numpy as np

from espflock.devices.deployment import CLASSIFIER, Deployment
from espflock.devices.flashing.deployment import DeployedFiles, folder_of
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import Classifier, quantise_classifier
from espflock.models.classifier.reference import RANK, tune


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


def write_table(path, classifier, values, labels):
    lines = [
        ",".join([*map(str, row), classifier.labels[label]])
        for row, label in zip(values, labels, strict=True)
    ]
    Path(path).write_text("\n".join([",".join([*classifier.features, "label"]), *lines]) + "\n")


def deployed_files(classifier, adapter=None):
    """What `deploy` puts on a board, for boards that start with it."""
    record = Deployment(classifier.sha256, CLASSIFIER, classifier.name, adapter and adapter.sha256)
    deployed_files = DeployedFiles(record, *deployed.contents(quantise_classifier(classifier), adapter), 0)
    return deployed_files.on_board() | {folder_of(record.model) + "/partial": b""}


def tuned_on(classifier, values, labels, start=None):
    """The adapter that a deployed board must make of these rows."""
    model = quantise_classifier(classifier)
    start = start or Adapter.fresh(model, RANK, deployed.SEED)
    return tune(model, classifier.encode(values, labels), start, deployed.SEED)


def predictions(classifier, adapter, values):
    model = quantise_classifier(classifier)
    tops, shares = model.reference(adapter).predict(classifier.scaling.apply(values))
    return [(classifier.labels[top], min(share / 2**29, 1)) for top, share in zip(tops, shares, strict=True)]


@contextlib.contextmanager
def at_the_prompt(port):
    """The board's `Filesystem`, whose `evaluate` runs code. The board restarts afterwards."""
    target = Target(port_named(port), "mpremote", lambda *_: None)
    try:
        assert target.greet()
        yield target.filesystem()
    finally:
        target.release()
