"""Watching boards. It sends greetings and no call, so no board's state changes, and a run can go on."""

import contextlib
import dataclasses
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from espflock.cluster.connection import open_ports
from espflock.cluster.gateway import Gateway
from espflock.cluster.locating import ports_of
from espflock.cluster.where import Where
from espflock.devices.console import Arrival, Arrivals, Console, is_back
from espflock.devices.known import BoardsPort, check_board, known_ports
from espflock.devices.names import given_name, shown
from espflock.devices.ports import port_named
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.units import size_text
from flockcore import frames, membership, messages
from flockcore.membership import Heartbeat

_TYPES = {frames.ACK: "ack", frames.GAP: "gap", frames.OPEN: "open", frames.OFFER: "offer"}
_TEXT_KINDS = {
    messages.CALL: "call",
    messages.REPLY: "reply",
    messages.ERROR: "error",
    messages.TOKENS: "tokens",
}

Kind = Literal["text", "frame", "heartbeat", "note"]
_NO_ANSWER_MS = 5000
_REFRESH_S = 0.25
_KEPT_EVENTS = 10_000
_RECENT_FRAMES = 64  # nobody acknowledges what a board still owes an earlier host, so it repeats that


def heartbeat_text(beat: Heartbeat) -> str:
    return (
        f"heartbeat {beat.beat} of boot {beat.boots}: plan {beat.plan}, load {beat.load / 255:.0%}, "
        f"{size_text(beat.free)} free, {beat.tokens} tokens, {beat.resends} resent, {beat.damaged} refused"
    )


def frame_text(frame: bytes) -> str:
    """For any frame but a heartbeat."""
    frame_type, payload = frames.type_of(frame), frame[frames.HEADER :]
    place = f"connection {frames.field(frame, frames.CONNECTION):06x}, number {frames.sequence_of(frame)}"
    if frame_type >= frames.ACK:
        return f"{_TYPES.get(frame_type, f'frame of type {frame_type}')} ({place})"
    if not frame_type & frames.FIRST or len(payload) < messages.BODY:
        return f"{len(payload)} more bytes of a message ({place})"
    kind, _, plan, _, ticket = messages.header(payload)
    body = payload[messages.BODY :].decode(errors="backslashreplace").rstrip()
    name = _TEXT_KINDS.get(kind, f"message of kind {kind}")
    return f"{name} (plan {plan}, ticket {ticket}): {body}{'' if frame_type & frames.LAST else ' ...'}"


@dataclass(frozen=True)
class Event:
    time: datetime
    board: str  # its MAC, or its port until it has answered
    kind: Kind  # text is what the board printed; a note is the monitor's own
    text: str
    name: str | None = None


@dataclass(frozen=True)
class Row:
    """A board, or a port on which none has answered. The figures are those of the last heartbeat."""

    mac: str | None
    port: str
    relayed: bool
    state: str  # alive, suspect, inactive, repl, unplugged or silent
    boots: int | None = None
    heartbeats: int | None = None  # since it started
    load: float | None = None
    free: int | None = None
    tokens: int | None = None
    resends: int | None = None
    damaged: int | None = None  # frames that it refused, and damaged lines from its console
    name: str | None = None


@dataclass
class _Seen:
    beat: Heartbeat
    heard_at: int
    through: Gateway
    inactive: bool = False  # and the user has been told


class MonitorObserver(Observer):
    def event(self, event: Event) -> None:
        """A line of the scroll."""

    def table(self, rows: list[Row]) -> None:
        """Every board's state, a few times a second."""


