"""Reads what `board/recorder.py` wrote into steps that can be replayed anywhere."""

import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from espflock.bench.program import Call, Memory, Pointer

_GAP = 64  # bytes between buffers, in which a stray write shows
_FILLER = 0xA5


@dataclass
class Run:
    """Calls between which Python writes to no buffer."""

    writes: dict[int, int]  # the bytes that it wrote before them, by offset
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """One token, one on its way back, or a window's update."""

    name: str
    before: Memory
    runs: list[Run]
    results: list[int]  # of each call
    after: Memory
    scratch: NDArray[np.bool_]  # bytes of the working vectors, which each tier uses in its own way

    @property
    def calls(self) -> list[Call]:
        return [call for run in self.runs for call in run.calls]


class _Layout:
    """Packs the board's buffers together. They keep their overlaps and their alignment to 16 bytes."""

    def __init__(self, places: Iterable[tuple[int, int]]) -> None:
        self._addresses: list[int] = []
        self._moves: list[int] = []
        end = move = 0
        for address, size in sorted(places):
            if address >= end:
                move = (end + move + _GAP - address) // 16 * 16
                self._addresses.append(address)
                self._moves.append(move)
            end = max(end, address + size)
        self.size = end + move + _GAP

    def span(self, address: int, size: int) -> slice:
        start = address + self._moves[bisect.bisect(self._addresses, address) - 1]
        return slice(start, start + size)


def read_steps(file: BinaryIO) -> list[Step]:
    steps: list[list[list[Any]]] = []  # the events of each
    for event in map(json.loads, file):
        if event[0] == "step":
            steps.append([])
        elif event[0] in ("before", "after"):
            event.append(np.frombuffer(file.read(event[2]), np.uint8))
        steps[-1].append(event)
    return [_step(events) for events in steps]


def _step(events: list[list[Any]]) -> Step:
    (_, name, working), *events = events
    layout = _Layout([*map(tuple, working), *((e[1], e[2]) for e in events if e[0] == "before")])
    before = np.full(layout.size, _FILLER, np.uint8)
    now, known, scratch = before.copy(), np.zeros(layout.size, bool), np.zeros(layout.size, bool)
    for place in working:
        scratch[layout.span(*place)] = True
    runs, results = [Run({})], []
    for kind, *details in events:
        if kind == "call":
            kernel, arguments, result = details
            words = (a if isinstance(a, int) else Pointer(layout.span(*a).start) for a in arguments)
            runs[-1].calls.append(Call(kernel, tuple(words)))
            results.append(result)
            continue
        address, size, contents = details
        span = layout.span(address, size)
        if kind == "before":
            np.copyto(before[span], contents, where=~known[span])
            written = np.flatnonzero(known[span] & (now[span] != contents))
            if written.size and runs[-1].calls:
                runs.append(Run({}))
            runs[-1].writes.update((span.start + int(at), int(contents[at])) for at in written)
            known[span] = True
        now[span] = contents
    return Step(name, before, runs, results, now, scratch)
