"""Reads what `board/recorder.py` wrote into steps that can be replayed anywhere."""

import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from espflock.bench.program import SEQUENCER, Memory, Pointer

_GAP = 64  # bytes between buffers, in which a stray write shows
_FILLER = 0xA5
_ARGUMENT_BYTES = slice(12, 44)  # of the sequencer's words, in which only raw calls pass their arguments


@dataclass
class Run:
    """Calls of the sequencer between which Python writes to no buffer."""

    writes: dict[int, int]  # the bytes that it wrote before them, by offset
    states: list[int] = field(default_factory=list)  # that each returned


@dataclass(frozen=True)
class Step:
    """One token, one on its way back, or a window's update."""

    name: str
    before: Memory
    words: Pointer  # the sequencer's
    objects: list[Pointer | str | None]  # and its buffers and kernels
    runs: list[Run]
    kernels: list[str]  # that it called
    after: Memory
    scratch: NDArray[np.bool_]  # bytes that each tier uses in its own way

    @property
    def calls(self) -> list[str]:
        """Those of the kernels, and then those of the sequencer."""
        return self.kernels + [SEQUENCER for run in self.runs for _ in run.states]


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
    (_, name, words, objects), *events = events
    layout = _Layout((e[1], e[2]) for e in events if e[0] == "before")
    before = np.full(layout.size, _FILLER, np.uint8)
    now, known, scratch = before.copy(), np.zeros(layout.size, bool), np.zeros(layout.size, bool)
    scratch[layout.span(*words)][_ARGUMENT_BYTES] = True
    runs, kernels = [Run({})], []
    for kind, *details in events:
        if kind == "kernel":
            kernels += details
        elif kind == "scratch":
            scratch[layout.span(*details[0])] = True
        elif kind == "call":
            runs[-1].states += details
        else:
            address, size, contents = details
            span = layout.span(address, size)
            if kind == "before":
                np.copyto(before[span], contents, where=~known[span])
                written = np.flatnonzero(known[span] & (now[span] != contents))
                if written.size and runs[-1].states:
                    runs.append(Run({}))
                runs[-1].writes.update((span.start + int(at), int(contents[at])) for at in written)
                known[span] = True
            now[span] = contents
    placed = [Pointer(layout.span(*each).start) if isinstance(each, list) else each for each in objects]
    return Step(name, before, Pointer(layout.span(*words).start), placed, runs, kernels, now, scratch)
