"""Turns files into stages, of any kind. Only this module knows their format, so neither stays in the heap."""

import gc
import os
import struct

from flockcore import const, formats
from flockcore.adapters import ADAPTER_START, masters_of

if False:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from flock.stages.chunk import Stage
    from flock.stages.factor import Factor
    from flock.stages.limits import Limits
    from flock.stages.matrix import Matrix
    from flockcore.formats import Buffer

    S = TypeVar("S", bound=Stage)

_LOWEST = const(-0x100000)  # below any exponent


def ceil_log2(count: int) -> int:
    return len(bin(count - 1)) - 2 if count > 1 else 0


def input_bits(terms: int) -> int:
    return min(14, 23 - ceil_log2(terms))  # 127 * 2**23 < 2**30, which leaves the top bit for the adapter


def _side_by_side(sizes: "tuple[int, ...]") -> "list[Buffer]":
    """The heap rounds each allocation up to 16 bytes. Each buffer runs on to the end of all."""
    whole = memoryview(bytearray(sum(sizes)))
    return [whole[sum(sizes[:at]) :] for at in range(len(sizes))]


class Reader(formats.Reader):
    """What a stage reads itself from: its file, and the `blobs` of its adapter."""

    def __init__(self, file: "Any", pause: "Callable[[], object]", *rest: "Any") -> None:
        self.pause, self.file = pause, file
        self.path = ""
        super().__init__(file.readinto)
        self.limits, self.blobs = rest or (None, None)
        self.factors: list[Factor] = []
        self.shapes: list[tuple[int, int]] = []  # of the matrices that may have an adapter

    def take(self, size: int) -> bytearray:
        self.pause()
        return super().take(size)

    def begin(self, kind: "type[S]") -> "S":
        """Unless its kind says otherwise, a stage takes and gives a packed `dim`."""
        stage: S = self.limits.new(kind)
        stage.chunk, stage.dim, stage.inner = self.limits.chunk, self.header.dim, self.header.inner
        stage.in_bytes = stage.out_bytes = 2 * stage.dim + 2
        self.limits.latest[self.header.kind] = stage
        return stage

    def shared(self, use: object, size: int) -> bytearray:
        if (use, size) not in self.limits.shared:
            self.limits.shared[use, size] = bytearray(size)
        buffer: bytearray = self.limits.shared[use, size]
        return buffer

    def saved(self, *sizes: int) -> "Any":
        """Buffers of these sizes for each token's `place`. Only training needs them to outlast a stage."""
        limits = self.limits
        if limits.training or sizes not in limits.shared:
            rows = []
            for place in range(limits.slots * limits.kept or limits.length):
                if place & 63 == 63:
                    self.pause()
                rows.append(limits.sequencer.value(limits.add(_side_by_side(sizes))))
            limits.shared[sizes] = limits.sequencer.value(limits.add(rows))
        return limits.shared[sizes]

    def matrix(
        self, rows: int, columns: int, factors: "tuple[Factor, ...]" = (), is_int8: bool = False
    ) -> "Matrix":
        bits = 0 if is_int8 else self.header.bits
        matrix: Matrix = self.limits.kinds[0].read(self) if bits else self.limits.new(self.limits.matrix)
        if factors:
            matrix.a, matrix.b = factors
        matrix.rows, matrix.columns, matrix.width = rows, columns, formats.padded(columns)
        matrix.piece_rows = size = formats.piece_rows(columns, self.limits.roomy)
        matrix.bits, matrix.gradient_bits = input_bits(columns), input_bits(rows)
        matrix.exponent = struct.unpack("<h", self.take(2))[0] + 8  # products use scale / 256
        matrix.scales = self.take(rows)
        row = matrix.width * (2 * bits + 1 if bits else 16) // 16  # bytes
        self.store(matrix, formats.padded(rows) * row, size * row)
        return matrix

    def store(self, matrix: "Matrix", total: int, size: int) -> None:
        """For so many bytes, in pieces of that size. Those that the heap does not take stay on flash."""
        limits, held = self.limits, []
        while total and limits.held:
            limits.held -= 1
            held.append(self.take(min(size, total)))
            total -= len(held[-1])
        matrix.pieces = held
        if not total:
            return
        if len(limits.piece) < min(size, total):
            limits.piece = bytearray(min(size, total))
        start, crc = self.file.tell(), self.crc
        for at in range(0, total, size):
            self.pause()
            self.fill(memoryview(limits.piece)[: min(size, total - at)])
        limits.stored.append((matrix, self.path, start, start + total, size, crc, self.crc))

    def columns(self, rows: int, columns: int, all_columns: int) -> "Matrix":
        """Some columns of a matrix. They lie as int8 rows, so `transposed` and `scale` multiply by them."""
        matrix = self.matrix(columns, rows, (), True)
        matrix.scales = self.take(rows)
        matrix.bits = input_bits(all_columns)
        return matrix

    def projection(self, rows: int, columns: int) -> "Matrix":
        """A matrix that the adapter may change."""
        return self.matrix(rows, columns, self.adapter(rows, columns))

    def adapter(self, rows: int, columns: int) -> "tuple[Factor, ...]":
        """The next matrix's A and B, if it has them. They lie in the blobs."""
        rank, omitted = formats.rank_and_omitted(self.blobs[0] if self.blobs else b"")
        self.shapes.append((rows, columns))
        if not 0 < rank <= formats.MAX_RANK or omitted >> len(self.shapes) - 1 & 1:
            return ()
        start, factors = sum(len(each.masters) for each in self.factors), self.factors
        for width in (columns, rows):
            masters, *prior = (masters_of(blob)[start : start + 2 * rank * width] for blob in self.blobs)
            factors.append(self.factor(masters, rank, width))
            if prior:
                factors[-1].prior, factors[-1].importance = prior
            start += len(masters)
        return tuple(factors[-2:])

    def factor(self, masters: "Buffer", rank: int, width: int) -> "Factor":
        factor: Factor = self.limits.new(self.limits.factor)
        factor.masters, factor.rank, factor.width = masters, rank, width
        factor.middle, factor.weights = self.shared("middle", 4 * rank), self.shared("weights", 4 * rank)
        factor.gradient = bytearray(4 * rank * width * self.limits.training)
        factor.exponent, factor.bits = _LOWEST, ceil_log2(rank * width)
        return factor


