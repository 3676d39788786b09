"""When to score the held-out text, which adapter is the best, and when to stop."""

from collections.abc import Sequence
from typing import TypedDict

_SHORTEST_INTERVAL = 1024
_USUAL_INTERVAL = 4096
_TRAINED_TO_SCORED = 4  # tokens; scoring then takes about a tenth of the time
_MOST_CHECKS = 50


class Validation(TypedDict):
    step: int
    epoch: int
    tokens: int
    loss: float


def interval(tokens: int, an_epoch: int, held_out: int) -> int:
    """In tokens: once an epoch for a short text, which is soon memorised."""
    floor = max(_SHORTEST_INTERVAL, _TRAINED_TO_SCORED * held_out, tokens // _MOST_CHECKS)
    return max(min(an_epoch, _USUAL_INTERVAL), floor)


def best(validations: Sequence[Validation]) -> Validation:
    """The first is that of the adapter before training."""
    return min(validations, key=lambda validation: validation["loss"])


def is_exhausted(validations: Sequence[Validation], patience: int) -> bool:
    """In the first pass nothing is memorised yet, so there a check counts only if training has done harm."""
    top, before = best(validations), validations[0]["loss"]
    later = [each for each in validations if each["step"] > top["step"]]
    return 0 < patience <= sum(each["epoch"] > 1 or each["loss"] >= before for each in later)
