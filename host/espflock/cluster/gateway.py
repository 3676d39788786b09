"""One USB port, as a way to its own board and to those that the board hears."""

import contextlib
import os
import re
from collections import deque
from typing import Any

from espflock.devices.console import Arrival, Console, is_back
from espflock.errors import UserError
from flockcore import frames, messages
from flockcore.delivery import Endpoint, Sender, limit

# Before the next greeting, by the number left unanswered. A board falls silent after five seconds without
# one. Six fit the input ring of a program that does not read; with more, its Ctrl-C would be stuck behind.
_GREETING_MS = (1000, 500, 1000, 1500, 2500, 3000)
_SINCE_RESET_MS = 1000  # until its lines are read; what was sent meanwhile may still lie in the ring
_SCOUTING_EVERY = 5  # greetings
_EVERYONE, _NEWCOMERS = 1, 2  # whose heartbeats a board is to pass on
_HELD_IN_RESET_MS = 4000  # without a byte; longer than a slow boot
_TEXT_LINES = 100  # a panic's register dump, and the boot after it
_PROMPT = ">>> "
_ECHO = re.compile(r"(?:#>[A-Za-z0-9+/=]{16,})+")
_ERASED = "\b\x1b[K"  # the REPL's answer to a backspace
_BOOT = re.compile(r"rst:0x|entry 0x|soft reboot")


class HostSender(Sender):
    """It cuts messages into short frames, as a board with a shard needs. An upload makes its own long."""

    reach = frames.MAX_FRAME  # the longest frame that the board takes, and every relay after the first
    least_timeout = 0

    def open(self) -> bytearray:
        frame = super().open()
        frame[frames.HEADER :] = frames.LONG_FRAME.to_bytes(2, "little")
        return frame

    def offered(self, frame: "frames.Buffer", now: int) -> None:
        if not self.is_open:
            self.reach = limit(frame, frames.HEADER + 3, frames.LONG_FRAME)
        super().offered(frame, now)

    def poll(self, now: int) -> None:
        self.timeout = max(self.timeout, self.least_timeout)
        super().poll(now)

    def send_whole(self, message: bytes) -> None:
        usual, self.size = self.size, len(message)
        self.endpoint.send(self.peer, message)
        self.size = usual


class Gateway:
    def __init__(self, console: Console, now: int = 0, host: int = 0) -> None:
        """The id `host` reserves the board on this port, and renews that host's leases."""
        self.console = console
        self.host = host
        self.busy = False  # its board serves another host, which must not notice us
        self.mac: bytes | None = None  # of the board on this port, once it has answered
        self.about: dict[str, Any] = {}  # that board's description, once it has given it
        self.endpoint: Endpoint | None = None
        self.relaying = True
        self.scouting = False  # relays now and then, so that a new board is heard
        self._greetings = 0
        self._now = now
        self.baud = 0  # that it asks of the wires
        self.text: deque[str] = deque(maxlen=_TEXT_LINES)  # the board's latest lines that were not frames
        self.lost: str | None = None
        self.at_repl = False
        self.booting = False  # it has restarted, and its firmware has not spoken since
        self._release_at: int | None = now + _HELD_IN_RESET_MS
        self._greet_afresh()

    def _greet_afresh(self) -> None:
        self._greeted_at: int | None = None
        self._unanswered: list[int] = []  # when each greeting was sent

    def start_afresh(self) -> None:
        """What was queued for its boards is dropped, and they are found anew."""
        self.mac = self.endpoint = None
        self.about = {}
        self.relaying, self.busy = True, False
        self.ask_for(0)
        if self.lost is not None:  # a search may end at once, if a relay hears this board
            self.reopen()

    def ask_for(self, baud: int) -> None:
        """Of the wires, at once and in each greeting. With 0 they soon return to their idle rate."""
        self.baud = baud
        self._greet_afresh()

    @property
    def is_ready(self) -> bool:
        """Whether the firmware on this port reads what we send."""
        return bool(self.endpoint) and self.lost is None and not (self.at_repl or self.booting)

    def stop_reserving(self) -> None:
        self.host, self._greeted_at = 0, None
        self._greet(self._now)

    def answered(self, mac: bytes) -> None:
        self.booting = False
        if self.mac is None:
            self.mac = mac
            self.endpoint = Endpoint(frames.address_of(mac) | frames.HOST, self.console.send, os.urandom)

    def sender_to(self, address: int) -> HostSender:
        assert self.endpoint
        sender = self.endpoint.senders.get(address)
        if not isinstance(sender, HostSender):
            sender = self.endpoint.senders[address] = HostSender(self.endpoint, address)
        return sender

    def reopen(self) -> None:
        """Does nothing while the port is away."""
        self.console.close()
        if is_back(self.console.port, self.console.device):
            with contextlib.suppress(UserError):
                self.console.open()
                self.lost, self.at_repl, self.booting = None, False, True
                self._greet_afresh()

    def take(self, arrival: Arrival) -> str | None:
        """Follows the board's state. Returns the arrival's text, without the echo of our own lines."""
        if arrival.lost is not None:
            self.lost = arrival.lost
        elif arrival.text is None:
            self._unanswered, self.at_repl = [], False
        elif (text := self._without_echo(arrival.text)) or not arrival.text:
            self.text.append(text)
            if text.endswith(_PROMPT):
                self.at_repl = True
                self.console.forget_unread()
            elif _BOOT.search(text):
                self.at_repl, self.booting = False, True
                self.console.forget_unread()
                self._unanswered = [at for at in self._unanswered if self._now - at < _SINCE_RESET_MS]
                if not self._unanswered:
                    self._greet_afresh()
            return text
        return None

    def _without_echo(self, text: str) -> str:
        if echoed := sum(map(len, _ECHO.findall(text))):
            self.at_repl = True
            self.console.forget_unread()
            self.console.write(b"\b" * echoed)  # leaves the prompt as we found it
        return _ECHO.sub("", text).replace(_ERASED, "")

    def poll(self, now: int) -> None:
        self._now = now
        if self.lost is not None or self.at_repl:
            return
        if self._release_at is not None and now >= self._release_at:
            self._release_at = None
            if not self.console.bytes_received:
                self.console.release_reset()
        # While frames wait for the console, a timeout would only queue copies of them.
        if self.console.idle:
            self._greet(now)
            if self.endpoint and not self.booting:  # a run that overflowed the ring would hold its board up
                self.endpoint.poll(now)
                self.console.resends += self.endpoint.resends
                self.endpoint.resends = 0
        self.console.flush(now)

    def _greet(self, now: int) -> None:
        if len(self._unanswered) == len(_GREETING_MS):
            return
        if self._greeted_at is None or now - self._greeted_at >= _GREETING_MS[len(self._unanswered)]:
            self._greeted_at = now
            self._unanswered.append(now)
            self._greetings += 1
            scouts = self.scouting and self._greetings % _SCOUTING_EVERY == 0
            relay = _EVERYONE if self.relaying else _NEWCOMERS * scouts
            relay, baud = (0, 0) if self.busy else (relay, self.baud)
            greeting = messages.pack(messages.DISCOVER, self.host, relay, stage=baud // 100)
            self.console.send(frames.build(frames.CAST, frames.HOST, frames.EVERYONE, greeting))

    def last_words(self) -> str:
        """A sentence to end an error message with, if the board printed anything."""
        said = "".join(f"\n  {line}" for line in self.text if line.strip() and line != _PROMPT)
        return said and f" It last printed:{said}"
