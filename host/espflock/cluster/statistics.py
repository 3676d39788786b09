"""What the links have carried. Totals outlast a board's restart and its death; samples are bounded."""

import functools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any

from espflock.devices.console import Console
from espflock.devices.names import given_name
from flockcore.membership import Heartbeat

_COUNTERS = ("frames_sent", "bytes_sent", "frames_received", "bytes_received", "resends", "damaged")
_SAMPLE_MS = 1000
_SAMPLES_KEPT = 1024


class Statistics:
    def __init__(self) -> None:
        self.sampling = True
        self.samples: deque[dict[str, Any]] = deque(maxlen=_SAMPLES_KEPT)
        self._links: dict[bytes, Counter[str]] = {}
        self._latest: dict[bytes, tuple[int, dict[str, int]]] = {}  # the boot count, and the counters
        self._sampled_at = 0
        self._name_of = functools.cache(given_name)

    def hear(self, heartbeat: Heartbeat) -> None:
        """Counting begins at a board's first heartbeat."""
        counters = {name: getattr(heartbeat, name) for name in _COUNTERS}
        boots, before = self._latest.get(heartbeat.mac, (heartbeat.boots, counters))
        totals = self._links.setdefault(heartbeat.mac, Counter())
        for name, value in counters.items():
            began_again = boots != heartbeat.boots or value < before[name]
            totals[name] += value if began_again else value - before[name]
        self._latest[heartbeat.mac] = (heartbeat.boots, counters)

    def sample(self, now: int, heartbeats: Sequence[Heartbeat]) -> None:
        if self.sampling and now - self._sampled_at >= _SAMPLE_MS:
            self._sampled_at = now
            boards = {
                beat.mac.hex(":"): {
                    "load": round(beat.load / 255, 2),
                    "free": beat.free,
                    "tokens": beat.tokens,
                }
                for beat in heartbeats
            }
            self.samples.append({"at_s": now / 1000, "boards": boards})

    def links(self, consoles: Iterable[Console]) -> list[dict[str, Any]]:
        """A board's radio or wires as the board counts them, and a console as the PC does."""
        rows = [
            {"link": "boards", "at": mac.hex(":"), "name": self._name_of(mac)}
            | {name: totals[name] for name in _COUNTERS}
            for mac, totals in self._links.items()
        ]
        return rows + [
            {"link": "console", "at": console.port} | {name: getattr(console, name) for name in _COUNTERS}
            for console in consoles
        ]
