"""Training and scoring in any mode: send windows, gather the loss."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from espflock.models.reference import LOSS_ONE, rate_to_fixed
from espflock.modes.interface import Checkpoints, Mode, Window
from espflock.progress import Observer
from espflock.training.schedule import Step, targets

_SMOOTHING_TOKENS = 512


@dataclass(frozen=True)
class StepResult:
    step: int
    tokens: int  # so far
    loss: float  # nats a token in this window, before its update
    smoothed_loss: float
    rate: float


@dataclass(frozen=True)
class Score:
    loss: float  # nats a token
    tops: list[int]  # the most likely id at each position


START = StepResult(0, 0, 0, 0, 0)


def train(
    mode: Mode, steps: Iterable[Step], checkpoints: Checkpoints, observer: Observer, after: StepResult = START
) -> Iterator[StepResult]:
    sent, answered = itertools.tee(steps)
    losses = mode.train(((step.window, rate_to_fixed(step.rate)) for step in sent), checkpoints)
    done, smoothed = after.tokens, after.smoothed_loss
    for number, (summed, step) in enumerate(zip(losses, answered, strict=True), after.step + 1):
        count = len(step.window) - 1
        done += count
        loss = summed / LOSS_ONE / count
        smoothed += (loss - smoothed) * count / min(done, max(count, _SMOOTHING_TOKENS))
        observer.advance(count, smoothed)
        yield StepResult(number, done, loss, smoothed, step.rate)


def score(mode: Mode, windows: Sequence[Window], observer: Observer, phase: str) -> Score:
    observer.phase(phase, targets(windows))
    total = 0
    tops: list[int] = []
    for summed, window_tops in mode.score(windows):
        total += summed
        tops += window_tops
        observer.advance(len(window_tops), total / LOSS_ONE / len(tops))
    return Score(total / LOSS_ONE / len(tops), tops)
