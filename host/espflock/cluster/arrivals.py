"""What the consoles' threads have read, and the host's clock."""

import contextlib
import queue
import time
from collections.abc import Callable, Collection

from espflock.devices.console import Arrival, Console

_TURN_S = 0.01  # short, since Ctrl-C does not end a wait on Windows
_LONGEST_TURN_MS = 100
_READER_PATIENCE_S = 5  # for bytes that a port lost

# Lets paced boards run for some seconds, or until a port has output. Gives their time, and those bytes.
PacedWait = Callable[[float], tuple[float, int]]


class Arrivals:
    def __init__(self, paced_wait: PacedWait | None = None) -> None:
        self.now = 0  # ms. It stands still while the caller is away, so that no board seems silent then.
        self._paced_wait = paced_wait
        self._paced_seconds = paced_wait(0)[0] if paced_wait else 0.0
        self._clock = int(1000 * self.seconds())
        self._queue: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self.put = self._queue.put

    def seconds(self) -> float:
        """For rates: the boards' time if they are paced, and otherwise the PC's."""
        return self._paced_seconds if self._paced_wait else time.perf_counter()

    def take(self, consoles: Collection[Console] = ()) -> list[Arrival]:
        """Waits a moment for the first."""
        arrivals = []
        if self._paced_wait:
            self._let_boards_run(self._paced_wait, consoles)
        with contextlib.suppress(queue.Empty):
            arrivals.append(self._queue.get(block=not self._paced_wait, timeout=_TURN_S))
            arrivals += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        clock = int(1000 * self.seconds())
        self.now += min(clock - self._clock, _LONGEST_TURN_MS)
        self._clock = clock
        return arrivals

    def _let_boards_run(self, wait: PacedWait, consoles: Collection[Console]) -> None:
        """Their time then stands still until the threads have handed on all that they wrote."""

        def received() -> int:
            return sum(console.bytes_received for console in consoles)

        before = received()
        self._paced_seconds, written = wait(_TURN_S)
        deadline = time.monotonic() + _READER_PATIENCE_S
        while received() - before < written and time.monotonic() < deadline:
            time.sleep(1e-4)
