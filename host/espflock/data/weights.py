"""Examples' weights as training can follow them. Only their ratios count."""

import math

import numpy as np
from numpy.typing import NDArray

MAX_RATIO = 8  # of a weight to the mean; beyond it, a few examples would crowd out all others
_MAX_SLOWING = 2  # of the mean step, before heavy windows are repeated instead

Weights = NDArray[np.float64]


def capped(weights: Weights) -> Weights:
    """With the heaviest lowered, just until none is over `MAX_RATIO` times the mean."""
    ordered, count = np.sort(weights), len(weights)
    lighter = np.cumsum(ordered) - ordered  # a running sum has one order, so every PC gives these bits
    # Were all from this place on lowered to its weight, would that be within the ratio?
    within = ordered * count <= MAX_RATIO * (lighter + ordered * np.arange(count, 0, -1))
    if within.all():
        return weights
    first = int(within.argmin())
    return weights.clip(max=float(MAX_RATIO * lighter[first] / (count - MAX_RATIO * (count - first))))


def balance(weights: Weights) -> tuple[NDArray[np.int64], Weights]:
    """How often each window comes in a pass, and its share of a whole step each time.

    No step may exceed the rate, so a window that outweighs most others comes more often.
    """
    weights = capped(weights)
    heaviest, mean = weights.max(), math.fsum(weights) / len(weights)
    relative = weights / (heaviest if heaviest <= _MAX_SLOWING * mean else mean)
    turns = np.ceil(relative.round(9)).clip(min=1)
    return turns.astype(np.int64), np.minimum(relative / turns, 1)
