"""Rounds on boards. The host sends counts and weights; only adapters go from board to board."""

import base64
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from espflock.cluster.board import Board
from espflock.cluster.recovery import Failure, Kind
from espflock.models.adapter import MASTER_LIMIT, stored_rows
from espflock.models.classifier import deployed
from espflock.models.classifier.reference import BATCHES, RATE
from espflock.models.reference.fixed import rate_to_fixed
from espflock.modes.federated import reference
from espflock.modes.federated.clients import CHECKPOINT, ClientSupervisor
from espflock.modes.federated.interface import Masters, Outcome, Score, Turn

_PIECES_A_CALL = 4
_LONG_KERNEL = 4  # tokens or batches of rows, for which a board may be silent
_NEWEST = 0.3  # the weight of the latest checkpoint's time
_SLACK_MS = 1000  # by which a board may lag for no fault of its own
_SLACK_MS_ON_A_PC = 5000  # where plain virtual boards wait for a core
_LATE = 3  # times what it should have taken


class _Load(NamedTuple):
    """A board's work in a round."""

    batches: int
    seconds: float  # by its profile


def _limit_ms(load: _Load, finished: Sequence[tuple[_Load, int]], boards: int, slack_ms: int) -> int | None:
    """How long a round waits for a board, by the loads and times of those that are done. None until half are.

    Profiles may misjudge boards, so it goes by their batches where that gives more time.
    """
    if 2 * len(finished) < boards:
        return None
    due = (ms * max(load.batches / other.batches, load.seconds / other.seconds) for other, ms in finished)
    return round(_LATE * statistics.median(due)) + slack_ms


