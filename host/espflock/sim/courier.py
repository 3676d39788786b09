"""Frames that pass through the pool: those of paced boards, and any that may come late or twice."""

import contextlib
import os
import random
import struct
from collections.abc import Callable

from espflock.sim.faults import Faults
from espflock.sim.medium import Medium
from espflock.sim.timeline import Clock, Line

_TARGET = struct.Struct("<i")  # a wire's descriptor, or -1 - a station
_STRAGGLING_S = 0.05  # the most by which a copy or a reordered frame is late


class Courier:
    def __init__(self, medium: Medium, faults: Faults, clock: Clock) -> None:
        self.on_arrival: dict[int, Callable[[], None]] = {}  # by target
        self.medium, self._faults, self.clock = medium, faults, clock
        self.air = Line()  # paced boards take turns on it
        self._inboxes: dict[int, int] = {}
        self._rng = random.Random(faults.seed)

    def post(self, record: bytes) -> None:
        """Takes the body of a delivery record; see board/clock.py."""
        [target], data = _TARGET.unpack_from(record), record[_TARGET.size :]
        faults, rng = self._faults, self._rng
        delay = faults.delay / 1000
        delays = [delay + rng.uniform(0, _STRAGGLING_S) * (rng.random() < faults.reorder)]
        if rng.random() < faults.duplicate:
            delays.append(delay + rng.uniform(0, _STRAGGLING_S))
        for seconds in delays:
            if seconds:
                self.clock.call_later(seconds, self._deliver, target, data)
            else:
                self._deliver(target, data)

    def _deliver(self, target: int, data: bytes) -> None:
        if target < 0 and target not in self._inboxes:
            self._inboxes[target] = self.medium.open_inbox(-1 - target)
        with contextlib.suppress(BlockingIOError):  # nobody has read it for long
            os.write(self._inboxes.get(target, target), data)
        if target in self.on_arrival:
            self.on_arrival[target]()
