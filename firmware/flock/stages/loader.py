"""Turns files into stages, of any kind. Only this module knows their format, so neither stays in the heap."""

import gc
import os
import struct
from array import array

from flock import borrow
from flock.stages.matrix import Matrix, Token, ceil_log2
from flock.stages.projection import Factor, Projection
from flockcore import const, formats
from flockcore.adapters import ADAPTER_START, masters_of

if False:
    from collections.abc import Callable
    from typing import Any

    from flock.stages.matrix import Store
    from flockcore.formats import Buffer

_ROOMY_PIECES = const(8)  # of the usual size, as one
_STEP_PIECES = const(16)
_LOWEST = const(-0x100000)  # below any exponent


class Limits:
    def __init__(
        self, context: int, chunk: int, slots: int, training: bool, roomy: bool, held: int = -1
    ) -> None:
        if context > formats.MAX_CONTEXT:
            raise ValueError("context")
        self.context = context
        self.chunk = chunk  # the most tokens in one
        self.slots = slots
        self.training = training
        self.shared: dict[object, Any] = {}  # buffers that serve several stages, by their use and size
        self.roomy = roomy  # with PSRAM, a matrix can lie in fewer pieces, and so takes fewer calls
        self.held = held  # how many more pieces of weights the heap takes; below 0, all
        self.piece = bytearray()  # for those on flash
        self.stores: list[Any] = []  # that have such pieces, as `flock.stages.locating` takes them


class Scratch:
    """What a board's stages share. A method would keep this module in the heap."""

    if False:
        tokens: list[Token]
        vectors: tuple[bytearray, ...]  # for one token at a time
        scores: array[int]
        gradients: bytearray  # of the scores
        powers: array[int]  # 2**(-i / 256) in Q15


def allocate(chunk: int, vectors: int, width: int, out: int, scores: int, gradients: int = 0) -> Scratch:
    s = Scratch()
    width = formats.padded(width)
    s.tokens = [Token() for _ in range(chunk)]
    for number, token in enumerate(s.tokens):
        token.number, token.x, token.middle = number, None, bytearray(4 * formats.MAX_RANK)
        token.input, token.ratios = bytearray(4 * width), bytearray(4 * width + 8)
        token.out = array("i", range(max(width, out)))
        token.input_exponent = token.prepared = token.offered = token.exponent = 0
        token.position = token.target = token.top = token.loss = 0
    s.vectors = tuple(bytearray(4 * width) for _ in range(vectors))
    s.scores = array("i", range(scores))
    s.gradients = bytearray(4 * gradients)
    s.powers = array("H", range(256))
    power = 1 << 30
    for i in range(256):
        s.powers[i] = power + 16384 >> 15
        power = power * 1070838486 + (1 << 29) >> 30
    return s


def input_bits(terms: int) -> int:
    return min(14, 23 - ceil_log2(terms))  # 127 * 2**23 < 2**30, which leaves the top bit for the adapter


def _side_by_side(sizes: "tuple[int, ...]") -> "tuple[memoryview, ...]":
    """The heap rounds each allocation up to 16 bytes."""
    whole = memoryview(bytearray(sum(sizes)))
    return tuple(whole[sum(sizes[:at]) : sum(sizes[: at + 1])] for at in range(len(sizes)))


