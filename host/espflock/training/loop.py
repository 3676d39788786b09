"""Training and scoring in any mode: send windows, gather the loss."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from espflock.data.corpus import Window
from espflock.models.reference.fixed import LOSS_ONE, gradient_length
from espflock.modes.interface import Checkpoints, Mode, Step
from espflock.progress import Observer
from espflock.training import schedule
from espflock.training.rates import Rates
from espflock.training.recipe import Recipe

_SMOOTHING_TOKENS = 512


@dataclass(frozen=True)
class StepResult:
    step: int
    epoch: int
    ends_epoch: bool
    tokens: int  # so far
    loss: float  # nats a token in this batch, before its update
    smoothed_loss: float
    best_loss: float  # the lowest smoothed one
    rate: float
    gradient_norm: float  # of the mean loss, before clipping


@dataclass(frozen=True)
class Score:
    loss: float  # nats a token
    tops: list[int]  # the most likely id for each target


class Course:
    """A run's steps. Each follows from the seed and from the losses before it."""

    def __init__(self, windows: Sequence[Window], tokens: int, recipe: Recipe) -> None:
        self.tokens = tokens
        self.last = StepResult(0, 0, False, 0, 0, 0, math.inf, 0, 0)
        self._rates = Rates(recipe.schedule)
        self._ahead = schedule.steps(windows, tokens, recipe, self._rates)

    def skip(self, done: Iterable[StepResult]) -> None:
        """Only the adaptive schedule needs every step."""
        for result in done:
            for _ in range(result.step - self.last.step):
                next(self._ahead)
            self._rates.observe(result.loss)
            self.last = result

    def train(
        self, mode: Mode, until: int, checkpoints: Checkpoints, observer: Observer
    ) -> Iterator[StepResult]:
        """Up to the step that brings the tokens to `until`."""
        unanswered: deque[schedule.Planned] = deque()

        def feed() -> Iterator[Step]:
            for planned in self._ahead:
                unanswered.append(planned)
                yield planned.step
                if planned.tokens >= until:
                    return

        for summed, squares in mode.train(feed(), checkpoints):
            planned, smoothed = unanswered.popleft(), self.last.smoothed_loss
            count = planned.targets
            loss = summed / LOSS_ONE / count
            smoothed += (loss - smoothed) * count / min(planned.tokens, max(count, _SMOOTHING_TOKENS))
            self._rates.observe(loss)
            self.last = StepResult(
                planned.number,
                planned.epoch,
                planned.ends_epoch,
                planned.tokens,
                loss,
                smoothed,
                min(smoothed, self.last.best_loss),
                planned.rate,
                gradient_length(*squares) / count,
            )
            observer.advance(count, smoothed)
            yield self.last


def score(mode: Mode, windows: Sequence[Window], observer: Observer, phase: str) -> Score:
    observer.phase(phase, sum(window.targets for window in windows))
    total = 0
    tops: list[int] = []
    for summed, window_tops in mode.score(windows):
        total += summed
        tops += window_tops
        observer.advance(len(window_tops), total / LOSS_ONE / len(tops))
    return Score(total / LOSS_ONE / len(tops), tops)
