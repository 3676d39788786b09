"""The settings that a language model's data gets where no option, preset or earlier adapter says otherwise.

They follow from the data and the model, and never from the boards, so that any boards give one adapter.
"""

from collections.abc import Collection
from typing import Any

from espflock import defaults
from espflock.data.corpus import Corpus
from espflock.models.llama import Shape

_TUNED_WIDTH = 64  # of the models for which the rates were chosen


def for_pairs(shape: Shape, training: Collection[Corpus], alone: bool) -> dict[str, Any]:
    """Where clients train `alone`, each gets the whole length."""
    targets, positions = sum(each.targets for each in training), sum(each.positions for each in training)
    most = defaults.PAIRS_PASSES * targets // (len(training) if alone else 1)
    return defaults.PAIRS | {
        # Each master moves by about the rate, so an update moves a wider model's outputs further.
        "rate": round(defaults.PAIRS["rate"] * min(_TUNED_WIDTH / shape.dim, 1), 4) or 0.0001,
        "tokens": max(min(defaults.PAIRS_POSITIONS * targets // positions, most), 1),
    }
