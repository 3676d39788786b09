"""Watching boards' consoles and heartbeats."""

import contextlib
import dataclasses
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from espflock.cluster.connection import open_ports
from espflock.cluster.locating import ports_of
from espflock.cluster.monitor import Event, Monitor, Row
from espflock.cluster.where import Where
from espflock.devices.console import is_back
from espflock.devices.known import known_ports
from espflock.devices.ports import port_named
from espflock.devices.whereabouts import BoardsPort
from espflock.errors import UserError
from espflock.progress import Observer

_REFRESH_S = 0.25
_KEPT_EVENTS = 10_000


class MonitorObserver(Observer):
    def event(self, event: Event) -> None:
        """A line of the scroll."""

    def table(self, rows: list[Row]) -> None:
        """Every board's state, a few times a second."""


class _PortFinder:
    """Opens only what the user named, or has confirmed to `flash`."""

    def __init__(self, monitor: Monitor, named: Sequence[str]) -> None:
        self._monitor = monitor
        self._macs = [port.mac for port in named if isinstance(port, BoardsPort)]
        self._named = {port: port_named(port) for port in named if not isinstance(port, BoardsPort)}
        self._count = len(named)
        self._not_ours = set(known_ports()) if named else set()  # other boards' ports, while they stay
        self._refused: set[str] = set()

    def open_first(self, ports: Sequence[str]) -> None:
        for port in ports:
            try:
                self._monitor.open(port)
            except UserError:
                if self._count or (port == ports[-1] and not self._monitor.ports):
                    raise

    def open_new(self) -> None:
        opened = self._monitor.ports
        known = set(known_ports())
        self._not_ours &= known
        wanted = set(ports_of(self._macs)) | (set() if self._macs else known - self._not_ours)
        if self._count:
            if len(opened) >= self._count:
                self._not_ours = known - opened
                return
            wanted |= {port for port, device in self._named.items() if is_back(port, device)}
        self._refused &= wanted - opened
        for port in sorted(wanted - opened):
            try:
                self._monitor.open(port)
            except UserError as error:
                if port in known and port not in self._refused:
                    self._monitor.note(port, str(error))
                self._refused.add(port)
                continue
            if port in self._named:
                self._named[port] = port_named(port)
            if len(self._monitor.ports) == self._count > 0:
                return  # the next may be the same port under another name


def monitor(
    where: Where,
    *,
    seconds: float | None = None,
    heartbeats: bool = False,
    observer: MonitorObserver | None = None,
) -> dict[str, Any]:
    """Watches for `seconds`, or until Ctrl-C. With `heartbeats`, each of those is an event too."""
    if seconds is not None and not seconds > 0:
        raise UserError(f"--seconds is {seconds}. Give a time above 0, or leave it out and stop with Ctrl-C.")
    listener = observer or MonitorObserver()
    events: deque[Event] = deque(maxlen=_KEPT_EVENTS)

    def report(event: Event) -> None:
        if heartbeats or event.kind != "heartbeat":
            events.append(event)
            listener.event(event)

    with open_ports(where, listener) as ports, contextlib.closing(Monitor(report)) as watching:
        finder = _PortFinder(watching, ports if where.ports or where.sim or where.only else ())
        with contextlib.suppress(KeyboardInterrupt):
            finder.open_first(ports)
            refresh_at = time.monotonic()
            end = refresh_at + (seconds or math.inf)
            while time.monotonic() < end:
                watching.turn()
                if time.monotonic() >= refresh_at:
                    finder.open_new()
                    listener.table(watching.rows())
                    refresh_at = time.monotonic() + _REFRESH_S
        return {
            "boards": [dataclasses.asdict(row) for row in watching.rows()],
            "events": [dataclasses.asdict(event) | {"time": event.time.isoformat()} for event in events],
        }
