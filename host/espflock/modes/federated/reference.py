"""No boards: every client's turns in the integer reference on the PC."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from espflock.modes.federated import averaging
from espflock.modes.federated.clients import Assignment
from espflock.modes.federated.interface import ClientData, Division, Masters, Outcome, Score, Trainable, Turn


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
        mean = averaging.mean(self._trained, weights)
        return mean, {name: averaging.distance(self._trained[name], mean) for name in weights}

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
