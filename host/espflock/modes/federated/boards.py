"""Rounds on boards. The host sends counts and weights; only adapters go from board to board."""

import base64
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import source_of
from espflock.cluster.recovery import Failure, Kind
from espflock.cluster.where import Where
from espflock.models.adapter import MASTER_LIMIT
from espflock.modes.federated import averaging
from espflock.modes.federated.assignment import CHECKPOINT, Assignment
from espflock.modes.federated.clients import ClientSupervisor
from espflock.modes.federated.interface import Division, Masters, Outcome, Score, Trainable, Turn
from flockcore.barrier import Barrier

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


class OnBoards:
    """`data` is the clients', and what is held out. For `at_home`, see `ClientSupervisor`."""

    def __init__(
        self,
        cluster: Cluster,
        boards: list[Board],
        model: Trainable,
        data: Division,
        assignment: Assignment,
        at_home: bool,
        where: Where,
    ) -> None:
        self._supervisor = supervisor = ClientSupervisor(
            cluster, boards, model, data, assignment, at_home, where
        )
        self._cluster, self._model, self.assignment = cluster, model, assignment
        self.clients, self.held_out = data
        self.source, self.samples = source_of(boards, where.paced), cluster.statistics.samples
        self._slack_ms = _SLACK_MS_ON_A_PC if self.source == "virtual" else _SLACK_MS
        self._pieces = list(averaging.pieces(model.parts))
        self._shared: Masters | None = None  # what every board holds
        self._turns: dict[Board, list[str]] = {}  # the clients that each has just trained
        self._checkpoint_s: float | None = None
        self.seconds = cluster.seconds
        self.use, self.recover, self.tally = supervisor.use, supervisor.recover, supervisor.tally

    def prepare(self, masters: Masters) -> None:
        if self._supervisor.refresh():
            self._shared = None
            slowest = max(self.assignment.unit_s.values())
            self._cluster.grace_ms = int(1000 * _LONG_KERNEL * self._model.units_at_once * slowest)
        if self._shared is None or not np.array_equal(masters, self._shared):
            self._shared, self._turns = None, {}
            holder = self._holder()
            for index, piece in enumerate(self._pieces):
                text = base64.b64encode(averaging.to_bytes(masters[piece])).decode()
                self._cluster.replies([self._cluster.ask(holder, "put", index, text)])
            self._pass_round({holder: [averaging.WEIGHT_ONE]})
            self._shared = masters

    def train(
        self, turns: Mapping[str, Turn], rate: int, *, falls: bool = False, waits: bool = False
    ) -> dict[str, Outcome]:
        supervisor, cluster = self._supervisor, self._cluster
        self._shared, self._turns = None, {}
        for name in turns:
            self._turns.setdefault(supervisor.with_key(self.assignment.boards[name]), []).append(name)
        pending, loads = {}, {}
        for board, names in self._turns.items():
            calls = [[supervisor.clients[name].key, *turns[name]] for name in names]
            pending[board] = Barrier([cluster.ask(board, "train", calls, rate, falls)])
            units = sum(turns[n].batches * self._model.batch_units(supervisor.clients[n]) for n in names)
            batches = sum(turns[name].batches for name in names)
            loads[board] = _Load(batches, units * self.assignment.unit_s[board.key])
        outcomes: dict[str, Outcome] = {}
        finished: list[tuple[_Load, int]] = []
        halts: dict[Board, Barrier] = {}
        started = cluster.now

        def all_answered() -> bool:
            for board in [board for board, barrier in pending.items() if cluster.collect(barrier)]:
                own = [Outcome(*each) for each in json.loads(pending.pop(board).answers()[0])]
                outcomes.update(zip(self._turns[board], own, strict=True))
                finished.append((loads[board], sum(each.milliseconds for each in own)))
            for board in () if waits else pending.keys() - halts.keys():
                limit = _limit_ms(loads[board], finished, len(finished) + len(pending), self._slack_ms)
                if limit is not None and cluster.now - started > limit:
                    halts[board] = Barrier([cluster.ask(board, "halt", limit)])
            return not pending

        while pending:
            try:
                cluster.wait(all_answered)
            except Failure as failure:
                if waits:
                    raise
                for board in supervisor.drop(failure):
                    pending.pop(board, None)
                    for name in self._turns.pop(board, ()):
                        outcomes.pop(name, None)
        for barrier in halts.values():
            cluster.collect(barrier)
        supervisor.worked()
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
        supervisor = self._supervisor
        by_board: dict[str, list[str]] = {}
        for part in parts:
            if board := supervisor.board_of_part(part):
                by_board.setdefault(board, []).append(part)
        tickets = [
            self._cluster.ask(
                supervisor.with_key(board), "score", [supervisor.held_out[part].key for part in own]
            )
            for board, own in by_board.items()
        ]
        answers = zip(by_board.values(), self._cluster.answers(tickets), strict=True)
        scores = {
            part: Score(*each) for own, answer in answers for part, each in zip(own, answer, strict=True)
        }
        # A deployed board's owner may have removed the rows.
        return {part: scores[part] for part in parts if part in scores and scores[part].units}

    def report(self) -> dict[str, Any]:
        rows = [
            board.summary() | counters | {"uploaded": self._supervisor.uploaded.get(board.key, 0)}
            for board, counters in zip(
                self._supervisor.boards, self._cluster.call_all("statistics"), strict=True
            )
        ]
        return {"boards": rows, "checkpoint_seconds": self._checkpoint_s}

    def _holder(self) -> Board:
        return self._supervisor.with_key(self.assignment.roles[CHECKPOINT])

    def _pass_round(self, weights: Mapping[Board, list[int]]) -> dict[Board, list[int]]:
        """The chain follows the boards' order, which on wires is theirs, and ends at the role's holder."""
        boards = self._supervisor.boards
        end = boards.index(self._holder()) + 1
        chain = boards[end:] + boards[:end]
        addresses = [-1, *(board.address for board in chain), -1]
        tickets = [
            self._cluster.ask(board, "average", weights.get(board, []), addresses[at], addresses[at + 2])
            for at, board in enumerate(chain)
        ]
        return dict(zip(chain, self._cluster.answers(tickets), strict=True))

    def _checkpoint(self) -> Masters:
        """Every board holds the mean, so if the role's holder fails, the next one hands it over."""
        started = self.seconds()
        while True:
            try:
                masters = self._fetch(self._holder(), -1)
                break
            except Failure as failure:
                self._supervisor.drop(failure)
        taken = self.seconds() - started
        before = taken if self._checkpoint_s is None else self._checkpoint_s
        self._checkpoint_s = before + _NEWEST * (taken - before)
        return masters

    def _fetch(self, board: Board, turn: int) -> Masters:
        data = b""
        for first in range(0, len(self._pieces), _PIECES_A_CALL):
            data += self._cluster.replies([self._cluster.ask(board, "adapter", turn, first, _PIECES_A_CALL)])[
                0
            ]
        if len(data) == 2 * sum(self._model.parts):
            masters = averaging.from_bytes(data)
            if np.abs(masters.astype(np.int32)).max() <= MASTER_LIMIT:
                return masters
        raise Failure(Kind.COMPUTATION, f"Board {board.name} handed back a damaged adapter.", board.mac)
