"""From the rows that one deployed classifier has stored to those of another with the same inputs."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from espflock.models.classifier.windowing import STATISTICS

_FACTOR_ONE = 1 << 13
_TWO = Fraction(2)


def is_same_task(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """The same inputs and windows, and the same labels, or the labels of one and some more.

    Both models are given as their boards describe them.
    """
    if set(old.get("inputs", ())) != set(new["inputs"]):
        return False
    fewer, more = sorted((set(old["labels"]), set(new["labels"])), key=len)
    return _window_length(old) == _window_length(new) and fewer <= more


def terms(old: Mapping[str, Any], new: Mapping[str, Any], bits: int) -> list[tuple[int, int, int]] | None:
    """For each new value: the old one's place, and the gain and bias, with so many bits of fraction."""
    if not is_same_task(old, new):
        return None
    before, after = _scales(old), _scales(new)
    found = []
    for feature, (step, zero) in after.items():
        old_step, old_zero = before[feature]
        gain, bias = old_step / step, (old_zero - zero) / step + Fraction(1, 2)
        found.append((list(before).index(feature), round(gain * 2**bits), round(bias * 2**bits)))
    return found


def _window_length(about: Mapping[str, Any]) -> int | None:
    return int(about["window"][0]) if about["window"] else None


def _scales(about: Mapping[str, Any]) -> dict[tuple[str, str], tuple[Fraction, Fraction]]:
    """By input and statistic: what one step of a stored value is in the input's unit, and what zero is."""
    inputs, window = about["inputs"], about["window"]
    features = [(name, statistic) for statistic in (STATISTICS if window else [""]) for name in inputs]
    scales = {}
    for at, (feature, shift, offset, factor) in enumerate(zip(features, *about["scaling"], strict=True)):
        step, zero = Fraction(_FACTOR_ONE, factor) / _TWO**shift, offset / _TWO**shift
        if window:
            count, centre = _TWO ** -window[2][at % len(inputs)], window[3][at % len(inputs)]
            step, zero = step * count, (zero + centre * (feature[1] != "std")) * count
        scales[feature] = step, zero
    return scales
