"""Whether a classifier answers as well in a board's integers as in float."""

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.scoring import answers

_MOST_LOST = 0.03  # of all rows
_MOST_LOST_OF_A_CLASS = 0.2
_FEWEST_LOST = 3  # rows; one or two may lie on a boundary
_ROWS_A_CLASS = 1000
_PROBES = 2000
_COARSE = 0.25  # a step of single precision, in deviations


def shortfall(
    model: Classifier, values: NDArray[np.float64] | None = None, labels: NDArray[np.int64] | None = None
) -> str | None:
    """A sentence on how much worse the integers are, if much. Float's answers stand in for `labels`."""
    values = probes(model) if values is None else values
    measure = "agrees with the float model on {1:.1%} of {2} in a board's integers"
    if labels is None:
        labels = model.logits(values).argmax(axis=1)
    else:
        measure = "is right on {0:.1%} of {2} in float, but on {1:.1%} in a board's integers"
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    chosen = np.concatenate([own[:: len(own) // _ROWS_A_CLASS + 1] for own in classes])
    labels = labels[chosen]
    right = answers(model, values[chosen]) == labels[:, None]
    parts = [("the rows", right, _MOST_LOST)] + [
        (f"the rows of `{model.labels[label]}`", right[labels == label], _MOST_LOST_OF_A_CLASS)
        for label in np.unique(labels)
    ]
    for name, part, most in parts:
        floats, integers = part.sum(axis=0)
        if floats - integers >= max(most * len(part), _FEWEST_LOST):
            return f"The model {measure.format(*part.mean(axis=0), name)}."
    return None


def is_faithful(model: Classifier, values: NDArray[np.float64]) -> bool:
    """Also False for weights too large for a board."""
    try:
        return not shortfall(model, values)
    except UserError:
        return False


def probes(model: Classifier) -> NDArray[np.float64]:
    """Rows that are spread as the model expects, for want of real ones."""
    rng = np.random.default_rng(0)
    scaled = rng.normal(size=(_PROBES, len(model.features)))
    if model.class_means is not None and model.class_covariances is not None:
        classes = np.arange(_PROBES) % len(model.labels)
        deviations = np.sqrt(model.class_covariances.diagonal(axis1=1, axis2=2))
        scaled = model.class_means[classes] + scaled * deviations[classes]
    return model.mean + scaled * model.deviation


def too_fine(model: Classifier) -> list[str]:
    """The features that vary by too little, for their size, to show in a board's single precision."""
    steps = np.abs(model.mean) * np.finfo(np.float32).eps / model.deviation
    return [name for name, step in zip(model.features, steps, strict=True) if step > _COARSE]
