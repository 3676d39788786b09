"""Rounds on the PC, with the weighted average of masters. It is the specification: boards give its bits."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from espflock.modes.federated.clients import Assignment
from espflock.modes.federated.interface import ClientData, Division, Masters, Outcome, Score, Trainable, Turn

WEIGHT_ONE = 1 << 14
PIECE = 106  # masters in one message
_DISTANCE_ONE = 1 << 11


class OnThePC:
    source = "reference"
    samples: Sequence[dict[str, Any]] = ()

    def __init__(self, model: Trainable, data: Division, assignment: Assignment) -> None:
        self._model, self.assignment = model, assignment
        self.clients, self.held_out = data
        self._trained: dict[str, Masters] = {}

    def prepare(self, masters: Masters) -> None:
        """Afterwards, every board holds these masters and its clients' data."""
        self._masters, self._trained = masters, {}

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        """Other data for some of the same clients, from the next `prepare` on."""
        self.clients, self.held_out = {**self.clients, **clients}, dict(held_out)

    def train(
        self, turns: Mapping[str, Turn], rate: int, *, falls: bool = False, waits: bool = False
    ) -> dict[str, Outcome]:
        """Unless it `waits`, a late board is cut short, and a lost one's clients have no outcome.

        A rate that `falls` goes down to 0 over each turn, which is then a whole tuning: a classifier's ends
        with `Learner.shrink`.
        """
        outcomes = {}
        for name, turn in turns.items():
            data = self.clients[name]
            self._trained[name], outcomes[name] = self._model.train(self._masters, data, turn, rate, falls)
        return outcomes

    def average(self, weights: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        """The mean by Q14 weights, which every board then holds, and each client's distance from it."""
        average = mean(self._trained, weights)
        return average, {name: distance(self._trained[name], average) for name in weights}

    def trained(self, client: str) -> Masters:
        """As its latest turn left them."""
        return self._trained[client]

    def score(self, parts: Sequence[str]) -> dict[str, Score]:
        """Of the prepared masters, or of those that the client of a part's name has trained since."""
        held = {name: self._trained.get(name, self._masters) for name in parts}
        return {name: self._model.score(masters, self.held_out[name]) for name, masters in held.items()}

    def seconds(self) -> float:
        return time.perf_counter()

    def tally(self) -> dict[str, Any]:
        return {"recoveries": 0}

    def report(self) -> dict[str, Any]:
        return {"boards": []}


def weights_of(batches: Mapping[str, int]) -> dict[str, int]:
    """In proportion to the work. They sum to exactly one: the largest remainders are rounded up."""
    total = sum(batches.values())
    weights = {name: count * WEIGHT_ONE // total for name, count in batches.items()}
    by_remainder = sorted(batches, key=lambda name: (-(batches[name] * WEIGHT_ONE % total), name))
    for name in by_remainder[: WEIGHT_ONE - sum(weights.values())]:
        weights[name] += 1
    return weights


def mean(trained: Mapping[str, Masters], weights: Mapping[str, int]) -> Masters:
    """Halves round down."""
    total = np.sum([trained[name].astype(np.int64) * weight for name, weight in weights.items()], axis=0)
    return np.asarray(-(WEIGHT_ONE // 2 - total >> 14), np.int16)


def distance(masters: Masters, average: Masters) -> int:
    """Squared, in the coarse steps that let a board sum it in 32 bits."""
    quarters = (masters.astype(np.int64) - average + 2) >> 2
    return int((quarters**2 >> 7).sum())


def drift(distances: Mapping[str, int], average: Masters) -> float:
    """The largest change that averaging made to a client's masters, as a share of their length."""
    length = int((average.astype(np.int64) ** 2).sum())
    return math.sqrt(max(distances.values()) * _DISTANCE_ONE / max(length, 1))


def pieces(parts: Sequence[int]) -> Iterator[slice]:
    """No piece spans two stages."""
    first = 0
    for size in parts:
        yield from (slice(first + at, first + min(at + PIECE, size)) for at in range(0, size, PIECE))
        first += size


def from_bytes(data: bytes) -> Masters:
    """The reverse of `stored_rows`."""
    return (np.frombuffer(data, "<u2").astype(np.int32) - 32768).astype(np.int16)
