"""Executes a firmware module's viper functions as Xtensa or RV32 machine code under qemu-user."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.bench.elf import PAGE, Segment
from espflock.bench.program import MEMORY, Call, Memory, Program
from espflock.bench.qemu import EmulationError
from espflock.bench.runtime import TARGETS

ARCHITECTURES = tuple(TARGETS)
Argument = int | np.integer[Any] | bytes | bytearray | memoryview | NDArray[Any]

_GUARD = 0xA5
_GUARD_BYTES = 4096  # At least this many lie on each side of a buffer.
_UNMAPPED_BYTES = 1 << 20  # Between segments, so that a wild access does not land in a neighbour.
_ALIGNMENT = 16  # A buffer keeps its address modulo this, so a misaligned view stays misaligned.


class EmulatedModule(Program):
    """The module's ordinary code is compiled but never run, so a function may use no global.

    An argument is an integer or a contiguous buffer. Buffers are updated in place, and those that overlap
    on the PC overlap in the call. EmulationError reports a call into the runtime, a wild access, an
    unaligned one on Xtensa, or a write outside the buffers. A read just outside them is not noticed.
    """

    def __init__(self, source_path: Path | str, architecture: str, tier: str = "viper") -> None:
        super().__init__(architecture)
        self.add_module(Path(source_path), tier)
        self.names = tuple(self.kernels)

    def call(self, name: str, *arguments: Argument) -> int:
        """The function's return value as a signed word; 0 if it returns nothing."""
        return self._run(name, arguments, counted=False)[0]

    def count(self, name: str, *arguments: Argument) -> tuple[int, int]:
        """The return value, and the instructions executed.

        Those are the function's own, and `runtime.DIVISION_INSTRUCTIONS` for each `//` and `%`. What the
        interpreter does to call it and to convert its arguments is left out.
        """
        return self._run(name, arguments, counted=True)

    def _run(self, name: str, arguments: tuple[Argument, ...], counted: bool) -> tuple[int, int]:
        words = {i: int(a) for i, a in enumerate(arguments) if isinstance(a, int | np.integer)}
        views = {i: np.frombuffer(a, np.uint8) for i, a in enumerate(arguments) if i not in words}  # type: ignore[arg-type]
        segments, address = [], MEMORY
        for group in _overlapping(views):
            segments.append(segment := _GuardedSegment(address, group))
            words |= {position: address + span.start for position, span in segment.spans.items()}
            address += len(segment.data) + _UNMAPPED_BYTES
        call = Call(name, tuple(words[position] for position in sorted(words)))
        try:
            [result], remaining, counts = self._execute([call], segments, counted)
            contents: dict[int, Memory] = {}
            for segment in segments:
                after, remaining = np.split(remaining, [len(segment.data)])
                contents |= segment.written(after)
        except EmulationError as error:
            raise EmulationError(f"{name} on {self.architecture} {error}") from None
        for position in contents:  # only now, so that a call that failed changes no buffer
            views[position][:] = contents[position]
        return result, sum(counts)


def _overlapping(views: dict[int, Memory]) -> list[dict[int, Memory]]:
    groups: list[dict[int, Memory]] = []
    end = 0
    for position, view in sorted(views.items(), key=lambda item: item[1].ctypes.data):
        if view.ctypes.data >= end:
            groups.append({})
        groups[-1][position] = view
        end = max(end, view.ctypes.data + view.size)
    return groups


class _GuardedSegment(Segment):
    """Buffers that overlap as they do on the PC, between guards. Their keys are the arguments' positions."""

    def __init__(self, address: int, views: dict[int, Memory]) -> None:
        origin = min(view.ctypes.data for view in views.values()) // _ALIGNMENT * _ALIGNMENT - _GUARD_BYTES
        starts = {position: view.ctypes.data - origin for position, view in views.items()}
        self.spans = {at: slice(start, start + views[at].size) for at, start in starts.items()}
        self._outputs = [position for position, view in views.items() if view.flags.writeable]
        size = max(span.stop for span in self.spans.values()) + _GUARD_BYTES
        super().__init__(address, writable=True, data=bytearray([_GUARD]) * (size + -size % PAGE))
        for position, span in self.spans.items():
            self.data[span] = views[position].data

    def written(self, after: Memory) -> dict[int, Memory]:
        """What the writable buffers hold `after` a call, which must have changed nothing else."""
        stray = after != np.frombuffer(self.data, np.uint8)
        for position in self._outputs:
            stray[self.spans[position]] = False
        if stray.any():
            raise EmulationError(self._describe_write(int(stray.argmax())))
        return {position: after[self.spans[position]] for position in self._outputs}

    def _describe_write(self, offset: int) -> str:
        distances = {at: max(span.start - offset, offset - span.stop + 1) for at, span in self.spans.items()}
        span = self.spans[nearest := min(distances, key=distances.__getitem__)]
        reason = "is read-only" if span.start <= offset < span.stop else f"has {span.stop - span.start} bytes"
        return f"wrote byte {offset - span.start} of argument {nearest}, which {reason}"
