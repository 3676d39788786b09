"""Turns files into stages, of any kind. Only this module knows their format, so neither stays in the heap."""

import gc
import os
import struct
from array import array

import uctypes

from flock import borrow, densely
from flock.stages.factor import Factor
from flock.stages.matrix import Matrix
from flockcore import const, formats, messages
from flockcore.adapters import ADAPTER_START, masters_of

if False:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from flock.stages.chunk import Chunk, Stage
    from flock.stages.records import Sequencer
    from flockcore.formats import Buffer

    S = TypeVar("S", bound=Stage)

_LEAST_BODY = const(12)  # an update's
_GROWTH = const(256)  # bytes
_FIRST_OBJECT = const(2)  # after 0, and the list for a kernel's arguments
_LASTING = const(0x10000)  # in the entry of a name that Python uses after the set-up
_LOWEST = const(-0x100000)  # below any exponent


class Limits:
    """What a board's stages are loaded for, and what they share."""

    def __init__(
        self, context: int, chunk: int, slots: int, training: bool, roomy: bool, held: int = -1
    ) -> None:
        if context > formats.MAX_CONTEXT:
            raise ValueError("context")
        self.context = context
        self.length = chunk  # the most tokens in one
        self.slots = slots
        self.training = training
        self.shared: dict[object, Any] = {}  # buffers that serve several stages, by their use and size
        self.latest: dict[str, Any] = {}  # the last stage of each kind so far
        self.roomy = roomy  # with PSRAM, a matrix can lie in fewer pieces
        self.held = held  # how many more pieces of weights the heap takes; below 0, all
        self.piece = bytearray()  # for those on flash
        self.stored: list[Any] = []  # matrices that have such pieces, as `flock.stages.locating` takes them
        self.used = 0  # words

    if False:  # `flock.stages.linker` fills these in
        sequencer: Sequencer
        chunk: Chunk

    def take(self, count: int) -> int:
        """So many more of the sequencer's words."""
        self.used += count
        while len(self.sequencer.words) < self.used:
            self.sequencer.words.extend(array("i", bytes(_GROWTH)))
        return self.used - count

    def add(self, value: "Any") -> int:
        """Gives the word for a new sequence or object."""
        sequencer = self.sequencer
        if not isinstance(value, (tuple, list)):
            sequencer.objects.append(value)
            return 1 - len(sequencer.objects)
        at = self.take(len(value) + 1) if value else 0
        sequencer.words[at] = len(value)
        for index, item in enumerate(value, at + 1):
            sequencer.words[index] = sequencer.word(item)
        return at

    def new(self, kind: "Any") -> "Any":
        """A record. Its class has become its size, and the fields that hold its own methods."""
        size, methods = kind
        at, words = self.take(size), self.sequencer.words
        for field in methods:
            words[at + field] = words[methods[field]]
        return self.sequencer.value(at)

    def finish(self, stride: int) -> None:
        """The tokens' vectors come to lie so many bytes apart, in the body of one message."""
        chunk, sequencer = self.chunk, self.sequencer
        chunk.message = memoryview(bytearray(messages.BODY + max(stride * self.length, _LEAST_BODY)))
        chunk.x, chunk.stride = chunk.message[messages.BODY :], stride
        for token in chunk.pool:
            token.x = chunk.x[token.number * stride :][:stride]
        sequencer.add = None
        sequencer.words, sequencer.objects = (
            sequencer.words[: self.used],
            sequencer.objects[:],
        )  # no spare room
        sequencer.addresses = array("L", range(len(sequencer.objects)))
        for index, each in enumerate(sequencer.objects[_FIRST_OBJECT:], _FIRST_OBJECT):
            sequencer.addresses[index] = id(each) if callable(each) else uctypes.addressof(each)


def ceil_log2(count: int) -> int:
    return len(bin(count - 1)) - 2 if count > 1 else 0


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
        """Buffers of these sizes for each token of a chunk. Only training needs them to outlast a stage."""
        limits = self.limits
        if limits.training or sizes not in limits.shared:
            limits.shared[sizes] = limits.sequencer.value(
                limits.add([_side_by_side(sizes) for _ in range(limits.length)])
            )
        return limits.shared[sizes]

    def matrix(self, rows: int, columns: int, factors: "tuple[Factor, ...]" = ()) -> Matrix:
        matrix: Matrix = self.limits.new(Matrix)
        if factors:
            matrix.a, matrix.b = factors
        matrix.rows, matrix.columns, matrix.width = rows, columns, formats.padded(columns)
        matrix.piece_rows = size = formats.piece_rows(columns, self.limits.roomy)
        matrix.bits, matrix.gradient_bits = input_bits(columns), input_bits(rows)
        matrix.exponent = struct.unpack("<h", self.take(2))[0] + 8  # products use scale / 256
        matrix.scales = self.take(rows)
        self.store(matrix, formats.padded(rows) * matrix.width, size * matrix.width)
        return matrix

    def store(self, matrix: Matrix, total: int, size: int) -> None:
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

    def columns(self, rows: int, columns: int, all_columns: int) -> Matrix:
        """Some columns of a matrix. They lie as rows, so `transposed` and `scale` multiply by them."""
        matrix = self.matrix(columns, rows)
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
                factors[-1].prior, factors[-1].importance = prior
            start += len(masters)
        return tuple(factors[-2:])

    def factor(self, masters: "Buffer", rank: int, width: int) -> Factor:
        factor: Factor = self.limits.new(Factor)
        factor.masters, factor.rank, factor.width = masters, rank, width
        factor.middle, factor.weights = self.shared("middle", 4 * rank), self.shared("weights", 4 * rank)
        factor.gradient = bytearray(4 * rank * width * self.limits.training)
        factor.exponent, factor.bits = _LOWEST, ceil_log2(rank * width)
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
    kinds: dict[str, Any] = {}  # their modules
    needs = [(0, 0, 0, 0, 0)]
    for path, _ in files:
        with open(path, "rb") as file:
            header = Reader(file, pause).header
        if header.kind not in kinds:
            kinds[header.kind] = densely(__import__, "flock.stages." + header.kind, None, None, ("read",))
        needs.append(kinds[header.kind].needs(header, limits))
    borrow("flock.stages.linker").allocate(limits, *map(max, zip(*needs)))
    gc.collect()  # what importing left would split the heap
    stages: list[Any] = []
    for path, adapter in files:
        with open(path, "rb") as file:
            blobs = read_blobs(adapter) if adapter else ()  # first, since they are the longest objects
            reader = Reader(file, pause, limits, blobs)
            reader.path = path
            stages.append(stage := kinds[reader.header.kind].read(reader, limits))
            reader.verify()
        for blob in blobs:
            formats.check_adapter(blob, reader.header.kind, reader.shapes)
        stage.blobs, stage.factors = blobs, reader.factors
    for before, after in zip(stages, stages[1:]):
        before.following, after.preceding = after, before
    if limits.stored:  # only now is `piece` at its longest
        borrow("flock.stages.locating").load(limits.stored, limits.piece, pause)
    limits.finish(max(max(stage.in_bytes, stage.out_bytes) for stage in stages))
    names = limits.sequencer.names
    limits.sequencer.names = {name: names[name] for name in names if names[name] & _LASTING}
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
