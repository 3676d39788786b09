"""What every way of running a model offers. Losses, rates and temperatures are the fixed-point ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from espflock.models.adapter import Adapter

CHECKPOINT_S = 10  # the shortest pause between checkpoints, unless the user names one

Window = Sequence[int]  # ids, of which all but the first are targets


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    count: int  # the most to write after them


@dataclass(frozen=True)
class Sampling:
    temperature: int
    seed: int
    end_tokens: Sequence[int]


@dataclass(frozen=True)
class Checkpoints:
    save: Callable[[int, Adapter], None]  # takes the adapter after so many of the steps, once it is whole
    tokens: int  # in all the steps
    every_s: float | None  # None: as often as costs little
    after_failure: bool = False  # the first then comes soon, since another failure may


class Mode(Protocol):
    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        """Each window's summed loss, and the most likely id at each position."""

    def train(self, steps: Iterable[tuple[Window, int]], checkpoints: Checkpoints) -> Iterator[int]:
        """One update for each window and rate. Yields the summed loss from before that update."""

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """Each new id but an end token, after its prompt's number. The number also sets its chance."""

    def adapter(self) -> Adapter:
        """As training has left it."""

    def report(self) -> dict[str, Any]:
        """The plan and each board's statistics, for the run's record."""
