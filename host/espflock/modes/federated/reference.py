"""No boards: every client's turns in the integer reference on the PC."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from espflock.cluster.recovery import Failure
from espflock.modes.federated import averaging
from espflock.modes.federated.assignment import Assignment
from espflock.modes.federated.interface import ClientData, Masters, Outcome, Score, Seat, Turn
from espflock.modes.federated.trainable import Trainable


class OnThePC:
    """With `at_home`, a held-out part is scored with the masters that the client of its name has trained."""

    def __init__(
        self,
        model: Trainable,
        clients: Mapping[str, ClientData],
        held_out: Mapping[str, ClientData],
        assignment: Assignment,
        at_home: bool,
    ) -> None:
        self._model, self._clients, self._held_out = model, clients, held_out
        self._assignment, self._at_home = assignment, at_home
        self._masters = model.start
        self._trained: dict[str, Masters] = {}

    def prepare(self, masters: Masters) -> None:
        self._masters, self._trained = masters, {}

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        self._clients, self._held_out = {**self._clients, **clients}, held_out

    def recover(self, failure: Failure) -> None:
        raise failure

    def seats(self) -> dict[str, Seat]:
        return {name: Seat(at, self._assignment.unit_s[at]) for name, at in self._assignment.boards.items()}

    def train(
        self, turns: Mapping[str, Turn], rate: int, *, falls: bool = False, waits: bool = False
    ) -> dict[str, Outcome]:
        outcomes = {}
        for name, (seed, first, count) in turns.items():
            trainee = self._model.trainee(self._masters, self._clients[name])
            steps = [
                trainee.step(seed, first + done, rate * (count - done) // count if falls else rate)
                for done in range(count)
            ]
            outcomes[name] = Outcome(count, sum(loss for loss, _ in steps), sum(n for _, n in steps), 0)
            self._trained[name] = trainee.masters(falls)
        return outcomes

    def average(self, weights: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        mean = averaging.mean(self._trained, weights)
        return mean, {name: averaging.distance(self._trained[name], mean) for name in weights}

    def trained(self, client: str) -> Masters:
        return self._trained[client]

    def score(self, parts: Sequence[str]) -> dict[str, Score]:
        own = self._trained if self._at_home else {}
        return {
            name: self._model.trainee(own.get(name, self._masters), self._held_out[name]).score()
            for name in parts
        }

    def roles(self) -> dict[str, str]:
        return dict(self._assignment.roles)

    def seconds(self) -> float:
        return time.perf_counter()

    def tally(self) -> dict[str, Any]:
        return {"recoveries": 0}

    def report(self) -> dict[str, Any]:
        return {"boards": []}
