"""Boards on USB whose programs are stopped together, and what is told of each."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from espflock.devices.flashing.deployment import Visit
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


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def step(self, port: str, text: str, share: float | None) -> None: ...


@dataclass(eq=False)
class Stop:
    port: str
    target: Target
    summary: dict[str, Any]
    visit: Visit = field(init=False)  # once it has answered


class Visits:
    """A board that has a `status` takes no further part. Adapters are saved in `folder`."""

    def __init__(self, listener: Listener, folder: Path) -> None:
        self._listener, self._folder = listener, folder
        self.note = listener.note
        self.all: list[Stop] = []

    @property
    def open(self) -> list[Stop]:
        return [stop for stop in self.all if not stop.summary["status"]]

    @contextlib.contextmanager
    def attempt(self, stop: Stop) -> Iterator[None]:
        """An error goes into the board's summary."""
        try:
            yield
        except (UserError, RunError, OSError) as error:
            stop.summary["error"] = str(error)
            self.end([stop], "refused" if isinstance(error, UserError) else "failed")

    def end(self, stops: Sequence[Stop], status: str) -> None:
        for stop in stops:
            if not stop.summary["status"]:
                stop.summary["status"] = status
                self._listener.step(stop.port, status.capitalize(), float(not stop.summary["error"]))

    def copy(self, mac: str, adapter: Adapter) -> Path:
        """The file is named by its hash, so nothing that was saved earlier is replaced."""
        path = self._folder / f"{mac.replace(':', '-')}-{adapter.sha256[:12]}.safetensors"
        with explained(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        adapter.save(path)
        return path

    def save(self, stop: Stop, adapter: Adapter, model: str | None) -> None:
        path = self.copy(stop.visit.mac, adapter)
        stop.summary.update(zip(_SAVED, (str(path), adapter.sha256, model), strict=True))

    def _greet(self, port: str) -> None:
        def report(step: str, share: float | None = None) -> None:
            self._listener.step(port, step, share)

        summary: dict[str, Any] = {"port": port, "copies": []}
        summary |= dict.fromkeys(_UNKNOWN + _SAVED) | dict.fromkeys(_COUNTS, 0)
        self.all.append(stop := Stop(port, Target(port_named(port), "mpremote", report), summary))
        with self.attempt(stop):
            visit = Visit(stop.target)
            check_board(port, visit.mac)
            remember_port(visit.mac, stop.target.port)
            stop.visit = visit
            stop.summary |= {"mac": visit.mac, "name": given_name(visit.mac), "own_main": visit.has_own_main}
            stop.summary["deployed"] = visit.record and visit.record.summary()


@contextlib.contextmanager
def visiting(ports: Sequence[str], listener: Listener, folder: Path) -> Iterator[Visits]:
    """Each board stays stopped to the end, so that none is greeted again while it boots."""
    visits = Visits(listener, folder)
    try:
        for port in ports:
            visits._greet(port)
        yield visits
    finally:
        for stop in visits.all:
            stop.target.release()
