"""Paced time. It jumps from one event to the next, and stands still while a board or the host computes.

So no figure depends on how fast or how busy the PC is. Until a host joins by calling `wait`, it also
keeps from running ahead of the PC's clock, for the sake of programs that know only that one.
"""

import asyncio
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Event:
    action: Callable[..., object] | None
    arguments: tuple[Any, ...]

    def cancel(self) -> None:
        self.action = None


@dataclass
class Line:
    """Carries one thing at a time."""

    free_at: float = 0.0

    def carry(self, now: float, seconds: float) -> float:
        self.free_at = max(self.free_at, now) + seconds
        return self.free_at


class Timeline:
    """`time`, `call_at` and `call_later` are those of an event loop."""

    def __init__(self) -> None:
        self.holder: object = None  # whoever computes now
        self._loop = asyncio.get_running_loop()
        self._now = 0.0
        self._events: list[tuple[float, int, Event]] = []
        self._order = itertools.count()
        self._origin: float | None = self._loop.time()  # None once a host has joined
        self._real_time = Alarm(self._loop)
        self._answer: Callable[[tuple[float, int]], None] | None = None
        self._host_turn = Event(None, ())
        self._for_host = 0

    def time(self) -> float:
        return self._now

    def call_at(self, when: float, action: Callable[..., object], *arguments: Any) -> Event:
        event = Event(action, arguments)
        heapq.heappush(self._events, (max(when, self._now), next(self._order), event))
        if self._origin is not None and self.holder is None:
            self._loop.call_soon(self._run)
        return event

    def call_later(self, delay: float, action: Callable[..., object], *arguments: Any) -> Event:
        return self.call_at(self._now + delay, action, *arguments)

    def next_time(self) -> float:
        while self._events and not self._events[0][2].action:
            heapq.heappop(self._events)
        return self._events[0][0] if self._events else math.inf

    def release(self) -> None:
        self.holder = None
        self._run()

    def wait(self, seconds: float, answer: Callable[[tuple[float, int]], None]) -> None:
        """The host's wait. It ends early when a port has output; `answer` gets the time and those bytes."""
        self._origin, self._answer, self._for_host = None, answer, 0
        self._host_turn = self.call_later(seconds, self._wake_host)
        self._run()

    def reached_host(self, count: int) -> None:
        self._for_host += count
        if count:
            self._wake_host()

    def _wake_host(self) -> None:
        self._host_turn.cancel()
        if answer := self._answer:
            self._answer = None
            answer((self._now, self._for_host))

    def _run(self) -> None:
        while self.holder is None and (when := self.next_time()) < math.inf:
            if self._origin is None:
                if not self._answer:
                    return
            elif self._origin + when > self._loop.time():
                self._real_time.set(self._origin + when - self._loop.time(), self._run)
                return
            self._now, _, event = heapq.heappop(self._events)
            assert event.action
            event.action(*event.arguments)


Clock = Timeline | asyncio.AbstractEventLoop


class Alarm:
    """Holds one call for later. Setting it again calls off the last."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.call: Event | asyncio.TimerHandle | None = None  # until it is cancelled, even once it is made

    def set(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        self.cancel()
        self.call = self._clock.call_later(seconds, action, *arguments)

    def cancel(self) -> None:
        if self.call:
            self.call.cancel()
        self.call = None
