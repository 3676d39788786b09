"""A run's steps: the order of its windows, which of them share an update, and how far each update goes."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from espflock.data.corpus import Window
from espflock.data.shuffling import shuffled
from espflock.models.reference.fixed import (
    LOSS_ONE,
    MEAN_IMPORTANCE,
    WEIGHT_ONE,
    Update,
    gradient_length,
    rate_to_fixed,
    to_16_bits,
)
from espflock.modes.interface import READ_AHEAD, Checkpoints, Mode, Step
from espflock.progress import Observer
from espflock.settings import Settings
from espflock.tasks.text import FULL_WINDOW

IMPORTANCE_TEXTS = 16  # on which EWC measures how much each master matters

_SHORT = 0.5  # of the mean window
_SMOOTHING_TOKENS = 512
_WARM_UP = 0.1  # of the run
_FIRST_SHARE = 0.1
_PERIOD = 8  # steps between changes of an adaptive rate
_UP, _DOWN = 1.25, 0.75
_HIGHEST, _STARTING, _LOWEST = 1.0, 0.75, 1 / 16
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples lie most evenly round a circle


def varied(windows: Sequence[Window], order: Sequence[int]) -> list[int]:
    """Another order, in which any few pairs in a row have unlike answers.

    A batch's gradient is then nearer to that of all the data, so a task takes fewer tokens.
    """
    by_answer = sorted(order, key=lambda at: [*(each := windows[at]).tokens[each.unscored + 1 :]])
    turns = sorted(range(len(order)), key=lambda turn: (turn + order[0]) * _GOLDEN % 2**32)
    return [at for _, at in sorted(zip(turns, by_answer, strict=True))]


def one_pass(windows: Sequence[Window], targets: int, varies: bool, *seed: object) -> Iterator[Window]:
    """It ends after so many `targets`, in the middle of a window if need be."""
    order = shuffled(len(windows), "epoch", *seed)
    for at in varied(windows, order) if varies else order:
        if targets <= 0:
            return
        window = windows[at]
        yield dataclasses.replace(window, tokens=window.tokens[: window.unscored + targets + 1])
        targets -= window.targets


def batches(windows: Iterable[Window], size: int, short: float) -> Iterator[tuple[list[Window], bool]]:
    """Each batch, and whether it is the last.

    A window of fewer than `short` positions is not worth an update, so it joins a batch without counting.
    Likewise, a last batch that is under half full joins the one before it, unless `short` is 0.
    """
    full: list[Window] = []
    filling: list[Window] = []
    count = 0
    for window in windows:
        filling.append(window)
        count += window.positions >= short
        if count == size:
            if full:
                yield full, False
            full, filling, count = filling, [], 0
    if full and count and (2 * count >= size or not short):
        yield full, False
        full = []
    yield full + filling, True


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
    """Shares of --rate. The adaptive one rises while a period's loss is the best so far, or else falls."""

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


class Planned(NamedTuple):
    step: Step
    number: int  # from 1
    epoch: int  # from 1
    ends_epoch: bool
    targets: int
    tokens: int  # targets so far, with these
    positions: int  # the same, with the tokens of prompts
    rate: float


