"""Keeping a model and each client's data on boards that come and go."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link
from espflock.cluster.loading import load_plan, upload
from espflock.cluster.recovery import Failure
from espflock.cluster.supervisor import Supervisor
from espflock.cluster.where import Where
from espflock.devices.names import shown
from espflock.devices.profiles import room_in
from espflock.errors import UserError
from espflock.modes.federated.assignment import EVALUATION, MOST_FILES_OF_DATA, Assignment
from espflock.modes.federated.interface import ClientData, Division, Trainable
from espflock.units import size_text

_LARGEST_BLOCK = 8192  # that a heap is sure to have in one stretch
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
            f"{', or --mode pipeline' * model.can_be_split}."
        )
    for board in small:
        note(f"Board {board.name} is left out: it has {size_text(rooms[board])} of {size_text(needed)}.")
    return [board for board in boards if board not in small]


def _model_on(board: Board) -> object:
    return board.deployed and board.deployed["model"]


class ClientSupervisor(Supervisor):
    """With `at_home`, a held-out part lies on the board of the client of its name."""

    RECOVERY_NOTE = "Going on from the last round."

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
        super().__init__(cluster, boards, where)
        self.assignment, (self.clients, self.held_out) = assignment, data
        self._uploaded: dict[str, int] = {}
        self._model, self._at_home = model, at_home
        self._first = [board.mac for board in boards]
        if boards[0].deployed:  # no other may join
            self.considered |= cluster.heard_through.keys()
        self._announced: dict[str, str] = {}
        self._lacks_files = False
        self._retry_at, self._retry_ms = math.inf, _RETRY_MS
        if len(self.clients) > MOST_FILES_OF_DATA * len(boards):
            raise UserError(
                f"There are {len(self.clients)} groups, and a board takes turns for {MOST_FILES_OF_DATA} at "
                "most. Add boards, merge groups, or use --reference."
            )

    def _with_key(self, key: str) -> Board:
        return next(board for board in self.boards if board.key == key)

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        self.clients, self.held_out = {**self.clients, **clients}, dict(held_out)
        self._lacks_files = any(share.file for share in (*clients.values(), *held_out.values()))

    def _board_of_part(self, part: str) -> str | None:
        at_home = self._at_home or self.held_out[part].file is None
        return self.assignment.boards.get(part) if at_home else self.assignment.roles[EVALUATION]

    def _refresh(self) -> bool:
        """After a loss, once another board is heard, or for other data. True if the boards were loaded."""
        appeared = self.newcomers()
        if self.is_settled and self.cluster.now >= self._retry_at:
            idle = set(self._first) - {board.mac for board in self.boards} - self.recovery.left_out
            appeared |= idle & self.cluster.heard_through.keys()
        if appeared or not self.is_settled:
            if self.has_begun:  # the first load makes no search, so those boards will appear again
                self.expected = max(self.expected + len(appeared), 1)
            self.settle()
            self._announce()
            return True
        if lacked_files := self._lacks_files:
            with self.cluster.observer.interlude():
                self.load()
        return lacked_files

    def drop(self, failure: Failure) -> list[Board]:
        lost = super().drop(failure)
        self.assignment.hand_on_roles({board.key: self.assignment.unit_s[board.key] for board in self.boards})
        self._announce()
        return lost

    def admit(self, found: list[Board]) -> list[Board]:
        """A newcomer may take clients over, but not if they are deployed boards or it is one."""
        self.considered = set(self.cluster.heard_through)  # or one that cannot serve would stop each round
        known, deployed = self._first, _model_on(self.boards[0])
        needed = self._model.heap_bytes()
        boards = [
            board
            for board in found
            if board.mac not in self.recovery.left_out
            and _model_on(board) == deployed
            and (board.mac in known or (not deployed and room_in(board.capacity) >= needed))
        ]
        return sorted(boards, key=lambda board: known.index(board.mac) if board.mac in known else len(known))

    def place(self, boards: list[Board], link: Link) -> None:
        self.assignment.settle({board.key: self._model.unit_seconds(board.profile) for board in boards})
        self._retry_at, self._retry_ms = self.cluster.now + self._retry_ms, 2 * self._retry_ms

    def load(self) -> None:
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
            shares += [each for name, each in self.held_out.items() if self._board_of_part(name) == board.key]
            files[board] = loading.files + [share.file for share in shares if share.file]
            turns = adapter_bytes * len(clients) * (len(clients) > 1)
            spare = (room_in(board.capacity) - self._model.heap_bytes()) // 2
            room[board] = [turns] * (turns > (spare if board.profile.psram else min(spare, _LARGEST_BLOCK)))
        for board, size in self._upload(files, room, loading.files).items():
            self._uploaded[board.key] = self._uploaded.get(board.key, 0) + size
        cluster.observer.phase("Loading the model")
        loadings = {
            board: replace(loading, mode="federated", settings={**loading.settings, "spills": bool(spill)})
            for board, spill in room.items()
        }
        load_plan(cluster, loadings, self._model.workload, self.where.fast_radio)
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
