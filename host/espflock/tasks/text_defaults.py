"""The settings that a language model's data gets where no option, preset or earlier adapter says otherwise.

They follow from the data and the model, and never from the boards, so that any boards give one adapter.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from espflock import defaults
from espflock.data.corpus import Corpus
from espflock.models.llama import Llama

_TUNED_WEIGHT = 0.0009  # a mean weight over the width, in the models for which the rate was chosen
_ENOUGH_FOR_BATCHES = 4096  # tokens; a shorter run needs every update that it can get


def for_text(llama: Llama, tokens: int | None) -> dict[str, Any]:
    """`tokens` is the length of a pipeline's run whose batch is not given, or else None."""
    if tokens is None or tokens < _ENOUGH_FOR_BATCHES:
        return {"rate": _fitted(defaults.RATE, llama)}
    # A longer run has the updates to go as far in smaller steps, which leave less noise.
    rate = defaults.TEXT_IN_BATCHES["rate"] * min(defaults.TRAINING_TOKENS / tokens, 1) ** 0.25
    return defaults.TEXT_IN_BATCHES | {"rate": _fitted(rate, llama)}


def for_pairs(llama: Llama, training: Collection[Corpus], alone: bool) -> dict[str, Any]:
    """Where clients train `alone`, each gets the whole length."""
    targets, positions = sum(each.targets for each in training), sum(each.positions for each in training)
    most = defaults.PAIRS_PASSES * targets // (len(training) if alone else 1)
    return defaults.PAIRS | {
        "rate": _fitted(defaults.PAIRS["rate"], llama),
        "tokens": max(min(defaults.PAIRS_POSITIONS * targets // positions, most), 1),
    }


def _fitted(rate: float, llama: Llama) -> float:
    """Masters move by about the rate in any model, which upsets a wide one with small weights more.

    Both A and B move, so their product goes with the rate's square.
    """
    weight = np.mean([np.abs(block.up).mean(dtype=np.float64) for block in llama.blocks])
    share = min(math.sqrt(weight / llama.shape.dim / _TUNED_WEIGHT), 1)
    return float(f"{max(rate * share, 0.001):.2g}")
