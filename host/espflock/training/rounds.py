"""One federated round after another. Each follows from the seed and from the rounds before it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from espflock import defaults
from espflock.devices.profiles import profile
from espflock.errors import RunError
from espflock.models.reference.fixed import LOSS_ONE, rate_to_fixed
from espflock.modes.federated import reference
from espflock.modes.federated.boards import Federation, persist
from espflock.modes.federated.interface import Masters, Turn
from espflock.tasks.task import Task
from espflock.training.aggregation import Aggregator
from espflock.training.cadence import Cadence, chosen, estimated_sync_seconds
from espflock.training.schedule import Rates
from espflock.training.trainer import Line

_USUAL_BOARD = "esp32-s3"  # whose costs set the anchor, so that equal boards of any kind give one result
_SEED_STRIDE = 7919


class Rounds:
    """`done` are the lines of the rounds that led to `masters`. A `script` has those of a run to repeat."""

    def __init__(
        self,
        task: Task[Any],
        federation: Federation,
        masters: Masters,
        done: Iterable[Line] = (),
        aggregator: Aggregator | None = None,
        script: Sequence[Line] = (),
    ) -> None:
        self._task, self._federation, self._aggregator, self._script = task, federation, aggregator, script
        self._settings = settings = task.settings
        self.masters = masters
        self.number = self.units = 0
        self.an_epoch = sum(data.units for data in federation.clients.values())
        self.count = len(script) or settings.rounds  # None if the budget of tokens or rows ends the run
        self.budget = settings.budget(self.an_epoch)
        self._batches: Counter[str] = Counter()
        self._cadence, self._rates = Cadence(settings), Rates(settings.schedule)
        for line in done:
            self._observe(line)

    @property
    def progress(self) -> float:
        return self.number / self.count if self.count else self.units / self.budget

    def advance(self) -> Line:
        started = self._federation.seconds()
        while not (done := persist(self._federation, self.masters, self._attempt)):
            pass  # every board that had work was lost
        self.masters, line = done
        if self._script and self._script[self.number]["loss"] != line["loss"]:
            raise RunError(
                f"Round {self.number + 1} gives another loss than that run recorded, so this is no replay. "
                "An earlier version of espflock may have made the run. Use that version, or train anew."
            )
        line = {"round": self.number + 1, "seconds": self._federation.seconds() - started} | line
        self._observe(line)
        return line

    def _observe(self, line: Line) -> None:
        self.number, self.units = line["round"], line["tokens"]
        self._batches.update(line["batches"])
        self._cadence.observe(line)
        self._rates.observe(line["loss"])

    def _plan(self) -> tuple[float, int, dict[str, int]]:
        """The rate, the anchor, and each client's batches."""
        settings, assignment = self._settings, self._federation.assignment
        if not (boards := assignment.boards):
            raise RunError("The run cannot go on: no board with rows answers.")
        if self._script:
            line = self._script[self.number]
            batches = {name: count for name, count in line["batches"].items() if count}
            if absent := batches.keys() - boards.keys():
                raise RunError(f"The replay needs the rows on {', '.join(sorted(absent))}, which is gone.")
            return line["rate"], line["anchor"], batches
        rate = settings.rate * self._rates.share(self.number + 1, self.progress)
        anchor = self._cadence.anchor(rate)
        clients = {name: boards[name] for name in chosen(settings, list(boards), self.number + 1)}
        by_board = self._cadence.batches(anchor, {each: assignment.unit_s[each] for each in clients.values()})
        batches = {name: by_board[board] for name, board in clients.items()}
        if not self.count and (left := (self.budget - self.units) / self._units(batches)) < 1:
            batches = {name: math.ceil(count * left) for name, count in batches.items()}
        return rate, anchor, batches

    def _units(self, batches: Mapping[str, int]) -> float:
        clients = self._federation.clients
        return math.fsum(count * self._task.batch_units(clients[name]) for name, count in batches.items())

    def _attempt(self) -> tuple[Masters, Line] | None:
        federation, seed = self._federation, self._settings.seed
        rate, anchor, planned = self._plan()
        boards = {name: board for name, board in federation.assignment.boards.items() if name in planned}
        turns = {
            name: Turn((seed + _SEED_STRIDE * at) & defaults.MAX_SEED, self._batches[name], count)
            for at, name in enumerate(federation.clients)
            if (count := planned.get(name))
        }
        started = federation.seconds()
        outcomes = federation.train(turns, rate_to_fixed(rate), waits=bool(self._script))
        batches = {name: outcome.batches for name, outcome in outcomes.items() if outcome.batches}
        if not batches:
            return None
        masters, distances = self._combine(batches)
        units = sum(outcome.units for outcome in outcomes.values())
        done: Counter[str] = Counter()  # by board
        busy_ms: Counter[str] = Counter()
        for name, outcome in outcomes.items():
            done[boards[name]] += outcome.batches
            busy_ms[boards[name]] += outcome.milliseconds
        if self._cadence.measures and len(outcomes) == len(planned):
            sync_share = max(1 - max(busy_ms.values()) / 1000 / (federation.seconds() - started), 0)
        else:
            sync_share = self._estimated_sync_share(anchor, planned)
        return masters, {
            "batches": batches,
            "boards": boards,
            "loss": sum(outcome.loss for outcome in outcomes.values()) / LOSS_ONE / units,
            "tokens": self.units + units,
            "rate": rate,
            "anchor": anchor,
            "drift": reference.drift(distances, masters),
            "sync_share": sync_share,
            "batch_ms": {board: ms / done[board] for board, ms in busy_ms.items() if done[board] and ms},
            "late": sorted({boards[name] for name, each in outcomes.items() if each.batches < planned[name]}),
            "lost": sorted({boards[name] for name in planned if name not in outcomes}),
            "roles": dict(federation.assignment.roles),
        }

    def _combine(self, batches: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        federation = self._federation
        if not self._aggregator:
            return federation.average(reference.weights_of(batches))
        trained = {
            name: (federation.clients[name].examples, count, federation.trained(name))
            for name, count in batches.items()
        }
        masters = self._aggregator.combine(self.masters, trained)
        return masters, {name: reference.distance(own, masters) for name, (_, _, own) in trained.items()}

    def _estimated_sync_share(self, anchor: int, clients: Mapping[str, int]) -> float:
        units = self._units(dict.fromkeys(clients, anchor)) / len(clients)
        sync_s = estimated_sync_seconds(self._task.parts, len(clients))
        return sync_s / (sync_s + units * self._task.unit_seconds(profile(_USUAL_BOARD)))
