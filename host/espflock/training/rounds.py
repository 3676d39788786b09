"""One federated round after another. Each follows from the seed and from the rounds before it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from espflock import defaults
from espflock.cluster.recovery import Failure
from espflock.devices.profiles import profile
from espflock.errors import RunError
from espflock.models.reference.fixed import LOSS_ONE, rate_to_fixed
from espflock.modes.federated import averaging
from espflock.modes.federated.interface import ClientData, Federation, Masters, Outcome, Turn
from espflock.modes.federated.trainable import Trainable
from espflock.training.aggregation import Aggregator
from espflock.training.cadence import Cadence, RoundSettings, estimated_sync_seconds
from espflock.training.rates import Rates
from espflock.training.recipe import Recipe

Line = dict[str, Any]  # of rounds.jsonl
Result = TypeVar("Result")

_USUAL_BOARD = "esp32-s3"  # whose costs set the anchor, so that equal boards of any kind give one result
_SEED_STRIDE = 7919


@dataclass(frozen=True)
class RoundInputs:
    """With a `script`, the lines of an earlier run, its rounds are repeated."""

    model: Trainable
    clients: Mapping[str, ClientData]
    held_out: Mapping[str, ClientData]
    recipe: Recipe
    round_settings: RoundSettings
    aggregator: Aggregator | None = None
    script: Sequence[Line] | None = None

    @property
    def an_epoch(self) -> int:
        return sum(share.units for share in self.clients.values())

    @property
    def rounds(self) -> int | None:
        """None if a number of tokens or rows ends the run."""
        return self.round_settings.rounds if self.script is None else len(self.script)

    @property
    def budget(self) -> int:
        return self.recipe.budget(self.an_epoch)


def persist(federation: Federation, masters: Masters, work: Callable[[], Result]) -> Result:
    """Does the work on boards that hold these masters, and again after each failure."""
    while True:
        try:
            federation.prepare(masters)
            return work()
        except Failure as failure:
            federation.recover(failure)


class Rounds:
    """`done` are the lines of the rounds that led to `masters`."""

    def __init__(
        self, round_inputs: RoundInputs, federation: Federation, masters: Masters, done: Iterable[Line] = ()
    ) -> None:
        self._round_inputs, self._federation = round_inputs, federation
        self.masters = masters
        self.number = self.units = 0
        self._batches: Counter[str] = Counter()
        self._cadence, self._rates = Cadence(round_inputs.round_settings), Rates(round_inputs.recipe.schedule)
        for line in done:
            self._observe(line)

    @property
    def progress(self) -> float:
        rounds = self._round_inputs.rounds
        return self.units / self._round_inputs.budget if rounds is None else self.number / max(rounds, 1)

    def advance(self) -> Line:
        started = self._federation.seconds()
        while not (done := persist(self._federation, self.masters, self._attempt)):
            pass  # every board that had work was lost
        self.masters, line = done
        if (script := self._round_inputs.script) is not None and script[self.number]["loss"] != line["loss"]:
            raise RunError(
                f"Round {self.number + 1} gives another loss than that run recorded, so this is no replay. "
                "An earlier version of espflock may have made the run. Use that version, or train anew."
            )
        self._observe(
            line := {"round": self.number + 1, "seconds": self._federation.seconds() - started} | line
        )
        return line

    def _observe(self, line: Line) -> None:
        self.number, self.units = line["round"], line["tokens"]
        self._batches.update(line["batches"])
        self._cadence.observe(line)
        self._rates.observe(line["loss"])

    def _plan(self) -> tuple[float, int, dict[str, int]]:
        """The rate, the anchor, and each client's batches."""
        round_inputs, seats = self._round_inputs, self._federation.seats()
        if not seats:
            raise RunError("The run cannot go on: no board with rows answers.")
        if round_inputs.script is not None:
            line = round_inputs.script[self.number]
            batches = {name: count for name, count in line["batches"].items() if count}
            if absent := batches.keys() - seats.keys():
                raise RunError(f"The replay needs the rows on {', '.join(sorted(absent))}, which is gone.")
            return line["rate"], line["anchor"], batches
        rate = round_inputs.recipe.rate * self._rates.share(self.number + 1, self.progress)
        anchor = self._cadence.anchor(rate)
        chosen = round_inputs.round_settings.chosen(list(seats), round_inputs.recipe.seed, self.number + 1)
        batches = self._cadence.batches(anchor, {name: seats[name] for name in chosen})
        if (
            round_inputs.rounds is None
            and (left := (round_inputs.budget - self.units) / self._units(batches)) < 1
        ):
            batches = {name: math.ceil(count * left) for name, count in batches.items()}
        return rate, anchor, batches

    def _units(self, batches: Mapping[str, int]) -> float:
        model, clients = self._round_inputs.model, self._round_inputs.clients
        return math.fsum(count * model.batch_units(clients[name]) for name, count in batches.items())

    def _attempt(self) -> tuple[Masters, Line] | None:
        round_inputs, federation = self._round_inputs, self._federation
        rate, anchor, planned = self._plan()
        boards = {name: seat.board for name, seat in federation.seats().items() if name in planned}
        turns = {
            name: Turn(
                (round_inputs.recipe.seed + _SEED_STRIDE * at) & defaults.MAX_SEED, self._batches[name], count
            )
            for at, name in enumerate(round_inputs.clients)
            if (count := planned.get(name))
        }
        started = federation.seconds()
        outcomes = federation.train(turns, rate_to_fixed(rate), waits=round_inputs.script is not None)
        batches = {name: outcome.batches for name, outcome in outcomes.items() if outcome.batches}
        if not batches:
            return None
        masters, distances = self._combine(batches)
        units = sum(outcome.units for outcome in outcomes.values())
        by_board = _by_board(outcomes, boards)
        if self._cadence.measures and len(outcomes) == len(planned):
            busy_s = max(milliseconds for _, milliseconds in by_board.values()) / 1000
            sync_share = max(1 - busy_s / (federation.seconds() - started), 0)
        else:
            sync_share = self._estimated_sync_share(anchor, planned)
        return masters, {
            "batches": batches,
            "boards": boards,
            "loss": sum(outcome.loss for outcome in outcomes.values()) / LOSS_ONE / units,
            "tokens": self.units + units,
            "rate": rate,
            "anchor": anchor,
            "drift": averaging.drift(distances, masters),
            "sync_share": sync_share,
            "batch_ms": {board: ms / count for board, (count, ms) in by_board.items() if count and ms},
            "late": sorted({boards[name] for name, each in outcomes.items() if each.batches < planned[name]}),
            "lost": sorted({boards[name] for name in planned if name not in outcomes}),
            "roles": federation.roles(),
        }

    def _combine(self, batches: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        round_inputs, federation = self._round_inputs, self._federation
        if not round_inputs.aggregator:
            return federation.average(averaging.weights_of(batches))
        trained = {
            name: (round_inputs.clients[name].examples, count, federation.trained(name))
            for name, count in batches.items()
        }
        masters = round_inputs.aggregator.combine(round_inputs.model, self.masters, trained)
        return masters, {name: averaging.distance(own, masters) for name, (_, _, own) in trained.items()}

    def _estimated_sync_share(self, anchor: int, clients: Mapping[str, int]) -> float:
        model = self._round_inputs.model
        units = self._units(dict.fromkeys(clients, anchor)) / len(clients)
        sync_s = estimated_sync_seconds(model.parts, len(clients))
        return sync_s / (sync_s + units * model.unit_seconds(profile(_USUAL_BOARD)))


def _by_board(outcomes: Mapping[str, Outcome], boards: Mapping[str, str]) -> dict[str, tuple[int, int]]:
    """Batches and milliseconds."""
    totals: dict[str, tuple[int, int]] = {}
    for name, outcome in outcomes.items():
        batches, milliseconds = totals.get(boards[name], (0, 0))
        totals[boards[name]] = (batches + outcome.batches, milliseconds + outcome.milliseconds)
    return totals
