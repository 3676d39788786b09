"""What a message from one board to another costs, by radio or by wire."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from espflock.cluster import speeds
from espflock.devices.profiles import Profile
from flockcore import frames, messages

_ACKS_A_FRAME = 1 / 4


@dataclass
class Traffic:
    """Seconds that a token keeps each part of the cluster busy."""

    processors: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by board
    media: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by name, for people


class Link(Protocol):
    @property
    def ordered(self) -> bool:
        """True if boards stand in a fixed order, which a pipeline should follow."""

    @property
    def frame_seconds(self) -> float:
        """Processor time at each end."""

    def carry(self, body: int, source: int, target: int, traffic: Traffic) -> None:
        """Adds the cost of one message."""


def frame_count(body: int) -> float:
    """With its share of acknowledgements."""
    return math.ceil((messages.BODY + body) / (frames.MAX_FRAME - frames.HEADER)) * (1 + _ACKS_A_FRAME)


def _size(body: int, wrapping: int) -> float:
    return messages.BODY + body + frame_count(body) * (frames.HEADER + wrapping)


@dataclass(frozen=True)
class Radio:
    profiles: Sequence[Profile]
    fast: bool = True  # False: the default rate
    ordered = False
    frame_seconds = speeds.RADIO_FRAME_S

    def carry(self, body: int, source: int, target: int, traffic: Traffic) -> None:
        for board in (source, target):
            traffic.processors[board] += frame_count(body) * self.frame_seconds
        speed = (
            speeds.radio_bytes_per_s(self.profiles[source]) if self.fast else speeds.RADIO_SLOW_BYTES_PER_S
        )
        traffic.media["the radio"] += _size(body, wrapping=15) / speed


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

    def carry(self, body: int, source: int, target: int, traffic: Traffic) -> None:
        path = self.path(source, target)
        assert path
        for start, end in itertools.pairwise(path):
            for board in (start, end):
                traffic.processors[board] += frame_count(body) * self.frame_seconds
            seconds = _size(body, wrapping=7) * speeds.BITS_A_BYTE / self.baud
            traffic.media[f"the wire from board {start} to {end}"] += seconds
