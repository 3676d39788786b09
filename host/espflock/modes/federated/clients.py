"""Keeping a model and each client's data on boards that come and go."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from espflock.cluster import measurements
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link
from espflock.cluster.loading import load_plan, upload
from espflock.cluster.planner import Offer, shortage
from espflock.cluster.recovery import Failure
from espflock.cluster.supervisor import Supervisor
from espflock.cluster.where import Where
from espflock.devices.names import shown
from espflock.devices.profiles import room_in
from espflock.devices.stored import File
from espflock.errors import UserError
from espflock.models.store import most_freed
from espflock.modes.federated.interface import ClientData, Division, Trainable
from espflock.units import size_text

CHECKPOINT, EVALUATION = "checkpoint", "evaluation"
MOST_FILES_OF_DATA = 40  # of each kind on a board, since their list must fit its heap

_LARGEST_BLOCK = 8192  # that a heap is sure to have in one stretch
_RETRY_MS = 10_000  # for boards that are heard and did not serve; it doubles each time


class Assignment:
    """Which board has which client and which role. It decides, with no I/O.

    `unit_s` gives each board's time for a token or a row, in the boards' order.
    `named` gives a role to a board, by its MAC or its number. `fixed` clients cannot leave their board.
    """

    def __init__(
        self,
        unit_s: Mapping[str, float],
        clients: Sequence[str],
        named: Mapping[str, str | None],
        fixed: bool = False,
    ) -> None:
        fastest = sorted(unit_s, key=unit_s.__getitem__)[: len(clients)]
        used = [board for board in unit_s if board in fastest]
        self._fixed = fixed
        self._homes = {name: name if fixed else used[at % len(used)] for at, name in enumerate(clients)}
        self.boards: dict[str, str] = {}  # by client
        self.roles = {role: _board_named(role, name, list(unit_s)) for role, name in named.items() if name}
        self.unit_s: dict[str, float] = {}
        self.settle(unit_s)

    def settle(self, unit_s: Mapping[str, float]) -> None:
        """For the boards now alive. A client returns to its first board; a role stays where it is."""
        self.unit_s = dict(unit_s)
        places = {name: self.boards.get(name) for name in self._homes} | {
            name: home for name, home in self._homes.items() if home in unit_s
        }
        load = Counter(places.values())
        for name, board in places.items():
            if board not in unit_s and not self._fixed:
                places[name] = min(unit_s, key=lambda each: (load[each] + 1) * unit_s[each])
                load[places[name]] += 1
        self.boards = {name: board for name, board in places.items() if board and board in unit_s}
        self.hand_on_roles(unit_s)

    def hand_on_roles(self, alive: Mapping[str, float]) -> None:
        for role in (CHECKPOINT, EVALUATION):
            if self.roles.get(role) not in alive:
                self.roles[role] = min(alive, key=alive.__getitem__)

    def clients_of(self, board: str) -> list[str]:
        return [name for name, place in self.boards.items() if place == board]


def _board_named(role: str, name: str, boards: Sequence[str]) -> str:
    known = {board: board for board in boards} | {str(number): board for number, board in enumerate(boards)}
    if (board := known.get(name.strip().lower().replace("-", ":"))) is None:
        raise UserError(
            f"--{role}-board is '{shown(name)}', and there is no such board. "
            f"Give a number from 0 to {len(boards) - 1}, or a name or MAC that `espflock discover` lists."
        )
    return board


def fitting(model: Trainable, boards: Sequence[Board], note: Callable[[str], None]) -> list[Board]:
    small = [board for board in boards if not model.fits(_offer(board))]

    def lack(boards: Sequence[Board], board: str) -> str:
        least = model.heap_bytes() - most_freed(model.loaded_stages, False)
        return shortage(model.name, least, model.file_bytes, [*map(_offer, boards)], board)

    if len(small) == len(boards):
        raise UserError(
            f"In this mode each board holds the whole model. {lack(boards, 'the largest board')}\n"
            "Use boards with PSRAM, a lower --rank or a smaller model"
            f"{', or --mode pipeline' * model.can_be_split}."
        )
    for board in small:
        note(f"Board {board.name} is left out: {lack([board], 'it')}")
    return [board for board in boards if board not in small]


def _offer(board: Board) -> Offer:
    return measurements.offers([board], {})[0]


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
        boards = [
            board
            for board in found
            if board.mac not in self.recovery.left_out
            and _model_on(board) == deployed
            and (board.mac in known or (not deployed and self._model.fits(_offer(board))))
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
            spare = max(room_in(board.capacity) - self._model.heap_bytes(), 0) // 2
            room[board] = [turns] * (turns > (spare if board.profile.psram else min(spare, _LARGEST_BLOCK)))
        for board, size in self._upload(files, room, loading.files).items():
            self._uploaded[board.key] = self._uploaded.get(board.key, 0) + size
        cluster.observer.phase("Loading the model")
        loadings = {
            board: replace(
                loading,
                mode="federated",
                settings={
                    **loading.settings,
                    **self._model.stored(_offer(board)).settings,
                    "spills": bool(spill),
                },
            )
            for board, spill in room.items()
        }
        load_plan(cluster, loadings, self._model.workload, self.where.fast_radio)
        self._lacks_files = False

    def _upload(
        self, files: Mapping[Board, list[File]], room: Mapping[Board, list[int]], of_model: list[File]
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
