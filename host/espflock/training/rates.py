"""How the learning rate changes over a run, as a share of `--rate`."""

import math
from collections import deque
from collections.abc import Callable

from espflock.modes.interface import READ_AHEAD

_WARM_UP = 0.1  # of the run
_FIRST_SHARE = 0.1
_PERIOD = 8  # steps between changes of an adaptive rate
_UP, _DOWN = 1.25, 0.75
_HIGHEST, _STARTING, _LOWEST = 1.0, 0.75, 1 / 16


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _warm_up(progress: float) -> float:
    if progress < _WARM_UP:
        return _FIRST_SHARE + (1 - _FIRST_SHARE) * progress / _WARM_UP
    return _cosine((progress - _WARM_UP) / (1 - _WARM_UP))


_BY_PROGRESS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "constant": lambda _: 1,
    "cosine": _cosine,
    "warmup": _warm_up,
}


class Rates:
    """The adaptive one rises while a period's loss is the best so far, and otherwise falls."""

    def __init__(self, schedule: str) -> None:
        self._by_progress = _BY_PROGRESS.get(schedule)
        self._period: list[float] = []
        self._best = math.inf
        self._observed = 0
        self._after_steps = deque([_STARTING] * READ_AHEAD, READ_AHEAD)

    def observe(self, loss: float) -> None:
        """Of each step in turn."""
        share = self._after_steps[-1]
        self._period.append(loss)
        if len(self._period) == _PERIOD:
            total = math.fsum(self._period)
            share = min(share * _UP, _HIGHEST) if total < self._best else max(share * _DOWN, _LOWEST)
            self._best, self._period = min(total, self._best), []
        self._after_steps.append(share)
        self._observed += 1

    def share(self, step: int, progress: float) -> float:
        """It ignores the latest losses, which boards may not have reported yet."""
        if self._by_progress:
            return self._by_progress(progress)
        assert self._observed < step <= self._observed + READ_AHEAD
        return self._after_steps[step - self._observed - 1]
