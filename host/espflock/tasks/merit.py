"""Held-out scores as figures, and whether one adapter is better than another."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from espflock.models.reference.fixed import LOSS_ONE
from espflock.modes.federated.interface import Score
from espflock.tasks.task import Task

_SLIGHT_LOSS = 0.1  # of a class's held-out rows
_HEAVY_LOSS = 1 / 3  # of those that it had right


def total(scores: Iterable[Score]) -> Score:
    loss, right, units, *by_class = zip(*scores, strict=True)
    return Score(sum(loss), sum(right), sum(units), *(np.sum(each, axis=0).tolist() for each in by_class))


def figures(task: Task[Any], scores: Iterable[Score]) -> tuple[float, float | None]:
    """The mean loss, and a classifier's accuracy."""
    loss, right, units, *_ = total(scores)
    return loss / LOSS_ONE / units, right / units if task.labels else None


def merit(task: Task[Any], score: Score) -> tuple[float, float]:
    """Higher is better. For a classifier accuracy comes first, since that is what its owner sees."""
    loss, accuracy = figures(task, [score])
    return accuracy or 0, -loss


def harmed_classes(task: Task[Any], before: Score, after: Score) -> list[str]:
    """A label that was given too often must lose some rows for the others to gain. Its F1 score tells."""
    harmed = []
    for at, rows in enumerate(before.rows_by_class):
        was, now = before.right_by_class[at], after.right_by_class[at]
        if was - now <= _SLIGHT_LOSS * rows or (was - now == 1 and now):  # one row may be chance
            continue
        f1_falls = now / (rows + after.answers_by_class[at]) < was / (rows + before.answers_by_class[at])
        if f1_falls or was - now > _HEAVY_LOSS * was:
            harmed.append(task.labels[at])
    return harmed


def comparison(task: Task[Any], **scores: Collection[Score]) -> dict[str, Any]:
    """Figures whose names end in each keyword, such as `loss_before`. Without scores, a figure is None."""
    found: dict[str, Any] = {}
    for when, each in scores.items():
        found[f"loss_{when}"], found[f"accuracy_{when}"] = figures(task, each) if each else (None, None)
    if not task.labels:
        return found
    totals = {when: total(each) for when, each in scores.items() if each}
    classes: list[dict[str, Any]] = [
        {"label": label, "rows": 0, **{f"accuracy_{when}": None for when in scores}} for label in task.labels
    ]
    for when, score in totals.items():
        for own, right, rows in zip(classes, score.right_by_class, score.rows_by_class, strict=False):
            own |= {"rows": rows, f"accuracy_{when}": right / rows} if rows else {}
    return found | {"classes": classes, "unchecked_classes": [c["label"] for c in classes if not c["rows"]]}
