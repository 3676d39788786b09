"""A pretrained classifier's accuracy on groups that it has not seen."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from espflock.data.notes import listed
from espflock.data.rows import Rows, folds
from espflock.errors import UserError
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.scoring import answers


def split(
    rows: Rows, labels: Sequence[str], count: int, seed: int
) -> tuple[list[tuple[Rows, Rows]], list[str]]:
    """Pairs of training and tested rows, and notes on what the accuracy then means."""
    if not count:
        return [], []
    if len(rows.places()) == 1:
        note = (
            "The accuracy is on held-out rows of the same recordings. Another person or board will do worse: "
            "to measure that, give --group a column that tells them apart."
        )
        try:
            return [rows.hold_out(seed)], [note]
        except UserError:
            raise UserError(
                "There are too few different rows of each label to measure the accuracy.\n"
                "Add rows, give --group, or skip the measuring with --folds 0."
            ) from None
    splits = [(rows[~tested], rows[tested]) for tested in folds(rows, count, seed)]
    unseen = [np.setdiff1d(tested.labels, training.labels) for training, tested in splits]
    lonely = [labels[index] for index in np.unique(np.concatenate(unseen))]
    if len(lonely) == len(labels) or any(len(np.unique(training.labels)) < 2 for training, _ in splits):
        raise UserError(
            f"Too few groups have {listed(lonely)} to test on one group what was learned from others.\n"
            "Record each label in two groups or more, or leave out --group."
        )
    note = (
        f"Too few groups have {listed(lonely)}: with them left out it cannot be learned, and counts as wrong."
    )
    return splits, [note] * bool(lonely)


def validate(
    splits: list[tuple[Rows, Rows]], labels: Sequence[str], fit: Callable[[Rows], Classifier]
) -> dict[str, Any]:
    if not splits:
        return {"accuracy": None, "integer_accuracy": None, "confusion": None, "by_group": {}}
    given = []
    for training, tested in splits:
        model = fit(training)
        given.append(np.array(list(map(labels.index, model.labels)))[answers(model, tested.values)])
    floats, integers = np.concatenate(given).T
    truth, groups = (
        np.concatenate([getattr(each, key) for _, each in splits]) for key in ("labels", "groups")
    )
    confusion = np.zeros((len(labels), len(labels)), int)
    np.add.at(confusion, (truth, floats), 1)
    right = floats == truth
    places = Rows(np.empty((len(truth), 0)), truth, groups).places()
    return {
        "accuracy": float(right.mean()),
        "integer_accuracy": float(np.mean(integers == truth)),
        "confusion": confusion.tolist(),
        "by_group": {group: float(right[own].mean()) for group, own in places.items()},
    }
