"""Which windows are trained on when, and how far each update goes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.data.corpus import Window
from espflock.data.shuffling import shuffled
from espflock.models.reference.fixed import WEIGHT_ONE, Update, rate_to_fixed, to_16_bits
from espflock.modes.interface import Step
from espflock.training.consolidation import pull
from espflock.training.rates import Rates
from espflock.training.recipe import Recipe

_FULL_WINDOW = 64


@dataclass(frozen=True)
class Planned:
    step: Step
    number: int  # from 1
    epoch: int  # from 1
    ends_epoch: bool
    targets: int
    tokens: int  # targets so far, with these
    rate: float


def steps(windows: Sequence[Window], tokens: int, recipe: Recipe, rates: Rates) -> Iterator[Planned]:
    """Shuffled passes until exactly `tokens` targets are done. No weight is above 1."""
    done, numbers = 0, itertools.count(1)
    for epoch in itertools.count():
        order = shuffled(len(windows), "epoch", epoch, recipe.seed)
        for first in range(0, len(order), recipe.batch):
            whole = [windows[index] for index in order[first : first + recipe.batch]]
            batch = list(_cut(whole, tokens - done))
            targets, number = sum(window.targets for window in batch), next(numbers)
            # An update has the same size whatever is behind it, so few or poor tokens must step less far.
            size = math.sqrt(min(targets, _FULL_WINDOW) / _FULL_WINDOW)
            size *= math.fsum(window.weight * window.targets for window in batch) / targets
            rate = recipe.rate * size * rates.share(number, done / tokens)
            done += targets
            ends_epoch = first + recipe.batch >= len(order) and batch == whole
            yield Planned(_step(batch, rate, recipe), number, epoch + 1, ends_epoch, targets, done, rate)
            if done == tokens:
                return


def _cut(windows: Sequence[Window], targets: int) -> Iterator[Window]:
    for window in windows:
        if targets > 0:
            yield dataclasses.replace(window, tokens=window.tokens[: window.unscored + targets + 1])
        targets -= window.targets


def _step(batch: Sequence[Window], rate: float, recipe: Recipe) -> Step:
    heaviest = max(window.weight for window in batch)
    weights = [to_16_bits(window.weight / heaviest, WEIGHT_ONE) for window in batch]
    decay = to_16_bits(rate * recipe.weight_decay, 1 << 20)
    return Step(batch, weights, Update(rate_to_fixed(rate), decay, pull(rate * recipe.ewc), recipe.clip))
