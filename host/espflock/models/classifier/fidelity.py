"""Whether a classifier answers as well in a board's integers as in float."""

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.models.classifier.model import Classifier, quantise_classifier
from espflock.models.reference import ROW_EXPONENT

_MOST_LOST = 0.03  # of all rows
_MOST_LOST_OF_A_CLASS = 0.2
_FEWEST_LOST = 3  # rows; one or two may lie on a boundary
_LEAST_AGREEMENT = 0.9
_ROWS_A_CLASS = 1000
_PROBES = 2000
_STEEP = 2  # logits
_COARSE = 0.25  # a step of single precision, in deviations
_VALUES_AT_ONCE = 1 << 18


def answers(model: Classifier, values: NDArray[np.float64]) -> NDArray[np.int64]:
    """(rows, 2): the index of each row's label, by the float and by the integer model."""
    reference = quantise_classifier(model).reference()
    parts = np.array_split(values, len(values) * max(model.sizes) // _VALUES_AT_ONCE + 1)
    floats = np.concatenate([model.logits(part).argmax(axis=1) for part in parts])
    integers = np.concatenate([reference.predict(model.scaling.apply(part))[0] for part in parts])
    return np.column_stack([floats, integers])


def shortfall(
    model: Classifier, values: NDArray[np.float64], labels: NDArray[np.int64] | None = None
) -> str | None:
    """A sentence on how much worse the integers are, if much. Float's answers stand in for `labels`."""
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


def check(model: Classifier, values: NDArray[np.float64], labels: NDArray[np.int64] | None = None) -> None:
    """Refuses a model that is much worse in integers."""
    if not (loss := shortfall(model, values, labels)):
        return
    steps = np.abs(model.mean) * np.finfo(np.float32).eps / model.deviation
    if steps.max() > _COARSE:
        cure = (
            f"A board keeps 7 digits of a value, too few to see `{model.features[steps.argmax()]}` vary. "
            "Subtract its usual value, in the rows and on the board."
        )
    else:
        cure = (
            "It depends on differences that are tiny beside a feature's spread. Make such a difference "
            "a feature of its own, or take the logarithm of a feature with a very wide range."
        )
    raise UserError(f"{loss} Nothing was saved.\n{cure}")


def check_saved(model: Classifier) -> None:
    """For a file that may be from before `check`. With no real rows at hand, only a gross loss is certain."""
    if (share := agreement(model, probes(model))) and share < _LEAST_AGREEMENT:
        raise UserError(
            f"In a board's integers, {model.name} gives the float model's answer on only {share:.0%} of rows "
            "like its own. Run `espflock pretrain` again, which scales such features better."
        )


def agreement(model: Classifier, values: NDArray[np.float64]) -> float:
    """The share of rows with the same answer in both. 0 for a model that no board can hold."""
    try:
        floats, integers = answers(model, values).T
    except UserError:
        return 0.0
    return float(np.mean(floats == integers))


def is_steep(model: Classifier) -> bool:
    """True if the rounding of its inputs can overturn an answer, as when a glitch has set a deviation.

    The real rows then lie in a sliver of the range, which `probes` miss.
    """
    rows = probes(model)
    rounding = np.random.default_rng(0).choice([-0.5, 0.5], rows.shape) * 2.0**ROW_EXPONENT * model.deviation
    return bool(np.median(np.ptp(model.logits(rows + rounding) - model.logits(rows), axis=1)) > _STEEP)


def probes(model: Classifier) -> NDArray[np.float64]:
    """Rows that are spread as the model expects, for want of real ones."""
    rng = np.random.default_rng(0)
    scaled = rng.normal(size=(_PROBES, len(model.features)))
    if model.class_means is not None and model.class_covariances is not None:
        classes = np.arange(_PROBES) % len(model.labels)
        deviations = np.sqrt(model.class_covariances.diagonal(axis1=1, axis2=2))
        scaled = model.class_means[classes] + scaled * deviations[classes]
    return model.mean + scaled * model.deviation
