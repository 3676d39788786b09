"""Boards on USB whose programs are stopped together, and what is told of each."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from espflock.cluster.connection import open_ports
from espflock.cluster.where import Where
from espflock.devices.flashing.deployment import Visit
from espflock.devices.flashing.reporting import FlashObserver
from espflock.devices.flashing.target import Target
from espflock.devices.names import given_name
from espflock.devices.ports import port_named
from espflock.devices.whereabouts import check_board, remember_port
from espflock.errors import RunError, UserError
from espflock.files import explained
from espflock.models.adapter import Adapter

_UNKNOWN = ("status", "mac", "name", "own_main", "deployed", "rows", "error")
_SAVED = ("adapter", "adapter_sha256", "adapter_of")
_COUNTS = ("carried", "not_carried", "set_aside")


@dataclass(eq=False)
class StoppedBoard:
    port: str
    target: Target
    summary: dict[str, Any]
    visit: Visit = field(init=False)  # once it has answered


class StoppedBoards:
    """A board that has a `status` takes no further part. Adapters are saved in `folder`."""

    def __init__(self, observer: FlashObserver, folder: Path) -> None:
        self._observer, self._folder = observer, folder
        self.note = observer.note
        self.all: list[StoppedBoard] = []

    @property
    def open(self) -> list[StoppedBoard]:
        return [board for board in self.all if not board.summary["status"]]

    @contextlib.contextmanager
    def attempt(self, board: StoppedBoard) -> Iterator[None]:
        """An error goes into the board's summary."""
        try:
            yield
        except (UserError, RunError, OSError) as error:
            board.summary["error"] = str(error)
            self.end([board], "refused" if isinstance(error, UserError) else "failed")

    def end(self, members: Sequence[StoppedBoard], status: str) -> None:
        for board in members:
            if not board.summary["status"]:
                board.summary["status"] = status
                self._observer.step(board.port, status.capitalize(), float(not board.summary["error"]))

    def copy(self, mac: str, adapter: Adapter) -> Path:
        """The file is named by its hash, so nothing that was saved earlier is replaced."""
        path = self._folder / f"{mac.replace(':', '-')}-{adapter.sha256[:12]}.safetensors"
        with explained(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        adapter.save(path, board=mac)
        return path

    def save(self, board: StoppedBoard, adapter: Adapter, model: str | None) -> None:
        path = self.copy(board.visit.mac, adapter)
        board.summary.update(zip(_SAVED, (str(path), adapter.sha256, model), strict=True))

    def _greet(self, port: str) -> None:
        def report(step: str, share: float | None = None) -> None:
            self._observer.step(port, step, share)

        summary: dict[str, Any] = {"port": port, "copies": []}
        summary |= dict.fromkeys(_UNKNOWN + _SAVED) | dict.fromkeys(_COUNTS, 0)
        self.all.append(board := StoppedBoard(port, Target(port_named(port), "mpremote", report), summary))
        with self.attempt(board):
            visit = Visit(board.target)
            check_board(port, visit.mac)
            remember_port(visit.mac, board.target.port)
            board.visit = visit
            board.summary |= {"mac": visit.mac, "name": given_name(visit.mac), "own_main": visit.has_own_main}
            board.summary["deployed"] = visit.record and visit.record.summary()


@contextlib.contextmanager
def stopping(where: Where, observer: FlashObserver, folder: Path) -> Iterator[StoppedBoards]:
    """Each board stays stopped to the end, so that none is greeted again while it boots."""
    boards = StoppedBoards(observer, folder)
    with open_ports(where, observer) as ports:
        try:
            for port in ports:
                boards._greet(port)
            yield boards
        finally:
            for board in boards.all:
                board.target.release()
