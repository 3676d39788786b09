"""What every way of running a model offers. Losses, rates and temperatures are the fixed-point ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from espflock.models.adapter import Adapter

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


class Mode(Protocol):
    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        """Each window's summed loss, and the most likely id at each position."""

    def train(self, steps: Iterable[tuple[Window, int]]) -> Iterator[int]:
        """One update for each window and rate. Yields the summed loss from before that update."""

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """Each new id but an end token, after its prompt's number. The number also sets its chance."""

    def adapter(self) -> Adapter:
        """As training has left it."""

    def report(self) -> dict[str, Any]:
        """The plan and each board's statistics, for the run's record."""