def _step(batch: Sequence[Window], rate: float, settings: Settings) -> Step:
    heaviest = max(window.weight for window in batch)
    weights = [to_16_bits(window.weight / heaviest, WEIGHT_ONE) for window in batch]
    decay = to_16_bits(rate * settings.weight_decay, 1 << 20)
    # It takes a master of mean gradient that share of the way back to the prior.
    pull = to_16_bits(rate * settings.ewc, (1 << 22) // (MEAN_IMPORTANCE * IMPORTANCE_TEXTS))
    return Step(batch, weights, Update(rate_to_fixed(rate), decay, pull, settings.clip))


class Course:
    """Shuffled passes over the windows, until exactly `tokens` targets are done.

    Each step follows from the seed and from the losses before it. No window's weight may be above 1.
    """

    def __init__(self, windows: Sequence[Window], tokens: int, settings: Settings) -> None:
        self._windows, self.tokens, self._settings = windows, tokens, settings
        self.step = self.epoch = self.done = 0  # of the latest, and the tokens so far
        self._smoothed, self._best = 0.0, math.inf
        self._rates = Rates(settings.schedule)
        self._a_pass = positions = pairs = 0
        for window in windows:
            self._a_pass += window.targets
            positions, pairs = positions + window.positions, pairs + (window.unscored > 0)
        self._short = settings.even_batches * _SHORT * positions / len(windows)
        self._varies = settings.even_batches and 2 * pairs > len(windows)
        self._whole = tokens // self._a_pass
        # Time goes by positions, since a prompt's token costs about as much as a scored one.
        self.positions = self._whole * positions + sum(each.positions for each in self._pass(self._whole))
        self.computed = 0  # of those, so far
        self.ahead = self._steps()  # those that are yet to be taken

    def _pass(self, epoch: int) -> Iterator[Window]:
        left = self.tokens - epoch * self._a_pass
        return one_pass(self._windows, left, self._varies, epoch, self._settings.seed)

    def _steps(self) -> Iterator[Planned]:
        settings, done, computed, numbers = self._settings, 0, 0, itertools.count(1)
        for epoch in range(-(-self.tokens // self._a_pass)):
            for batch, is_last in batches(self._pass(epoch), settings.batch, self._short):
                targets, number = sum(window.targets for window in batch), next(numbers)
                # An update has the same size whatever is behind it, so few or poor tokens must step less far.
                size = math.sqrt(min(targets, FULL_WINDOW) / FULL_WINDOW)
                size *= math.fsum(window.weight * window.targets for window in batch) / targets
                rate = settings.rate * size * self._rates.share(number, done / self.tokens)
                step, ends_epoch = _step(batch, rate, settings), is_last and epoch < self._whole
                done, computed = done + targets, computed + step.positions
                yield Planned(step, number, epoch + 1, ends_epoch, targets, done, computed, rate)

    def _observe(self, line: Mapping[str, Any]) -> None:
        self._rates.observe(line["loss"])
        self.step, self.epoch, self.done = line["step"], line["epoch"], line["tokens"]
        self._smoothed, self._best = line["smoothed_loss"], line["best_loss"]

    def skip(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Only the adaptive schedule needs every step's line."""
        for line in lines:
            for _ in range(line["step"] - self.step):
                self.computed = next(self.ahead).positions
            self._observe(line)

    def train(
        self, mode: Mode, until: int, checkpoints: Checkpoints, observer: Observer
    ) -> Iterator[dict[str, Any]]:
        """The lines of steps.jsonl, up to the step that brings the tokens to `until`."""
        unanswered: deque[Planned] = deque()

        def feed() -> Iterator[Step]:
            for planned in self.ahead:
                unanswered.append(planned)
                yield planned.step
                if planned.tokens >= until:
                    return

        for summed, squares in mode.train(feed(), checkpoints):
            planned, smoothed = unanswered.popleft(), self._smoothed
            count = planned.targets
            loss = summed / LOSS_ONE / count
            smoothed += (loss - smoothed) * count / min(planned.tokens, max(count, _SMOOTHING_TOKENS))
            line = {
                "step": planned.number,
                "epoch": planned.epoch,
                "ends_epoch": planned.ends_epoch,
                "tokens": planned.tokens,
                "loss": loss,  # nats a token in this batch, before its update
                "smoothed_loss": smoothed,
                "best_loss": min(smoothed, self._best),
                "rate": planned.rate,
                "gradient_norm": gradient_length(*squares) / count,  # of the mean loss, before clipping
            }
            self._observe(line)
            self.computed = planned.positions
            observer.advance(planned.step.positions, smoothed)
            yield line