class OnBoards(ClientSupervisor):
    _shared: Masters | None = None  # what every board holds
    _turns: dict[Board, list[str]]  # the clients that each has just trained
    _checkpoint_s: float | None = None

    def prepare(self, masters: Masters) -> None:
        if self._refresh():
            self._shared = None
            slowest = max(self.assignment.unit_s.values())
            self.cluster.grace_ms = int(1000 * _LONG_KERNEL * self._model.units_at_once * slowest)
        if self._shared is None or not np.array_equal(masters, self._shared):
            self._shared, self._turns = None, {}
            holder = self._holder()
            for index, piece in enumerate(reference.pieces(self._model.parts)):
                text = base64.b64encode(stored_rows(masters[piece])).decode()
                self.cluster.call(holder, "put", index, text)
            self._pass_round({holder: [reference.WEIGHT_ONE]})
            self._shared = masters

    def train(
        self, turns: Mapping[str, Turn], rate: int, *, falls: bool = False, waits: bool = False
    ) -> dict[str, Outcome]:
        cluster, self._shared, self._turns = self.cluster, None, {}
        slack_ms = _SLACK_MS_ON_A_PC if self.source == "virtual" else _SLACK_MS
        for name in turns:
            self._turns.setdefault(self._with_key(self.assignment.boards[name]), []).append(name)
        pending, loads = {}, {}
        for board, names in self._turns.items():
            calls = [[self.clients[name].key, *turns[name]] for name in names]
            pending[board] = cluster.ask(board, "train", calls, rate, falls)
            units = sum(turns[n].batches * self._model.batch_units(self.clients[n]) for n in names)
            batches = sum(turns[name].batches for name in names)
            loads[board] = _Load(batches, units * self.assignment.unit_s[board.key])
        outcomes: dict[str, Outcome] = {}
        finished: list[tuple[_Load, int]] = []
        halts: dict[Board, int] = {}
        started = cluster.now

        def all_answered() -> bool:
            for board in [board for board, ticket in pending.items() if cluster.is_answered(ticket)]:
                own = [Outcome(*each) for each in json.loads(cluster.take(pending.pop(board)))]
                outcomes.update(zip(self._turns[board], own, strict=True))
                finished.append((loads[board], sum(each.milliseconds for each in own)))
            for board in () if waits else pending.keys() - halts.keys():
                limit = _limit_ms(loads[board], finished, len(finished) + len(pending), slack_ms)
                if limit is not None and cluster.now - started > limit:
                    halts[board] = cluster.ask(board, "halt", limit)
            return not pending

        while pending:
            try:
                cluster.wait(all_answered)
            except Failure as failure:
                if waits:
                    raise
                for board in self.drop(failure):
                    pending.pop(board, None)
                    for name in self._turns.pop(board, ()):
                        outcomes.pop(name, None)
        for ticket in filter(cluster.is_answered, halts.values()):
            cluster.take(ticket)
        self.worked()
        return {name: outcomes[name] for name in turns if name in outcomes}

    def average(self, weights: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        turns, self._turns = self._turns, {}
        by_board = self._pass_round(
            {board: [weights.get(name, 0) for name in names] for board, names in turns.items()}
        )
        distances = {
            name: distance
            for board, names in turns.items()
            for name, distance in zip(names, by_board[board], strict=True)
            if name in weights
        }
        self._shared = self._checkpoint()
        return self._shared, distances

    def trained(self, client: str) -> Masters:
        board = next(board for board, names in self._turns.items() if client in names)
        return self._fetch(board, self._turns[board].index(client))

    def score(self, parts: Sequence[str]) -> dict[str, Score]:
        by_board: dict[str, list[str]] = {}
        for part in parts:
            if board := self._board_of_part(part):
                by_board.setdefault(board, []).append(part)
        tickets = [
            self.cluster.ask(self._with_key(board), "score", [self.held_out[part].key for part in own])
            for board, own in by_board.items()
        ]
        answers = zip(by_board.values(), self.cluster.answers(tickets), strict=True)
        scores = {
            part: Score(*each) for own, answer in answers for part, each in zip(own, answer, strict=True)
        }
        # A deployed board's owner may have removed the rows.
        return {part: scores[part] for part in parts if part in scores and scores[part].units}

    def report(self) -> dict[str, Any]:
        rows = [
            board.summary() | counters | {"uploaded": self._uploaded.get(board.key, 0)}
            for board, counters in self.cluster.call_all("statistics").items()
        ]
        return {"boards": rows, "checkpoint_seconds": self._checkpoint_s}

    def _holder(self) -> Board:
        return self._with_key(self.assignment.roles[CHECKPOINT])

    def _pass_round(self, weights: Mapping[Board, list[int]]) -> dict[Board, list[int]]:
        """The chain follows the boards' order, which on wires is theirs, and ends at the role's holder."""
        boards = self.boards
        end = boards.index(self._holder()) + 1
        chain = boards[end:] + boards[:end]
        addresses = [-1, *(board.address for board in chain), -1]
        tickets = [
            self.cluster.ask(board, "average", weights.get(board, []), addresses[at], addresses[at + 2])
            for at, board in enumerate(chain)
        ]
        return dict(zip(chain, self.cluster.answers(tickets), strict=True))

    def _checkpoint(self) -> Masters:
        """Every board holds the mean, so if the role's holder fails, the next one hands it over."""
        started = self.seconds()
        while True:
            try:
                masters = self._fetch(self._holder(), -1)
                break
            except Failure as failure:
                self.drop(failure)
        taken = self.seconds() - started
        before = taken if self._checkpoint_s is None else self._checkpoint_s
        self._checkpoint_s = before + _NEWEST * (taken - before)
        return masters

    def _fetch(self, board: Board, turn: int) -> Masters:
        data = b""
        for first in range(0, len(list(reference.pieces(self._model.parts))), _PIECES_A_CALL):
            data += self.cluster.replies([self.cluster.ask(board, "adapter", turn, first, _PIECES_A_CALL)])[0]
        if len(data) == 2 * sum(self._model.parts):
            masters = reference.from_bytes(data)
            if np.abs(masters.astype(np.int32)).max() <= MASTER_LIMIT:
                return masters
        raise Failure(Kind.COMPUTATION, f"Board {board.name} handed back a damaged adapter.", board.mac)


class DeployedBoards(OnBoards):
    """A board predicts with an adapter that it has tuned from its origin, on all its rows.

    Each method works on the masters that a board holds for the run. Only `adopt` changes what it predicts.
    """

    def counts(self) -> dict[str, list[int]]:
        """The clients' rows now, since their owners' programs go on learning."""
        rows = {b.key: about["deployed"]["rows"] for b, about in self.cluster.call_all("describe").items()}
        return {key: each for key, each in rows.items() if key in self.assignment.boards}

    def own(self, names: Sequence[str], *, origin: bool = False) -> dict[str, Masters]:
        """The adapters that they predict with, or their origins. Each then holds its own for the run."""
        self._shared = None
        self.cluster.call_all("own", origin, boards=[self._with_key(name) for name in names])
        return self.held(names)

    def held(self, names: Sequence[str]) -> dict[str, Masters]:
        return {name: self._fetch(self._with_key(name), -1) for name in names}

    def tune(self, names: Sequence[str]) -> dict[str, Score]:
        """As a board tunes by itself, but without its held-out rows. Returns its score on those."""
        turns = dict.fromkeys(names, Turn(deployed.SEED, 0, BATCHES))
        self.train(turns, rate_to_fixed(RATE), falls=True, waits=True)
        return self.score([name for name in names if name in self.held_out])

    def adopt(self, names: Sequence[str]) -> None:
        """The masters that each holds become its origin."""
        self.cluster.call_all("adopt", boards=[self._with_key(name) for name in names])


# The reference says what each method does. On boards, any but `tally` may raise Failure.
Federation = reference.OnThePC | OnBoards
Result = TypeVar("Result")


def persist(federation: Federation, masters: Masters, work: Callable[[], Result]) -> Result:
    """Does the work on boards that hold these masters, and again after each failure."""
    while True:
        try:
            federation.prepare(masters)
            return work()
        except Failure as failure:
            assert isinstance(federation, OnBoards)
            federation.recover(failure)


def score_held_out(federation: Federation, masters: Masters) -> dict[str, Score]:
    return persist(federation, masters, lambda: federation.score(list(federation.held_out)))
