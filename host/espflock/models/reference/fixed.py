"""Settings and results in the fixed-point forms that boards use."""

import math
from typing import NamedTuple

from espflock.defaults import MAX_CLIP
from espflock.errors import UserError

LOSS_ONE = 1 << 12
WEIGHT_ONE = 1 << 8
TEMPERATURE_ONE = PENALTY_ONE = 1 << 12


class Update(NamedTuple):
    """In the order of the update message."""

    rate: int  # Q18
    decay: int = 0  # Q20: the share of itself that a master loses
    pull: int = 0  # Q22: the share of its way from the prior that it loses, for each unit of importance
    clip: int = MAX_CLIP  # in mean magnitudes
    measures: bool = False  # importance grows, and no master moves


# At this rate, a gradient of mean magnitude adds MEAN_IMPORTANCE.
MEASURE = Update(rate=256, measures=True)
MEAN_IMPORTANCE = 4


class Limits(NamedTuple):
    """On the tokens that a draw chooses from. 0 is none."""

    top_k: int = 0
    top_p: int = 0  # Q15
    penalty: int = 0  # Q12, for the ids that the text already has


NO_LIMITS = Limits()


def to_16_bits(value: float, one: int) -> int:
    """Only zero becomes zero."""
    return min(max(round(value * one), int(value > 0)), 65535)


def _checked(name: str, value: float, one: int) -> int:
    if not 0 <= value <= 65536 / one:
        raise UserError(f"The {name} is {value}. Choose one from 0 to {65536 / one:g}.")
    return to_16_bits(value, one)


def rate_to_fixed(rate: float) -> int:
    return _checked("learning rate", rate, 1 << 18)


def temperature_to_fixed(temperature: float) -> int:
    return _checked("temperature", temperature, TEMPERATURE_ONE)


def gradient_length(squares: int, exponent: int) -> float:
    """In nats. Boards differentiate a loss that is counted in bits."""
    return math.sqrt(math.ldexp(squares, exponent)) * math.log(2)
