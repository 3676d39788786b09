"""What the consoles' threads have read, and the host's clock."""

import contextlib
import queue
import time

from espflock.devices.console import Arrival

_TURN_S = 0.01  # short, since Ctrl-C does not end a wait on Windows
_LONGEST_TURN_MS = 100


class Arrivals:
    def __init__(self) -> None:
        self.now = 0  # ms. It stands still while the caller is away, so that no board seems silent then.
        self._clock = time.monotonic_ns() // 1_000_000
        self._queue: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self.put = self._queue.put

    def take(self) -> list[Arrival]:
        """Waits a moment for the first."""
        arrivals = []
        with contextlib.suppress(queue.Empty):
            arrivals.append(self._queue.get(timeout=_TURN_S))
            arrivals += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        clock = time.monotonic_ns() // 1_000_000
        self.now += min(clock - self._clock, _LONGEST_TURN_MS)
        self._clock = clock
        return arrivals
