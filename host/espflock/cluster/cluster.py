"""The host's conversation with boards: calls, their answers, and heartbeats."""

import contextlib
import json
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from espflock.cluster.board import Board
from espflock.cluster.gateway import Gateway
from espflock.devices.console import Arrival, Console
from espflock.errors import RunError
from espflock.progress import BoardStatus, Observer
from flockcore import frames, membership, messages
from flockcore.barrier import Barrier

_TURN_S = 0.01
_LONGEST_TURN_MS = 100
_STATUS_MS = 250
_STALL_MS = 60_000


@dataclass
class _Call:
    board: Board
    tokens: deque[int] = field(default_factory=deque)
    reply: bytes | None = None


class Cluster:
    """Nothing moves except inside `pump`, which every waiting method calls."""

    def __init__(self, ports: Sequence[str], observer: Observer) -> None:
        self.observer = observer
        self.boards: list[Board] = []  # those whose silence or restart ends a run
        self.membership = membership.Membership()
        self.heard_through: dict[bytes, Gateway] = {}
        self.now = 0  # ms. It stands still while the caller is away, so that no board seems silent then.
        # Random, so that what is left of an earlier host's plans and calls matches nothing.
        self.plan = secrets.randbelow(0xFFFF) + 1
        self._ticket = secrets.randbelow(0x10000)
        self._calls: dict[int, _Call] = {}
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._clock = time.monotonic_ns() // 1_000_000
        self._status_at = self._progress_at = 0
        with contextlib.ExitStack() as stack:
            consoles = [
                stack.enter_context(contextlib.closing(Console(p, self._arrivals.put))) for p in ports
            ]
            self._open_consoles = stack.pop_all()
        self.gateways = {console: Gateway(console) for console in consoles}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._open_consoles.close()

    def next_plan(self) -> None:
        self.plan = self.plan % 0xFFFF + 1
        self._calls.clear()

    def send(self, board: Board, kind: int, position: int, body: bytes) -> None:
        assert board.gateway.endpoint
        board.gateway.endpoint.send(board.address, messages.pack(kind, self.plan, position, body))

    def backlog(self, board: Board) -> int:
        assert board.gateway.endpoint
        return board.gateway.endpoint.backlog(board.address)

    def ask(self, board: Board, *call: object) -> int:
        """Sends a call, and returns the ticket that its answer will carry."""
        self._ticket = (self._ticket + 1) & 0xFFFF
        self._calls[self._ticket] = _Call(board)
        self.send(board, messages.CALL, self._ticket, json.dumps(call, separators=(",", ":")).encode())
        return self._ticket

    def collect(self, barrier: Barrier) -> bool:
        """Hands the barrier the answers that have come. True once it has them all."""
        for ticket in list(barrier.missing):
            if (reply := self._calls[ticket].reply) is not None:
                barrier.arrive(ticket, reply)
                del self._calls[ticket]
        return not barrier.missing

    def replies(self, tickets: Sequence[int], grace_ms: int = 0) -> list[bytes]:
        barrier = Barrier(tickets)
        self.wait(lambda: self.collect(barrier), grace_ms)
        return barrier.answers()

    def answers(self, tickets: Sequence[int], grace_ms: int = 0) -> list[Any]:
        return [json.loads(reply) for reply in self.replies(tickets, grace_ms)]

    def call_all(self, *call: object) -> list[Any]:
        return self.answers([self.ask(board, *call) for board in self.boards])

    def tokens(self, ticket: int) -> Iterator[int]:
        """The ids that a call sends before its answer."""
        call = self._calls[ticket]
        while True:
            self.wait(lambda: bool(call.tokens) or call.reply is not None)
            if not call.tokens:
                del self._calls[ticket]
                return
            yield call.tokens.popleft()

    def wait(self, done: Callable[[], bool], grace_ms: int = 0) -> None:
        """`grace_ms` is how long a board may rightly be silent, as it is while it reads its flash."""
        self._progress_at = self.now
        while not done():
            self.pump()
            for board in self.boards:
                self._check(board, self.now - grace_ms)
            if self.now - grace_ms - self._progress_at > _STALL_MS:
                raise RunError(
                    f"The boards have made no progress for {_STALL_MS // 1000} s. They answer the PC, "
                    "so they may not hear one another: move them closer together."
                )

    def pump(self) -> None:
        for gateway in self.gateways.values():
            gateway.poll(self.now)
        arrivals = []
        with contextlib.suppress(queue.Empty):
            arrivals.append(self._arrivals.get(timeout=_TURN_S))
            while True:
                arrivals.append(self._arrivals.get_nowait())
        clock = time.monotonic_ns() // 1_000_000
        self.now += min(clock - self._clock, _LONGEST_TURN_MS)
        self._clock = clock
        for arrival in arrivals:
            gateway = self.gateways[arrival.console]
            if arrival.frame:
                self._take(gateway, arrival.frame)
            elif arrival.text is not None:
                gateway.text.append(arrival.text)
            elif arrival.lost:
                gateway.lost = arrival.lost
        if self.boards and self.now - self._status_at >= _STATUS_MS:
            self._status_at = self.now
            self.observer.boards([self._status(board) for board in self.boards])

    def _take(self, gateway: Gateway, frame: bytes) -> None:
        if heartbeat := membership.heartbeat_in(frame):
            known = self.membership.latest.get(heartbeat.mac)
            self.membership.hear(heartbeat, self.now)
            if known and known.tokens != self.membership.latest[heartbeat.mac].tokens:
                self._progress_at = self.now
            if frame[frames.HOPS] == 0:
                gateway.answered(heartbeat.mac)
                self.heard_through[heartbeat.mac] = gateway
            elif gateway.mac:
                self.heard_through.setdefault(heartbeat.mac, gateway)
        elif gateway.endpoint and frames.field(frame, frames.DESTINATION) == gateway.endpoint.address:
            message = gateway.endpoint.receive(frame, self.now)
            if message:
                self._handle(frames.field(frame, frames.SOURCE), message)

    def _handle(self, source: int, message: bytearray) -> None:
        kind, _, plan, _, ticket = messages.header(message)
        body = bytes(message[messages.BODY :])
        if plan != self.plan:
            return
        self._progress_at = self.now
        if kind == messages.ERROR:
            name = next((mac.hex(":") for mac in self.heard_through if frames.address_of(mac) == source), "?")
            raise RunError(f"Board {name} failed:\n{body.decode(errors='replace').rstrip()}")
        if call := self._calls.get(ticket):
            if kind == messages.TOKEN:
                call.tokens.append(json.loads(body))
            else:
                call.reply = body

    def _check(self, board: Board, now: int) -> None:
        if board.gateway.lost:
            cause = f"its port {board.gateway.console.port} is gone. Check the cable"
        elif self.membership.latest[board.mac].boots > board.about["boots"]:
            cause = "it restarted. Check its power supply"
        elif self.membership.state(board.mac, now) == membership.INACTIVE:
            cause = f"no heartbeat for {membership.INACTIVE_MS // 1000} s. Check its power and its link"
        else:
            return
        last_words = "".join(f"\n  {line}" for line in board.gateway.text) if board.on_usb else ""
        raise RunError(
            f"Lost board {board.name}: {cause}." + (last_words and f" It last printed:{last_words}")
        )

    def _status(self, board: Board) -> BoardStatus:
        beat = self.membership.latest[board.mac]
        state = self.membership.state(board.mac, self.now)
        return BoardStatus(board.name, board.stages, state, beat.load / 255, beat.free, beat.tokens)
