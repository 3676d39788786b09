"""Carries a call's buffers into the emulated machine and back, and finds writes outside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.bench.elf import PAGE, Segment
from espflock.bench.qemu import EmulationError

Argument = int | np.integer[Any] | bytes | bytearray | memoryview | NDArray[Any]

_GUARD = 0xA5
_GUARD_BYTES = 4096  # At least this many lie on each side of a buffer.
_UNMAPPED_BYTES = 1 << 20  # Between segments, so that a wild access does not land in a neighbour.
_ALIGNMENT = 16  # A buffer keeps its address modulo this, so a misaligned view stays misaligned.


@dataclass
class _Buffer:
    position: int  # Among the arguments.
    view: NDArray[np.uint8]
    span: slice  # Within its segment.


class GuardedMemory:
    """Each buffer gets a segment of its own; buffers that overlap on the PC share one, and overlap there."""

    def __init__(self, arguments: Sequence[Argument], address: int) -> None:
        words = {i: int(a) for i, a in enumerate(arguments) if isinstance(a, int | np.integer)}
        views = {i: _bytes_of(a) for i, a in enumerate(arguments) if not isinstance(a, int | np.integer)}
        self.segments: list[Segment] = []
        self._buffers: list[list[_Buffer]] = []
        for group in _overlapping(views):
            buffers = _place(group)
            size = max(buffer.span.stop for buffer in buffers) + _GUARD_BYTES
            data = bytearray([_GUARD]) * (size + -size % PAGE)
            for buffer in buffers:
                data[buffer.span] = buffer.view.data
                words[buffer.position] = address + buffer.span.start
            self.segments.append(Segment(address, writable=True, data=data))
            self._buffers.append(buffers)
            address += len(data) + _UNMAPPED_BYTES
        self.words = [words[position] for position in range(len(arguments))]

    def copy_back(self, dump: bytes) -> None:
        """`dump` is all segments after the call. If one was damaged, no buffer is changed."""
        remaining = np.frombuffer(dump, np.uint8)
        updates = []
        for segment, buffers in zip(self.segments, self._buffers, strict=True):
            after, remaining = np.split(remaining, [len(segment.data)])
            stray = after != np.frombuffer(segment.data, np.uint8)
            for buffer in buffers:
                if buffer.view.flags.writeable:
                    stray[buffer.span] = False
                    updates.append((buffer.view, after[buffer.span]))
            if stray.any():
                raise EmulationError(_describe_write(int(stray.argmax()), buffers))
        for view, contents in updates:
            view[:] = contents


def _bytes_of(buffer: bytes | bytearray | memoryview | NDArray[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(buffer, np.uint8)


def _overlapping(views: dict[int, NDArray[np.uint8]]) -> list[dict[int, NDArray[np.uint8]]]:
    groups: list[dict[int, NDArray[np.uint8]]] = []
    end = 0
    for position, view in sorted(views.items(), key=lambda item: item[1].ctypes.data):
        if view.ctypes.data >= end:
            groups.append({})
        groups[-1][position] = view
        end = max(end, view.ctypes.data + view.size)
    return groups


def _place(group: dict[int, NDArray[np.uint8]]) -> list[_Buffer]:
    origin = min(view.ctypes.data for view in group.values()) // _ALIGNMENT * _ALIGNMENT - _GUARD_BYTES
    starts = {position: view.ctypes.data - origin for position, view in group.items()}
    return [_Buffer(i, view, slice(starts[i], starts[i] + view.size)) for i, view in group.items()]


def _describe_write(offset: int, buffers: list[_Buffer]) -> str:
    nearest = min(buffers, key=lambda buffer: max(buffer.span.start - offset, offset - buffer.span.stop + 1))
    byte, size = offset - nearest.span.start, nearest.view.size
    reason = "is read-only" if 0 <= byte < size else f"has {size} bytes"
    return f"wrote byte {byte} of argument {nearest.position}, which {reason}"
