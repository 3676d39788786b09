"""One USB port, as a way to its own board and to those that the board hears."""

import os
from collections import deque

from espflock.devices.console import Console
from flockcore import frames, messages
from flockcore.delivery import Endpoint

_GREETING_MS = 1000  # a board falls silent after five seconds without a host
_FIRST_GREETING_MS = 200


class Gateway:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.mac: bytes | None = None  # of the board on this port, once it has answered
        self.endpoint: Endpoint | None = None
        self.relaying = True
        self.text: deque[str] = deque(maxlen=20)  # the board's latest lines that were not frames
        self.lost: str | None = None
        self._greeted_at = -_GREETING_MS

    def answered(self, mac: bytes) -> None:
        if self.mac is None:
            self.mac = mac
            self.endpoint = Endpoint(frames.address_of(mac) | frames.HOST, self.console.send, os.urandom)

    def poll(self, now: int) -> None:
        # While frames wait for the console, a timeout would only queue copies of them.
        if self.console.idle:
            if now - self._greeted_at >= (_GREETING_MS if self.mac else _FIRST_GREETING_MS):
                self._greeted_at = now
                greeting = messages.pack(messages.DISCOVER, 0, int(self.relaying))
                self.console.send(frames.build(frames.CAST, frames.HOST, frames.EVERYONE, greeting))
            if self.endpoint:
                self.endpoint.poll(now)
        self.console.flush(now)
