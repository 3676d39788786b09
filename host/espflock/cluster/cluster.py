"""The host's conversation with boards: calls, their answers, and heartbeats."""

import contextlib
import json
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import serial

from espflock.cluster.board import Board
from espflock.cluster.gateway import Gateway
from espflock.cluster.health import DEAF_MS, Health
from espflock.cluster.recovery import Failure, Kind
from espflock.cluster.statistics import Statistics
from espflock.devices import leases
from espflock.devices.console import Arrivals, Console, PacedWait
from espflock.devices.known import check_board
from espflock.devices.names import shown
from espflock.errors import UserError
from espflock.progress import BoardStatus, Observer
from flockcore import frames, membership, messages

_STATUS_MS = 250
_CHECK_MS = 3000  # in which a board that has failed says whether it restarted
_SUSPICION_MS = 3000  # without progress; then we ask who hears whom
_STALL_MS = 12_000
_WORKING = 128  # a load of one half: a large model's chunk may take a minute to come back
_LEAVING_MS = 500  # for the boards to take their leases back; any other lease runs out
_LEASING_CALL = "statistics"  # any but `describe` takes the lease, and this one changes nothing else


@dataclass
class _Call:
    board: Board
    name: object
    tokens: list[int] = field(default_factory=list)
    reply: bytes | None = None

    def takes(self, kind: int, body: bytes) -> bool:
        """False for what only a board with damaged memory would answer."""
        if kind != messages.REPLY and (kind, self.name) != (messages.TOKENS, "generate"):
            return False
        if self.name in ("adapter", "copy"):  # bytes of a file, which has a checksum of its own
            return True
        try:
            answer = json.loads(body)
        except ValueError:
            return False
        if self.name == "generate":
            return isinstance(answer, list) and all(isinstance(token, int) for token in answer)
        return self.name != "describe" or (isinstance(answer, dict) and "boots" in answer)


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """Nothing moves except inside `pump`, which every waiting method calls."""

    def __init__(
        self,
        ports: Sequence[str],
        observer: Observer,
        paced_wait: PacedWait | None = None,
        *,
        reserves: bool = True,
    ) -> None:
        """One that only looks at boards `reserves` none."""
        self.observer = observer
        self.boards: list[Board] = []  # those whose silence or restart ends a run
        self.watcher: Callable[[], None] = lambda: None  # called a few times a second during a run
        self.find_ports: Callable[[], Sequence[str]] = list  # a board may return under another name
        self.only: Collection[str] = ()  # the MACs of the boards that it may use, if not all
        self.unavailable: set[bytes] = set()  # heard at the last search, and not for this host
        self.kept_files: dict[bytes, set[str]] | None = None  # if no upload may evict what a board first had
        self.fast_radio = True  # whether a relay may raise its rate for an upload
        self.statistics = Statistics()
        self.on_status: Callable[[], None] = lambda: None
        self.on_upload: Callable[[dict[str, dict[str, int]]], None] = lambda sizes: None  # by MAC, then key
        self.grace_ms = 0  # for which a board may be silent in one long kernel
        self.health = Health()
        self.heard_through: dict[bytes, Gateway] = {}
        self.now = 0  # ms
        self.progress_at = 0  # when a fragment last moved, a token was done, or a board was at work
        # Random, so that what is left of an earlier host's plans and calls matches nothing.
        self.plan = self._id = secrets.randbelow(0xFFFF) + 1
        self._ticket = secrets.randbelow(0x10000)
        self._greeting_id = self._id if reserves else 0
        self._calls: dict[int, _Call] = {}
        self._leased: dict[bytes, Board] = {}
        self._checks: dict[Board, tuple[int, int]] = {}  # the ticket, and when it was sent
        self._failure: tuple[Board | None, Failure] | None = None
        self._arrivals = Arrivals(paced_wait)
        self.seconds = self._arrivals.seconds
        self._status_at = 0
        self.gateways: dict[Console, Gateway] = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for port in ports:
                self.open(port)
            on_failure.pop_all()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is None or isinstance(error, UserError):
                with contextlib.suppress(UserError):
                    self._end_leases()
        finally:
            for console in self.gateways:
                console.close()

    def _end_leases(self) -> None:
        """A greeting with the id 0 frees the board on a port, and a call with that id any other."""
        relayed = [board for board in self._leased.values() if board.gateway.is_ready and not board.on_usb]
        for board in relayed:
            self.give_back(board, _LEASING_CALL)
        reserved = [gateway for gateway in self.gateways.values() if gateway.is_ready and gateway.host]
        for gateway in reserved:
            gateway.stop_reserving()
        deadline = self.now + _LEAVING_MS
        while self.now < deadline and (
            any(map(self.backlog, relayed)) or not all(gateway.console.idle for gateway in reserved)
        ):
            self._turn()

    def open(self, port: str, *lent: serial.Serial) -> None:
        """With a connection that is `lent`, the port is open already."""
        console = Console(port, self._arrivals.put, *lent)
        self.gateways[console] = Gateway(console, self.now, self._greeting_id)

    def next_plan(self) -> None:
        self.plan = self.plan % 0xFFFF + 1
        self._calls.clear()
        self._checks.clear()
        self._failure = None

    def start_afresh(self) -> None:
        """Forgets every board and connection, and opens the ports that have appeared."""
        self.next_plan()
        self.boards, self.watcher, self.grace_ms = [], lambda: None, 0
        self.health = Health()
        self.heard_through.clear()
        self._leased.clear()
        for gateway in self.gateways.values():
            gateway.start_afresh()
        for port in self.find_ports():
            if not any(gateway.console.port == port for gateway in self.gateways.values()):
                with contextlib.suppress(UserError):  # the next look may find it ready
                    self.open(port)

    def send(self, board: Board, kind: int, position: int, body: bytes, leasing: bool = True) -> None:
        message = messages.pack(kind, self.plan, position, body, self._id if leasing else 0)
        sender = board.gateway.sender_to(board.address)
        if kind == messages.CHUNK:
            sender.send_whole(message)
        else:
            sender.endpoint.send(board.address, message)

    def lease(self, boards: Sequence[Board]) -> None:
        """From now on they refuse other hosts. Those that another host was quicker to get are `busy`."""
        answers = self.answers_within([self.ask(board, _LEASING_CALL) for board in boards], _CHECK_MS)
        for board in boards:
            board.about["busy"] = answers.get(board, {}).get("busy", False)

    def give_back(self, board: Board, call: str = "release") -> None:
        """For other hosts to use. One on this host's own port stays reserved."""
        self._ticket = (self._ticket + 1) & 0xFFFF
        self.send(board, messages.CALL, self._ticket, json.dumps([call]).encode(), leasing=False)
        self._leased.pop(board.mac, None)

    def restart(self, board: Board) -> int:
        """The board answers the ticket once it is back."""
        return self.ask(board, "restart", board.about["boots"])

    def backlog(self, board: Board) -> int:
        assert board.gateway.endpoint
        return board.gateway.endpoint.backlog(board.address)

    def ask(self, board: Board, *call: object) -> int:
        """Sends a call, and returns the ticket that its answer will carry."""
        self._ticket = (self._ticket + 1) & 0xFFFF
        self._calls[self._ticket] = _Call(board, call[0])
        if call[0] != "describe":
            self._leased[board.mac] = board
        self.send(board, messages.CALL, self._ticket, json.dumps(call, separators=(",", ":")).encode())
        return self._ticket

    def is_answered(self, ticket: int) -> bool:
        return self._calls[ticket].reply is not None

    def take(self, ticket: int) -> bytes:
        """The reply, once it has come. The call is then forgotten."""
        reply = self._calls.pop(ticket).reply
        assert reply is not None
        return reply

    def replies(self, tickets: Sequence[int], grace_ms: int = 0) -> list[bytes]:
        """A barrier: it returns when every one of these calls is answered."""
        self.wait(lambda: all(map(self.is_answered, tickets)), grace_ms)
        return [self.take(ticket) for ticket in tickets]

    def answers(self, tickets: Sequence[int], grace_ms: int = 0) -> list[Any]:
        return [json.loads(reply) for reply in self.replies(tickets, grace_ms)]

    def answers_within(self, tickets: Sequence[int], patience_ms: int) -> dict[Board, Any]:
        """By board, those that come. Patience begins again whenever a fragment moves."""
        self.progress_at = self.now
        while not all(map(self.is_answered, tickets)) and self.now - self.progress_at <= patience_ms:
            self.pump()
        answered = filter(self.is_answered, tickets)
        return {self._calls[ticket].board: json.loads(self.take(ticket)) for ticket in answered}

    def pause(self, duration_ms: int) -> None:
        until = self.now + duration_ms
        while self.now < until:
            self.pump()

    def call(self, board: Board, *call: object) -> Any:
        return self.answers([self.ask(board, *call)])[0]

    def call_all(self, *call: object, boards: Collection[Board] | None = None) -> dict[Board, Any]:
        """The answer of each board at work, or of each of `boards`."""
        boards = self.boards if boards is None else boards
        return dict(zip(boards, self.answers([self.ask(board, *call) for board in boards]), strict=True))

    def tokens(self, tickets: Collection[int]) -> tuple[int, list[int], bool]:
        """Waits for ids from any of these calls. Gives its ticket, the ids, and whether they are its last."""

        def has_news(ticket: int) -> bool:
            return bool(self._calls[ticket].tokens) or self.is_answered(ticket)

        self.wait(lambda: any(map(has_news, tickets)))
        ticket = next(filter(has_news, tickets))
        call, is_last = self._calls[ticket], self.is_answered(ticket)
        tokens, call.tokens = call.tokens, []
        return ticket, tokens + (json.loads(self.take(ticket)) if is_last else []), is_last

    def wait(self, done: Callable[[], bool], grace_ms: int = 0) -> None:
        """`grace_ms` is how long a board may rightly be silent, as it is while it reads its flash.

        Time counts from the last fragment that moved, so a long reply on a slow console is never late.
        """
        self.progress_at = self.now
        while not done():
            self.pump()
            self._watch(self.now - grace_ms - self.grace_ms)

    def pump(self) -> None:
        self._turn()
        if self._failure:
            (board, failure), self._failure = self._failure, None
            raise (board and self._loss_behind_failure(board)) or failure
        if self.boards and self.now - self._status_at >= _STATUS_MS:
            self._status_at = self.now
            self.observer.boards([self._status(board) for board in self.boards])
            self.statistics.sample(self.now, [self.health.latest[board.mac] for board in self.boards])
            self.on_status()
            self.watcher()

    def _turn(self) -> None:
        for gateway in self.gateways.values():
            gateway.poll(self.now)
        arrivals = self._arrivals.take(self.gateways)
        self.now = self._arrivals.now
        for arrival in arrivals:
            gateway = self.gateways[arrival.console]
            gateway.take(arrival)
            if not arrival.frame:
                continue
            if heartbeat := membership.heartbeat_in(arrival.frame):
                self._hear(gateway, heartbeat, direct=arrival.frame[frames.HOPS] == 0)
            else:
                self._receive(gateway, arrival.frame)
        for board, (ticket, _) in list(self._checks.items()):
            if self.is_answered(ticket):
                del self._checks[board]
                self.health.described(board, json.loads(self.take(ticket)), self.now)

    def _hear(self, gateway: Gateway, heartbeat: membership.Heartbeat, direct: bool) -> None:
        mac = heartbeat.mac
        if direct:
            check_board(gateway.console.port, mac.hex(":"))
            gateway.answered(mac)
            self.heard_through[mac] = gateway
        elif self.only and mac.hex(":") not in self.only:
            return
        elif gateway.mac:
            if mac != gateway.mac:
                self.health.heard_others_at[gateway] = self.now
            if self.heard_through.setdefault(mac, gateway).mac == mac:
                return  # it has a console of its own
        known = self.health.latest.get(mac)
        if direct:  # a console carries no recordings
            self.health.latest.pop(mac, None)
        self.health.hear(heartbeat, self.now)
        if self.health.latest[mac] is heartbeat:
            self.statistics.hear(heartbeat)
            is_working = known and (known.tokens < heartbeat.tokens or heartbeat.load >= _WORKING)
            if is_working and heartbeat.plan == self.plan:
                self.progress_at = self.now

    def _receive(self, gateway: Gateway, frame: bytes) -> None:
        endpoint, source = gateway.endpoint, frames.field(frame, frames.SOURCE)
        if not endpoint or frames.field(frame, frames.DESTINATION) != endpoint.address:
            return

        def position() -> tuple[int, int]:
            receiver = endpoint.receivers.get(source)
            return endpoint.backlog(source), receiver.sequence if receiver else 0

        before = position()
        message = endpoint.receive(frame, self.now)
        board = next((board for board in self.boards if board.address == source), None)
        if position() != before:  # which no recording brings about
            if board:
                self.health.answered(board, self.now)
            if board not in self._checks:
                self.progress_at = self.now
        if message and len(message) >= messages.BODY:
            self._handle(board, source, message)

    def _handle(self, board: Board | None, source: int, message: bytearray) -> None:
        kind, _, plan, cause, ticket = messages.header(message)
        body = bytes(message[messages.BODY :])
        if plan != self.plan:
            return
        if kind == messages.ERROR:
            mac = next((mac for mac in self.heard_through if frames.address_of(mac) == source), b"")
            traceback = body.decode(errors="backslashreplace").rstrip()
            failed = Kind.MEMORY if cause == messages.NO_MEMORY else Kind.COMPUTATION
            failure = Failure(failed, f"Board {shown(mac)} failed:\n{traceback}", mac)
            self._failure = self._failure or (board, failure)
        elif (call := self._calls.get(ticket)) and call.board.address == source:
            if kind == messages.BUSY:
                self._refused(call, body)
            elif not call.takes(kind, body):
                text = f"Board {call.board.name} failed: its answer to `{call.name}` makes no sense."
                self._failure = self._failure or (board, Failure(Kind.COMPUTATION, text, call.board.mac))
            elif kind == messages.TOKENS:
                call.tokens += json.loads(body)
            else:
                call.reply = body

    def _refused(self, call: _Call, about: bytes) -> None:
        if call.name == "describe" or (call.name == _LEASING_CALL and call.board not in self.boards):
            call.reply = about.removesuffix(b"}") + b', "busy": true}'
            return
        text = f"Board {call.board.name} is busy for another run. {leases.CURE}."
        self._failure = self._failure or (None, Failure(Kind.DEVICE, text, call.board.mac))

    def _check(self, board: Board) -> None:
        if check := self._checks.get(board):
            if self.now - check[1] < DEAF_MS or self.backlog(board):
                return
            del self._calls[check[0]]  # it took the call, and restarted before it could answer
        self._checks[board] = (self.ask(board, "describe"), self.now)

    def _loss_behind_failure(self, board: Board) -> Failure | None:
        """A board that has restarted fails the next call, and that traceback would hide the cause."""
        self._check(board)
        deadline = self.now + _CHECK_MS
        while board in self._checks and self.now < deadline:
            self._turn()
        self._failure = None
        return self.health.loss(board, self.now)

    def _watch(self, now: int) -> None:
        for board in self.boards:
            if loss := self.health.loss(board, now):
                raise loss
            if self.health.in_doubt(board, now):
                self._check(board)
        suspected_at = self.progress_at + _SUSPICION_MS
        if now >= suspected_at:
            self._find_the_deaf(suspected_at, now)
        if now - self.progress_at > _STALL_MS:
            raise Failure(
                Kind.TIMEOUT,
                f"The boards have made no progress for {_STALL_MS // 1000} s. They answer the PC, "
                "so they may not hear one another: move them closer together.",
            )

    def _find_the_deaf(self, since: int, now: int) -> None:
        """A radio without memory still sends heartbeats, and reports no error."""
        for board in self.boards:
            board.gateway.relaying = True
            if not board.on_usb:
                self._check(board)
        if any(self.health.in_doubt(board, self.now) for board in self.boards):
            return  # a board that is gone is heard by nobody
        asked_at = {board: sent_at for board, (_, sent_at) in self._checks.items()}
        if macs := self.health.deaf(self.boards, asked_at, since, now):
            names = [shown(mac) for mac in macs]
            raise Failure(
                Kind.LINK,
                f"Board {' and board '.join(names)} {'hears' if len(names) == 1 else 'hear'} no other board. "
                "A radio that runs out of memory stops receiving: try a smaller --context, or add a board. "
                "`espflock doctor` tests the links.",
                *macs,
            )

    def _status(self, board: Board) -> BoardStatus:
        beat = self.health.latest[board.mac]
        state = self.health.state(board.mac, self.now)
        return BoardStatus(
            board.name, board.stages, state, beat.load / 255, beat.free, beat.tokens, board.key
        )
