"""Which window is trained on when, and at what rate. Both follow from the seed alone."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.modes.interface import Window

_FULL_WINDOW = 64
_HELD_OUT_SHARE = 10  # one line in this many
_MAX_HELD_OUT_TOKENS = 2048  # enough to show the change, and scored twice on the boards


@dataclass(frozen=True)
class Step:
    window: Window
    rate: float


def targets(windows: Sequence[Window]) -> int:
    return sum(len(window) - 1 for window in windows)


def shuffled(count: int, *seed: object) -> list[int]:
    """By hash, since no library promises the same order in its next release."""
    return sorted(range(count), key=lambda index: hashlib.sha256(repr((*seed, index)).encode()).digest())


def hold_out(windows: Sequence[Window], start: int, seed: int) -> tuple[list[Window], list[Window]]:
    """Training and held-out windows. Lines stay whole, unless the text has only one."""
    lines: list[list[int]] = []
    for index, window in enumerate(windows):
        if window[0] == start:
            lines.append([])
        lines[-1].append(index)
    if len(lines) == 1:
        lines = [[index] for index in lines[0]]
    count = max(len(lines) // _HELD_OUT_SHARE, 1) if len(lines) > 1 else 0
    held: list[int] = []
    room = _MAX_HELD_OUT_TOKENS
    for index in (index for line in shuffled(len(lines), "held out", seed)[:count] for index in lines[line]):
        if room > 0:
            held.append(index)
            room -= len(windows[index]) - 1
    kept = sorted(set(range(len(windows))) - set(held))
    return [windows[index] for index in kept], [windows[index] for index in sorted(held)]


def steps(windows: Sequence[Window], tokens: int, rate: float, seed: int) -> Iterator[Step]:
    """Shuffled passes until exactly `tokens` targets are done. The rate falls in a line to zero."""
    done = 0
    for epoch in itertools.count():
        for index in shuffled(len(windows), "epoch", epoch, seed):
            window = windows[index][: tokens - done + 1]
            # An update has the same size however few tokens are behind it, so a short window steps less far.
            weight = math.sqrt(min(len(window) - 1, _FULL_WINDOW) / _FULL_WINDOW)
            yield Step(window, rate * weight * (1 - done / tokens))
            done += len(window) - 1
            if done == tokens:
                return
