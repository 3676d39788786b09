"""What a message from one board to another costs, by radio or by wire."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from espflock.devices import speeds
from espflock.devices.profiles import Profile
from flockcore import delivery, frames, wire

_RADIO_WRAPPING = 15  # bytes around a frame
SHORT_ROOM, _LONG_ROOM = frames.MAX_FRAME - frames.HEADER, frames.LONG_FRAME - frames.HEADER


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
        """Processor time at each end, for a short frame."""

    @property
    def byte_seconds(self) -> float:
        """More of it, for each byte beyond a short frame."""

    def room(self, source: int, target: int) -> int:
        """The most bytes of a message in one frame."""

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        """Adds the cost of one message. An acknowledgement has the size 0."""

    def broadcast(self, size: int, traffic: Traffic) -> None:
        """Adds the cost of one short message from every board to all others."""


def frame_count(size: int, room: int = SHORT_ROOM) -> int:
    return max(math.ceil(size / room), 1)


def acknowledgements(size: int, room: int) -> float:
    """For each of a stream of such messages."""
    is_long = min(size, room) > SHORT_ROOM
    return frame_count(size, room) / (delivery.LONG_ACK_EVERY if is_long else delivery.ACK_EVERY)


def with_psram(profiles: Sequence[Profile]) -> frozenset[int]:
    """The boards that should take long frames."""
    return frozenset(board for board, profile in enumerate(profiles) if profile.psram)


def seconds_at_an_end(link: Link, size: int, room: int) -> float:
    """Of a processor, for a message without its acknowledgements."""
    whole, rest = divmod(size, room)
    beyond = whole * (room - SHORT_ROOM) + max(rest - SHORT_ROOM, 0)
    return frame_count(size, room) * link.frame_seconds + beyond * link.byte_seconds


@dataclass(frozen=True)
class Radio:
    profiles: Sequence[Profile]
    fast: bool = True  # False: the default rate
    long: Collection[int] | None = None  # the boards that take long frames, if they have said so
    ordered = False
    frame_seconds = speeds.RADIO_FRAME_S
    byte_seconds = speeds.LONG_RADIO_BYTE_S

    def room(self, source: int, target: int) -> int:
        long = with_psram(self.profiles) if self.long is None else self.long
        return _LONG_ROOM if self.fast and source in long and target in long else SHORT_ROOM

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        self._send(size, self.room(source, target), (source, target), traffic)

    def broadcast(self, size: int, traffic: Traffic) -> None:
        boards = range(len(self.profiles))
        for _ in boards:
            self._send(size, SHORT_ROOM, boards, traffic)

    def _send(self, size: int, room: int, busy: Collection[int], traffic: Traffic) -> None:
        count = frame_count(size, room)
        for board in busy:
            traffic.processors[board] += seconds_at_an_end(self, size, room)
        name, megabits = ("the radio", 24) if self.fast else ("the radio at its default rate", 1)
        traffic.media[name] += count * speeds.air_seconds(
            size / count + frames.HEADER + _RADIO_WRAPPING, megabits
        )


@dataclass(frozen=True)
class Wires:
    connections: Collection[tuple[int, int]]  # from board, to board
    baud: int
    long: Collection[int] = ()  # the boards that take long frames
    ordered = True
    frame_seconds = speeds.WIRE_FRAME_S
    byte_seconds = speeds.LONG_WIRE_BYTE_S

    def room(self, source: int, target: int) -> int:
        return self._room_along(self.path(source, target) or [source, target])

    def _room_along(self, path: Sequence[int]) -> int:
        is_long = self.baud >= wire.FAST_BAUD and all(board in self.long for board in path)
        return _LONG_ROOM if is_long else SHORT_ROOM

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
        room = self._room_along(path)
        for start, end in itertools.pairwise(path):
            self._send(size, room, start, end, traffic)

    def broadcast(self, size: int, traffic: Traffic) -> None:
        """Each board passes on what it hears, so every wire carries every board's."""
        once = Traffic()
        for start, end in self.connections:
            self._send(size, SHORT_ROOM, start, end, once)
        traffic.add(once, len(once.processors))

    def _send(self, size: int, room: int, start: int, end: int, traffic: Traffic) -> None:
        count = frame_count(size, room)
        for board in (start, end):
            traffic.processors[board] += seconds_at_an_end(self, size, room)
        seconds = speeds.wire_seconds(size + count * (frames.HEADER + wire.WRAPPING), self.baud)
        traffic.media[f"the wire from board {start} to {end}"] += seconds