class _Monitor:
    def __init__(self, observer: MonitorObserver, heartbeats: bool) -> None:
        self._observer, self._heartbeats = observer, heartbeats
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._arrivals = Arrivals()
        self._gateways: dict[Console, Gateway] = {}
        self._awaited: dict[Gateway, int] = {}  # since when its first answer is due
        self._seen: dict[bytes, _Seen] = {}
        self._recent: deque[bytes] = deque(maxlen=_RECENT_FRAMES)
        self._name_of = functools.cache(given_name)

    @property
    def ports(self) -> set[str]:
        """Those that are open."""
        return {console.port for console, gateway in self._gateways.items() if gateway.lost is None}

    def open(self, port: str) -> None:
        gateway = Gateway(Console(port, self._arrivals.put), self._arrivals.now)
        self._gateways = {c: g for c, g in self._gateways.items() if c.port != port or g.mac}
        self._gateways[gateway.console] = gateway
        self._awaited[gateway] = self._arrivals.now
        self.note(port, "port opened")

    def close(self) -> None:
        for console in self._gateways:
            console.close()

    def note(self, board: str, text: str) -> None:
        self._tell(board, "note", text)

    def turn(self) -> None:
        for gateway in self._gateways.values():
            gateway.poll(self._arrivals.now)
        for arrival in self._arrivals.take():
            self._take(self._gateways[arrival.console], arrival)
        now = self._arrivals.now
        for gateway, since in list(self._awaited.items()):
            if gateway.mac or gateway.at_repl or gateway.lost is not None:
                del self._awaited[gateway]
            elif now - since >= _NO_ANSWER_MS:
                del self._awaited[gateway]
                self.note(
                    _label(gateway), "no answer: it runs another program, or mpremote left it. Press reset"
                )
        for mac, seen in self._seen.items():
            if not seen.inactive and self._state(seen) == membership.INACTIVE:
                seen.inactive = True
                self.note(mac.hex(":"), f"no heartbeat for {membership.INACTIVE_MS / 1000:g} s")

    def rows(self) -> list[Row]:
        rows = [self._row(seen) for _, seen in sorted(self._seen.items())]
        return rows + [
            Row(None, console.port, False, _port_state(gateway) or "silent")
            for console, gateway in self._gateways.items()
            if not gateway.mac
        ]

    def _tell(self, board: str, kind: Kind, text: str) -> None:
        if self._heartbeats or kind != "heartbeat":
            self.events.append(Event(datetime.now().astimezone(), board, kind, text, self._name_of(board)))
            self._observer.event(self.events[-1])

    def _take(self, gateway: Gateway, arrival: Arrival) -> None:
        was_at_repl = gateway.at_repl
        text = gateway.take(arrival)
        if text is not None:
            self._tell(_label(gateway), "text", text)
        if gateway.at_repl and not was_at_repl:
            self.note(_label(gateway), "at the REPL, and left there. Reset it to start the firmware")
        if arrival.lost is not None:
            gateway.console.close()  # or the port could not return under its name
            self.note(_label(gateway), f"port {gateway.console.port} is gone")
        elif arrival.frame and (beat := membership.heartbeat_in(arrival.frame)):
            if arrival.frame[frames.HOPS] == 0:
                self._identify(gateway, beat.mac)
                self._hear(gateway, beat)
            elif gateway.mac and self._is_news(gateway, beat):
                self._hear(gateway, beat)
        elif arrival.frame and arrival.frame not in self._recent:
            self._recent.append(arrival.frame)
            source = frames.field(arrival.frame, frames.SOURCE)
            names = (mac.hex(":") for mac in self._seen if frames.address_of(mac) == source)
            self._tell(next(names, _label(gateway)), "frame", frame_text(arrival.frame))

    def _identify(self, gateway: Gateway, mac: bytes) -> None:
        if gateway.mac != mac:
            check_board(gateway.console.port, mac.hex(":"))
            # The port that it had before is forgotten.
            self._gateways = {c: g for c, g in self._gateways.items() if g.mac != mac or g.lost is None}
            gateway.mac = mac
            self.note(mac.hex(":"), f"answers on {gateway.console.port}")

    def _is_news(self, gateway: Gateway, beat: Heartbeat) -> bool:
        """Several boards pass on each heartbeat, and the air may hold recordings."""
        seen = self._seen.get(beat.mac)
        if seen is None:
            self.note(beat.mac.hex(":"), f"heard through {shown(_label(gateway))}")
            return True
        if seen.through.mac == beat.mac and self._state(seen) == membership.ALIVE:
            return False
        # An erased board counts its boots from 1 again.
        return seen.inactive or (beat.boots, beat.beat) > (seen.beat.boots, seen.beat.beat)

    def _hear(self, gateway: Gateway, beat: Heartbeat) -> None:
        name, seen = beat.mac.hex(":"), self._seen.get(beat.mac)
        if seen and seen.beat.boots != beat.boots:
            self.note(name, f"restarted; this is boot {beat.boots}")
        elif seen and seen.inactive:
            self.note(name, "heard again")
        if seen and gateway.mac != beat.mac != seen.through.mac and not _port_state(seen.through):
            gateway = seen.through  # so that the table does not flicker between relays
        self._seen[beat.mac] = _Seen(beat, self._arrivals.now, gateway)
        self._tell(name, "heartbeat", heartbeat_text(beat))

    def _state(self, seen: _Seen) -> str:
        own_port = _port_state(seen.through) if seen.through.mac == seen.beat.mac else None
        return own_port or membership.state_after(self._arrivals.now - seen.heard_at)

    def _row(self, seen: _Seen) -> Row:
        beat, console = seen.beat, seen.through.console
        relayed = seen.through.mac != beat.mac
        return Row(
            beat.mac.hex(":"),
            console.port,
            relayed,
            self._state(seen),
            boots=beat.boots,
            heartbeats=beat.beat,
            load=beat.load / 255,
            free=beat.free,
            tokens=beat.tokens,
            resends=beat.resends,
            damaged=beat.damaged + (0 if relayed else console.damaged),
            name=self._name_of(beat.mac.hex(":")),
        )


def _label(gateway: Gateway) -> str:
    return gateway.mac.hex(":") if gateway.mac else gateway.console.port


def _port_state(gateway: Gateway) -> str | None:
    return "unplugged" if gateway.lost is not None else "repl" if gateway.at_repl else None


class _PortFinder:
    """Opens only what the user named, or has confirmed to `flash`."""

    def __init__(self, monitor: _Monitor, named: Sequence[str]) -> None:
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
    observer = observer or MonitorObserver()
    with open_ports(where, observer) as ports, contextlib.closing(_Monitor(observer, heartbeats)) as watch:
        finder = _PortFinder(watch, ports if where.ports or where.sim or where.only else ())
        with contextlib.suppress(KeyboardInterrupt):
            finder.open_first(ports)
            refresh_at = time.monotonic()
            end = refresh_at + (seconds or math.inf)
            while time.monotonic() < end:
                watch.turn()
                if time.monotonic() >= refresh_at:
                    finder.open_new()
                    observer.table(watch.rows())
                    refresh_at = time.monotonic() + _REFRESH_S
        return {
            "boards": [dataclasses.asdict(row) for row in watch.rows()],
            "events": [dataclasses.asdict(each) | {"time": each.time.isoformat()} for each in watch.events],
        }
