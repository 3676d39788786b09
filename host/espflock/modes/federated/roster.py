"""Keeping a model and each client's data on boards that come and go, as the recovery policy decides."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from espflock.cluster import restarts
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Action, Failure, Kind, Recovery
from espflock.cluster.regrouping import find_again, sides
from espflock.cluster.upload import FLASH_BYTES_PER_MS, upload
from espflock.devices.names import shown
from espflock.devices.profiles import room_in
from espflock.errors import RunError, UserError
from espflock.modes.federated.assignment import EVALUATION, Assignment
from espflock.modes.federated.interface import ClientData
from espflock.modes.federated.trainable import Trainable
from espflock.modes.supervision import Terms
from espflock.units import size_text

MOST_FILES_OF_DATA = 40  # of each kind on a board, since their list must fit its heap
_LARGEST_BLOCK = 8192  # that a heap is sure to have in one stretch
_RESET_MS = 1000  # for the call to arrive
_LOOK_AGAIN_MS = 1000
_RETRY_MS = 10_000  # for boards that are heard and did not serve; it doubles each time


def fitting(model: Trainable, boards: Sequence[Board], note: Callable[[str], None]) -> list[Board]:
    needed = model.heap_bytes()
    rooms = {board: room_in(board.capacity) for board in boards}
    small = [board for board in boards if rooms[board] < needed]
    if len(small) == len(boards):
        raise UserError(
            f"In this mode each board holds the whole model. {model.name} needs {size_text(needed)}, and the "
            f"largest board has {size_text(max(rooms.values()))}.\n"
            "Use boards with PSRAM, a lower --rank or a smaller model"
            f"{', or --mode pipeline' * (model.unit == 'tokens')}."
        )
    for board in small:
        note(f"Board {board.name} is left out: it has {size_text(rooms[board])} of {size_text(needed)}.")
    return [board for board in boards if board not in small]


def _model_on(board: Board) -> object:
    return board.deployed and board.deployed["model"]


class Roster:
    """With `at_home`, a held-out part lies on the board of the client of its name."""

    def __init__(
        self,
        cluster: Cluster,
        boards: list[Board],
        model: Trainable,
        data: tuple[Mapping[str, ClientData], Mapping[str, ClientData]],
        assignment: Assignment,
        at_home: bool,
        terms: Terms,
    ) -> None:
        self.cluster, self.boards, self.assignment = cluster, boards, assignment
        self.clients, self.held_out = data
        self.recovery = Recovery(terms.retries)
        self.uploaded: dict[str, int] = {}
        self._model, self._at_home, self._terms = model, at_home, terms
        self._first = list(boards)
        self._considered = {board.mac for board in boards} | cluster.unavailable
        if boards[0].deployed:  # no other may join
            self._considered |= cluster.heard_through.keys()
        self._expected = len(boards)
        self._to_reset: list[Board] = []
        self._announced: dict[str, str] = {}
        self._loaded = self._settled = self._lacks_files = False
        self._retry_at, self._retry_ms = math.inf, _RETRY_MS
        if len(self.clients) > MOST_FILES_OF_DATA * len(boards):
            raise UserError(
                f"There are {len(self.clients)} groups, and a board takes turns for {MOST_FILES_OF_DATA} at "
                "most. Add boards, merge groups, or use --reference."
            )
        cluster.on_status = lambda: cluster.observer.statistics(self.tally())

    def with_key(self, key: str) -> Board:
        return next(board for board in self.boards if board.key == key)

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        self.clients, self.held_out = {**self.clients, **clients}, held_out
        self._lacks_files = any(share.file for share in (*clients.values(), *held_out.values()))

    def board_of_part(self, part: str) -> str | None:
        at_home = self._at_home or self.held_out[part].file is None
        return self.assignment.boards.get(part) if at_home else self.assignment.roles[EVALUATION]

    def settle(self) -> bool:
        """After a loss, or once another board is heard. True if the boards were loaded afresh."""
        cluster = self.cluster
        appeared = cluster.heard_through.keys() - self._considered - self.recovery.left_out
        if cluster.now >= self._retry_at:
            idle = {board.mac for board in self._first} - {board.mac for board in self.boards}
            appeared |= (idle & cluster.heard_through.keys()) - self.recovery.left_out
        if self._settled and not (appeared and self._terms.retries):
            if not self._lacks_files:
                return False
            with cluster.observer.interlude():
                self._load()
            return True
        again, self._loaded, self._settled = self._loaded, True, False
        with cluster.observer.interlude() if again else contextlib.nullcontext():
            if again:
                self._expected += len(appeared)
                self._regroup()
                self._retry_at, self._retry_ms = cluster.now + self._retry_ms, 2 * self._retry_ms
            self._load()
        self._settled = True
        self._announce()
        return True

    def drop(self, failure: Failure) -> list[Board]:
        """Goes on without the boards at fault. Raises the failure unless the rest can do so."""
        lost = [board for board in self.boards if board.mac in failure.macs]
        rest = [board for board in self.boards if board not in lost]
        relayed = any(board.gateway.mac in failure.macs for board in rest)
        if not (lost and rest and rest[0].has_radio and self._terms.retries) or relayed:
            raise failure
        self._decide(failure, lost, "The round goes on without it.")
        self.boards = self.cluster.boards = rest
        self.assignment.hand_on_roles({board.key: self.assignment.unit_s[board.key] for board in rest})
        self._announce()
        return lost

    def recover(self, failure: Failure) -> None:
        cluster = self.cluster
        at_fault = [board for board in self.boards if board.mac in failure.macs]
        if failure.kind != Kind.DEVICE or not self._terms.retries:
            failure = restarts.explain(cluster, at_fault or cluster.boards, failure)
        pause_ms = self._decide(failure, at_fault, "Going on from the last round.")
        cluster.boards = []
        cluster.next_plan()
        cluster.pause(pause_ms)

    def tally(self) -> dict[str, Any]:
        links = self.cluster.statistics.links(self.cluster.gateways)
        return {"recoveries": self.recovery.attempted, "recovery": self.recovery.summary(), "links": links}

    def _decide(self, failure: Failure, at_fault: Iterable[Board], sequel: str) -> int:
        decision = self.recovery.decide(failure, self.cluster.now)
        if decision.action == Action.GIVE_UP:
            tried = f"\nGave up after {self._terms.retries} recoveries in a row." * bool(self._terms.retries)
            raise RunError(f"{failure}{tried}") from failure
        self.cluster.observer.note(f"{failure}\n{sequel}")
        if decision.action == Action.RESET:  # a deployed board runs its owner's program, which must go on
            self._to_reset += [board for board in at_fault if not board.deployed]
        gone = self.recovery.left_out.union(failure.macs if failure.kind == Kind.DEVICE else ())
        self._expected = sum(board.mac not in gone for board in self.boards)
        self._settled, self._retry_at = False, math.inf
        return decision.pause_ms

    def _regroup(self) -> None:
        cluster, terms = self.cluster, self._terms
        cluster.boards = []
        if resetting := [board for board in self._to_reset if not board.gateway.at_repl]:
            for board in resetting:
                cluster.ask(board, "restart")
            cluster.pause(_RESET_MS)
        self._to_reset = []
        deadline = None
        while True:
            cluster.observer.phase("Finding the boards again")
            self.boards = []  # a search forgets every connection
            found = find_again(cluster, self._first, max(self._expected, 1), self.recovery.left_out)
            self._considered = set(cluster.heard_through)
            self.boards = self._serving(found)
            if self.boards:
                break
            if deadline is None:
                deadline = cluster.now + 1000 * terms.wait_s
                cluster.observer.note(f"No board answers. Waiting {terms.wait_s:g} s for one to return.")
            if cluster.now >= deadline:
                raise RunError("The run cannot go on: no board answers.")
            cluster.pause(_LOOK_AGAIN_MS)
        self.boards = next(sides(cluster, self.boards, terms.baud, terms.fast_radio))[0]
        self._expected = len(self.boards)
        self.assignment.settle({board.key: self._model.unit_seconds(board.profile) for board in self.boards})

    def _serving(self, found: Iterable[Board]) -> list[Board]:
        """A newcomer may take clients over, but not if they are deployed boards or it is one."""
        known = [board.mac for board in self._first]
        needed = self._model.heap_bytes()
        deployed = _model_on(self._first[0])
        boards = [
            board
            for board in found
            if board.mac not in self.recovery.left_out
            and _model_on(board) == deployed
            and (board.mac in known or (not deployed and room_in(board.capacity) >= needed))
        ]
        return sorted(boards, key=lambda board: known.index(board.mac) if board.mac in known else len(known))

    def _load(self) -> None:
        cluster, loading = self.cluster, self._model.loading()
        cluster.boards = self.boards
        cluster.next_plan()
        cluster.call_all("release")
        adapter_bytes = 2 * sum(self._model.parts)
        files, room = {}, {}
        for board in self.boards:
            clients = self.assignment.clients_of(board.key)
            board.stages = ", ".join(map(shown, clients))
            shares = [self.clients[name] for name in clients]
            shares += [
                share for name, share in self.held_out.items() if self.board_of_part(name) == board.key
            ]
            files[board] = loading.files + [share.file for share in shares if share.file]
            turns = adapter_bytes * len(clients) * (len(clients) > 1)
            spare = (room_in(board.capacity) - self._model.heap_bytes()) // 2
            room[board] = [turns] * (turns > (spare if board.profile.psram else min(spare, _LARGEST_BLOCK)))
        for board, size in self._upload(files, room, loading.files).items():
            self.uploaded[board.key] = self.uploaded.get(board.key, 0) + size
        cluster.observer.phase("Loading the model")
        workload: tuple[object, ...] = (loading.held, [], loading.context, 1, 1, True, self._terms.fast_radio)
        tickets = [
            cluster.ask(board, "load", *workload, "federated", bool(room[board]), *loading.settings)
            for board in self.boards
        ]
        cluster.replies(tickets, sum(map(len, loading.files)) // FLASH_BYTES_PER_MS)
        # A board that restarts is sent what it has not acknowledged. It must not load the plan again.
        cluster.wait(lambda: not any(map(cluster.backlog, self.boards)))
        self._lacks_files = False

    def _upload(
        self, files: Mapping[Board, list[bytes]], room: Mapping[Board, list[int]], of_model: list[bytes]
    ) -> dict[Board, int]:
        try:
            return upload(self.cluster, {board: each for board, each in files.items() if each}, room)
        except UserError as error:  # a board is short of flash
            model_bytes = sum(map(len, of_model))
            data_bytes = max(sum(map(len, set(each))) for each in files.values()) - model_bytes
            if data_bytes <= model_bytes:
                raise
            raise UserError(
                f"A board's flash has no room for its share of the data, {size_text(data_bytes)}. "
                "Give less data or a smaller --val, more boards and groups, or --reference."
            ) from error

    def _announce(self) -> None:
        for role, board in self.assignment.roles.items():
            if self._announced.get(role) != board and not self._at_home:
                self.cluster.observer.note(f"Board {shown(board)} has the {role} role.")
        self._announced = dict(self.assignment.roles)