class Reader(formats.Reader):
    """What a stage reads itself from: its file, and the `blobs` of its adapter."""

    def __init__(self, file: "Any", pause: "Callable[[], object]", *rest: "Any") -> None:
        self.pause, self.file = pause, file
        self.path = ""
        super().__init__(file.readinto)
        self.scratch, self.limits, self.earlier, self.blobs = rest or (None,) * 4  # stages of this board
        self.factors: list[Factor] = []
        self.shapes: list[tuple[int, int]] = []  # of the matrices that may have an adapter

    def take(self, size: int) -> bytearray:
        self.pause()
        return super().take(size)

    def begin(self, stage: "Any") -> None:
        """What every stage has. Unless its kind says otherwise, it takes and gives a packed `dim`."""
        stage.scratch, stage.dim, stage.inner = self.scratch, self.header.dim, self.header.inner
        stage.in_bytes = stage.out_bytes = 2 * stage.dim + 2

    def shared(self, use: object, size: int) -> bytearray:
        if (use, size) not in self.limits.shared:
            self.limits.shared[use, size] = bytearray(size)
        buffer: bytearray = self.limits.shared[use, size]
        return buffer

    def saved(self, *sizes: int) -> "tuple[tuple[Buffer, ...], ...]":
        """Buffers of these sizes for each token of a chunk. Only training needs them to outlast a stage."""
        limits = self.limits
        if limits.training or sizes not in limits.shared:
            limits.shared[sizes] = tuple(_side_by_side(sizes) for _ in range(limits.chunk))
        saved: tuple[tuple[Buffer, ...], ...] = limits.shared[sizes]
        return saved

    def piece_rows(self, columns: int) -> int:
        return formats.piece_rows(columns) * (_ROOMY_PIECES if self.limits.roomy else 1)

    def step_rows(self, columns: int) -> int:
        """For a product that is taken in steps."""
        return _STEP_PIECES * self.piece_rows(columns)

    def matrix(self, rows: int, columns: int, factors: "tuple[Factor, ...]" = ()) -> Matrix:
        """It gets no attribute that it can do without, since its table of them grows two at a time."""
        matrix = Projection() if factors else Matrix()
        if factors:
            matrix.factors = factors
        matrix.rows, matrix.columns = rows, columns
        matrix.piece_rows = size = self.piece_rows(columns)
        matrix.bits = input_bits(columns)
        if self.limits.training:
            matrix.gradient_bits = input_bits(rows)
        matrix.exponent = struct.unpack("<h", self.take(2))[0] + 8  # products use scale / 256
        matrix.scales = self.take(rows)
        columns = formats.padded(columns)
        matrix.store = self.store(formats.padded(rows) * columns, size * columns)
        return matrix

    def store(self, total: int, size: int) -> "Store":
        """For so many bytes, in pieces of that size. Those that the heap does not take stay on flash."""
        limits, held = self.limits, []
        while total and limits.held:
            limits.held -= 1
            held.append(self.take(min(size, total)))
            total -= len(held[-1])
        if not total:
            return tuple(held)
        from flock.stages import flash

        if len(limits.piece) < min(size, total):
            limits.piece = bytearray(min(size, total))
        start, crc, store = self.file.tell(), self.crc, flash.Store()
        for at in range(0, total, size):
            self.pause()
            self.fill(memoryview(limits.piece)[: min(size, total - at)])
        store.held = tuple(held)
        limits.stores.append((store, self.path, start, start + total, size, crc, self.crc))
        return store

    def columns(self, rows: int, columns: int, all_columns: int) -> Matrix:
        """Some columns of a matrix. They lie as rows, so `transposed` and `scale` multiply by them."""
        matrix = self.matrix(columns, rows)
        if factors := self.adapter(rows, columns):
            matrix.factors = factors  # which its stage applies
        matrix.scales = self.take(rows)
        matrix.bits = input_bits(all_columns)
        return matrix

    def projection(self, rows: int, columns: int) -> Matrix:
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
                factors[-1].prior = prior
            start += len(masters)
        return tuple(factors[-2:])

    def factor(self, masters: "Buffer", rank: int, width: int) -> Factor:
        factor = Factor()
        factor.masters, factor.rank, factor.width = masters, rank, width
        factor.middle, factor.weights = self.shared("middle", 4 * rank), self.shared("weights", 4 * rank)
        factor.gradient = bytearray(4 * rank * width * self.limits.training)
        factor.exponent, factor.terms = _LOWEST, 0
        return factor


def load(
    files: "list[tuple[str, str | None]]",
    context: int,
    chunk: int,
    slots: int,
    training: bool,
    pause: "Callable[[], object]" = bool,
    roomy: bool = False,
    held: int = -1,
) -> "list[Any]":
    """`files` holds the path of each stage's weights, and that of its adapter or None.

    It calls `pause` between short spells of work. Only the first `held` pieces of weights go to the heap.
    """
    limits = Limits(context, chunk, slots, training, roomy, held)
    kinds: dict[str, Any] = {}  # the class, `needs` and `read`
    needs = [(0, 0, 0, 0, 0)]
    for path, _ in files:
        with open(path, "rb") as file:
            header = Reader(file, pause).header
        if header.kind not in kinds:
            module = borrow("flock.stages." + header.kind)  # a copy of its own, since it hands over only once
            kinds[header.kind] = (module.Stage,) + module.hand_over()
        needs.append(kinds[header.kind][1](header, limits))
    scratch = allocate(chunk, *map(max, zip(*needs)))
    gc.collect()  # what importing left would split the heap
    stages: list[Any] = []
    for path, adapter in files:
        with open(path, "rb") as file:
            blobs = read_blobs(adapter) if adapter else ()  # first, since they are the longest objects
            reader = Reader(file, pause, scratch, limits, stages, blobs)
            reader.path = path
            kind, _, read = kinds[reader.header.kind]
            stage = kind()
            read(stage, reader, limits)
            stages.append(stage)
            reader.verify()
        for blob in blobs:
            formats.check_adapter(blob, reader.header.kind, reader.shapes)
        stage.blobs, stage.factors = blobs, tuple(reader.factors)
    if limits.stores:  # only now is `piece` at its longest
        borrow("flock.stages.locating").load(limits.stores, limits.piece, pause)
    return stages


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