def load(files: "list[tuple[str, str | None]]", limits: "Limits") -> "tuple[list[Any], int]":
    """Also gives the bytes of the longest vector that one of them takes or gives."""
    gc.collect()  # what importing left would split the heap
    stages: list[Any] = []
    for path, adapter in files:
        with open(path, "rb") as file:
            blobs = read_blobs(adapter) if adapter else ()  # first, since they are the longest objects
            reader = Reader(file, limits.pause, limits, blobs)
            reader.path, limits.held = path, limits.pieces[len(stages)] if limits.pieces else -1
            stages.append(stage := limits.kinds[reader.header.kind].read(reader, limits))
            reader.verify()
        for blob in blobs:
            formats.check_adapter(blob, reader.header.kind, reader.shapes)
        stage.blobs, stage.factors = blobs, reader.factors
    for before, after in zip(stages, stages[1:]):
        before.following, after.preceding = after, before
    return stages, max(max(stage.in_bytes, stage.out_bytes) for stage in stages)


def read_blobs(path: str) -> "tuple[bytearray, ...]":
    """An adapter, alone or followed by a prior and its importance, which begin as it does."""
    size, count = os.stat(path)[6], 1
    with open(path, "rb") as file:
        start = file.read(ADAPTER_START)
        file.seek(size // 3)
        if not size % 3 and file.read(ADAPTER_START) == start:
            count = 3
        file.seek(0)
        blobs = tuple(bytearray(size // count) for _ in range(count))
        for blob in blobs:
            file.readinto(blob)
    return blobs
