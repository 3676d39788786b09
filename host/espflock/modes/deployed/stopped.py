"""Boards on USB whose programs are stopped together, and what is told of each."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from espflock.cluster.connection import open_ports
from espflock.cluster.where import Where
from espflock.devices.flashing.deployment import Visit
from espflock.devices.flashing.target import BoardWork, Target
from espflock.devices.known import check_board, remember_port
from espflock.devices.names import given_name
from espflock.devices.ports import port_named
from espflock.files import explained
from espflock.models.adapter import Adapter
from espflock.progress import Observer

_UNKNOWN = ("mac", "name", "own_main", "deployed", "rows")
_SAVED = ("adapter", "adapter_sha256", "adapter_of")
_COUNTS = ("carried", "not_carried", "set_aside")


def _no_facts() -> dict[str, Any]:
    return dict.fromkeys(_UNKNOWN + _SAVED) | dict.fromkeys(_COUNTS, 0) | {"copies": [], "relayed": False}


class StoppedBoard(BoardWork):
    """Its adapters are saved in `folder`."""

    visit: Visit  # once it has answered

    def __init__(self, port: str, observer: Observer, folder: Path) -> None:
        super().__init__(port, observer)
        self.target, self._folder = Target(port_named(port), "mpremote", self.report), folder
        self.facts = _no_facts()

    def stop(self) -> None:
        self.visit = visit = Visit(self.target)
        check_board(self.port, visit.mac)
        remember_port(visit.mac, self.target.port)
        self.facts |= {"mac": visit.mac, "name": given_name(visit.mac), "own_main": visit.has_own_main}
        self.facts["deployed"] = visit.record and visit.record.summary()

    def copy(self, adapter: Adapter) -> str:
        """The file is named by its hash, so nothing that was saved earlier is replaced."""
        path = self._folder / f"{self.visit.mac.replace(':', '-')}-{adapter.sha256[:12]}.safetensors"
        with explained(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        adapter.save(path, board=self.visit.mac)
        return str(path)

    def save(self, adapter: Adapter, model: str | None) -> None:
        self.facts.update(zip(_SAVED, (self.copy(adapter), adapter.sha256, model), strict=True))

    def summary(self) -> dict[str, Any]:
        return {"port": self.port, "status": self.status, **self.facts, "error": self.error}

    def summary_of_relayed(self, mac: str) -> dict[str, Any]:
        """Of another board, which has been reached through this one."""
        facts = _no_facts() | {"mac": mac, "name": given_name(mac), "own_main": False, "relayed": True}
        return self.summary() | facts | {"error": None}


def still_open(boards: Iterable[StoppedBoard]) -> list[StoppedBoard]:
    """Those whose work has not ended."""
    return [board for board in boards if not board.status]


def skip(boards: Iterable[StoppedBoard]) -> None:
    for board in boards:
        board.end("skipped")


@contextlib.contextmanager
def stopping(where: Where, observer: Observer, folder: Path) -> Iterator[list[StoppedBoard]]:
    """Each board stays stopped to the end, so that none is greeted again while it boots."""
    with open_ports(where, observer) as ports:
        boards = [StoppedBoard(port, observer, folder) for port in ports]
        try:
            for board in boards:
                with board.attempt():
                    board.stop()
            yield boards
        finally:
            for board in boards:
                board.target.release()
