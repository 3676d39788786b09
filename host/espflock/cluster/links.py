"""What a message from one board to another costs, by radio or by wire."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from espflock.devices import speeds
from espflock.devices.profiles import Profile
from flockcore import frames

_RADIO_WRAPPING = 15  # bytes around a frame
_WIRE_WRAPPING = 7


@dataclass
class Traffic:
    """Seconds for which something keeps each part of the cluster busy."""

    processors: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by board
    media: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by name, for people

    def add(self, other: "Traffic", times: float) -> None:
        for board, seconds in other.processors.items():
            self.processors[board] += times * seconds
        for medium, seconds in other.media.items():
            self.media[medium] += times * seconds

    def by_name(self) -> dict[str, float]:
        return {f"board {board}'s processor": time for board, time in self.processors.items()} | self.media


class Link(Protocol):
    @property
    def ordered(self) -> bool:
        """True if boards stand in a fixed order, which a pipeline should follow."""

    @property
    def frame_seconds(self) -> float:
        """Processor time at each end."""

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        """Adds the cost of one message. An acknowledgement has the size 0."""

    def broadcast(self, size: int, traffic: Traffic) -> None:
        """Adds the cost of one short message from every board to all others."""


def frame_count(size: int) -> int:
    return max(math.ceil(size / (frames.MAX_FRAME - frames.HEADER)), 1)


@dataclass(frozen=True)
class Radio:
    profiles: Sequence[Profile]
    fast: bool = True  # False: the default rate
    ordered = False
    frame_seconds = speeds.RADIO_FRAME_S

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        self._send(size, (source, target), traffic)

    def broadcast(self, size: int, traffic: Traffic) -> None:
        boards = range(len(self.profiles))
        for _ in boards:
            self._send(size, boards, traffic)

    def _send(self, size: int, busy: Collection[int], traffic: Traffic) -> None:
        count = frame_count(size)
        for board in busy:
            traffic.processors[board] += count * self.frame_seconds
        name, megabits = ("the radio", 24) if self.fast else ("the radio at its default rate", 1)
        traffic.media[name] += count * speeds.air_seconds(
            size / count + frames.HEADER + _RADIO_WRAPPING, megabits
        )


@dataclass(frozen=True)
class Wires:
    connections: Collection[tuple[int, int]]  # from board, to board
    baud: int
    ordered = True
    frame_seconds = speeds.WIRE_FRAME_S

    def path(self, source: int, target: int) -> list[int] | None:
        paths = deque([[source]])
        seen = {source}
        while paths:
            path = paths.popleft()
            if path[-1] == target:
                return path
            onward = sorted({end for start, end in self.connections if start == path[-1]} - seen)
            seen.update(onward)
            paths.extend([*path, board] for board in onward)
        return None

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        path = self.path(source, target)
        assert path
        for start, end in itertools.pairwise(path):
            self._send(size, start, end, traffic)

    def broadcast(self, size: int, traffic: Traffic) -> None:
        """Each board passes on what it hears, so every wire carries every board's."""
        once = Traffic()
        for start, end in self.connections:
            self._send(size, start, end, once)
        traffic.add(once, len(once.processors))

    def _send(self, size: int, start: int, end: int, traffic: Traffic) -> None:
        count = frame_count(size)
        for board in (start, end):
            traffic.processors[board] += count * self.frame_seconds
        seconds = speeds.wire_seconds(size + count * (frames.HEADER + _WIRE_WRAPPING), self.baud)
        traffic.media[f"the wire from board {start} to {end}"] += seconds
