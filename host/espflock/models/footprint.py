"""What stages take of a board's heap, flash and time, from the shape alone.

The functions follow the firmware's allocations and kernel calls, and tests compare them with the real ones.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from espflock.defaults import TARGETS
from espflock.errors import UserError
from espflock.models.adapter import check_rank, omitted_bits
from espflock.models.kernel_costs import Call, instructions
from espflock.models.llama import Shape
from espflock.models.quantise import Attention, FeedForward
from flockcore import formats
from flockcore.formats import ATTENTION, EMBEDDING, FEEDFORWARD, HEAD, padded, piece_rows

# Bytes on the 64-bit interpreter, whose objects are the larger.
_BLOCK = 32
_SCRATCH_OBJECTS = 1088
_STAGE_OBJECTS = {EMBEDDING: 64, ATTENTION: 544, FEEDFORWARD: 448, HEAD: 128}
_PROJECTION_OBJECTS = 288
_FACTOR_OBJECTS = 224
_PRIOR_OBJECTS = 192  # for each factor

_ADAPTABLE = {ATTENTION: Attention.adapted, FEEDFORWARD: FeedForward.adapted}

_ROOMY_PIECES = 8  # of the usual size, that a board with PSRAM holds as one


@dataclass(frozen=True)
class Workload:
    context: int
    in_flight: int
    streams: int
    rank: int  # 0 for no adapter
    training: bool
    targets: tuple[str, ...] = TARGETS
    has_prior: bool = False  # the adapter comes with a prior and its importance

    def __post_init__(self) -> None:
        if not 1 <= self.context <= formats.MAX_CONTEXT:
            raise UserError(f"The context is {self.context}. Choose one from 1 to {formats.MAX_CONTEXT}.")
        if self.rank:
            check_rank(self.rank)


@dataclass(frozen=True)
class Work:
    instructions: int  # inside kernels
    calls: int
    weight_bytes: int  # of base matrices, read


def _inner(shape: Shape, kind: str) -> int:
    return {ATTENTION: shape.heads * shape.head_size, FEEDFORWARD: shape.hidden}.get(kind, shape.vocabulary)


def _matrices(shape: Shape, kind: str) -> list[tuple[int, int]]:
    """Rows and columns of each matrix in a stage's file."""
    outward, inward = (_inner(shape, kind), shape.dim), (shape.dim, _inner(shape, kind))
    if kind == ATTENTION:
        return [outward, *[(shape.kv_heads * shape.head_size, shape.dim)] * 2, inward]
    if kind == FEEDFORWARD:
        return [outward, outward, inward]
    return [] if kind == HEAD and shape.tied else [outward]


def _adapted(kind: str, workload: Workload) -> int:
    """How many matrices have an adapter."""
    return sum(matrix in workload.targets for matrix in _ADAPTABLE.get(kind, ())) if workload.rank else 0


def _adapter_blobs(shape: Shape, kind: str, workload: Workload) -> list[int]:
    if not _adapted(kind, workload):
        return []
    header = formats.Header(kind, False, shape.dim, _inner(shape, kind))
    size = header.adapter_bytes(workload.rank, omitted_bits(_ADAPTABLE[kind], workload.targets))
    return [size] * (3 if workload.has_prior else 1)


def _pieces(rows: int, columns: int, psram: bool = False) -> list[int]:
    step = piece_rows(columns) * (_ROOMY_PIECES if psram else 1)
    return [min(step, rows - row) for row in range(0, rows, step)]


def file_bytes(shape: Shape, kind: str, workload: Workload) -> int:
    """The stage's file and its adapter's together."""
    size = struct.calcsize(formats.HEADER) + 8
    size += (kind != EMBEDDING) * (2 * shape.dim + 8) + (kind == ATTENTION) * 2 * shape.head_size
    size += sum(2 + rows + padded(rows) * padded(columns) for rows, columns in _matrices(shape, kind))
    return size + sum(_adapter_blobs(shape, kind, workload))


def _blocks(size: int) -> int:
    return size + -size % _BLOCK


def _buffers(*sizes: int) -> int:
    return sum(_BLOCK + _blocks(size) for size in sizes)


def _list(items: int) -> int:
    """It doubles as it grows."""
    return _BLOCK + 8 * max(4, 1 << (items - 1).bit_length())


def heap_bytes(shape: Shape, kinds: Iterable[str], workload: Workload) -> int:
    """What `flock.stages.load` allocates for stages of these kinds, at most. Code is apart."""
    held = list(kinds)
    if not held:
        return 0
    stages = sum(held.count(kind) * _stage_bytes(shape, kind, workload) for kind in set(held))
    return stages + _list(len(held)) + _scratch_bytes(shape, set(held), workload)


def _scratch_bytes(shape: Shape, kinds: set[str], workload: Workload) -> int:
    width = max([shape.dim] + [_inner(shape, kind) for kind in kinds & {ATTENTION, FEEDFORWARD}])
    probabilities = shape.heads // shape.kv_heads * workload.context if ATTENTION in kinds else 0
    scores = max(probabilities, padded(shape.vocabulary) + 2 if kinds & {EMBEDDING, HEAD} else 0)
    wide = 4 * padded(width)
    return _SCRATCH_OBJECTS + _buffers(
        *[wide] * 4, wide + 8, 4 * scores, 4 * probabilities * workload.training, 2 * width + 2
    )


def matrix_bytes(rows: int, columns: int) -> int:
    pieces = [padded(count) * padded(columns) for count in _pieces(rows, columns)]
    return _PROJECTION_OBJECTS + _list(len(pieces)) + _buffers(rows, *pieces)


def _stage_bytes(shape: Shape, kind: str, workload: Workload) -> int:
    size = _STAGE_OBJECTS[kind] + sum(matrix_bytes(*each) for each in _matrices(shape, kind))
    if kind == EMBEDDING:
        return size
    size += _buffers(2 * shape.dim + 8)
    unit = _buffers(2 * shape.dim + 6)
    if kind == HEAD:
        return size + unit
    slots = workload.in_flight if workload.training else 1
    size += _list(slots) + slots * (2 * _BLOCK + unit + 2 * _buffers(2 * _inner(shape, kind) + 2))
    size += _list(1) + _buffers(*_adapter_blobs(shape, kind, workload))
    for width in (shape.dim, _inner(shape, kind)) * _adapted(kind, workload):
        size += _FACTOR_OBJECTS + _PRIOR_OBJECTS * workload.has_prior
        size += _buffers(4 * workload.rank, 4 * workload.rank * width * workload.training)
    if kind == ATTENTION:
        cache = _BLOCK + 2 * _buffers(2 * shape.head_size * workload.context)
        size += _buffers(2 * shape.head_size) + _list(workload.streams)
        size += workload.streams * (_list(shape.kv_heads) + shape.kv_heads * cache)
    return size


def stage_work(
    shape: Shape, kind: str, workload: Workload, architecture: str, tier: str, psram: bool = False
) -> Work:
    """For one token at the mean position: forward, and backward too in training."""
    calls = Calls(shape, workload, psram)
    {
        EMBEDDING: calls.embedding,
        ATTENTION: calls.attention,
        FEEDFORWARD: calls.feedforward,
        HEAD: calls.head,
    }[kind]()
    return calls.work(architecture, tier)


class Calls:
    """Lists a stage's kernel calls, each with how often a token makes it."""

    def __init__(self, shape: Shape, workload: Workload, psram: bool) -> None:
        self.shape, self.rank, self.training = shape, workload.rank, workload.training
        self.context, self.psram = workload.context, psram
        self.targets = workload.targets if workload.rank else ()
        self.made: list[tuple[Call, float]] = []
        self.weight_bytes = 0

    def work(self, architecture: str, tier: str) -> Work:
        return Work(
            round(sum(times * instructions(call, architecture, tier) for call, times in self.made)),
            round(sum(times for _, times in self.made)),
            self.weight_bytes,
        )

    def call(self, kernels: str, width: float, rows: float = 1, runs: int = 1, times: float = 1) -> None:
        self.made += [(Call(kernel, width, rows, runs), times) for kernel in kernels.split()]

    def forward(self, rows: int, columns: int, name: str) -> None:
        for count in _pieces(rows, columns, self.psram):
            self.call("product", padded(columns), count)
        self.weight_bytes += padded(rows) * padded(columns)
        if name in self.targets:
            self.reduce(columns)
            self.call("narrow", self.rank)
            self.call("mix", rows, self.rank)

    def reduce(self, width: int) -> None:
        self.call("narrow", width)
        self.call("dots", width, self.rank)

    def backward(self, rows: int, columns: int, name: str) -> None:
        self.call("prepare_scaled", rows)
        for count in _pieces(rows, columns, self.psram):
            self.call("transposed", padded(columns), padded(count) // 16)
        self.weight_bytes += padded(rows) * padded(columns)
        if name in self.targets:
            for width in (rows, columns):
                self.reduce(width)
                self.call("outer", width, self.rank)
                # In a window, a gradient's exponent rises about three times before the update narrows it.
                self.call("narrow", width * self.rank, times=(min(3, self.context) + 1) / self.context)
                self.call("scale descend", width * self.rank, times=1 / self.context)
                self.call("pack_sum", 1, times=1 / self.context)
            self.call("narrow", self.rank, times=3)
            self.call("mix", columns, self.rank)

    def embedding(self) -> None:
        self.call("lookup pack", self.shape.dim)
        self.weight_bytes += self.shape.dim

    def attend(self) -> None:
        """All of attention's forward pass that comes before its output."""
        shape, size = self.shape, self.shape.head_size
        self.call("normalise prepare", shape.dim)
        for name, (rows, columns) in zip("qkv", _matrices(shape, ATTENTION), strict=False):
            self.forward(rows, columns, name)
        self.call("rotate", shape.heads * size)
        self.call("rotate", shape.kv_heads * size)
        self.call("remember", size, times=2 * shape.kv_heads)
        self.weigh()

    def weigh(self) -> None:
        shape, group, positions = self.shape, self.shape.heads // self.shape.kv_heads, (self.context + 1) / 2
        self.call("narrow", group * shape.head_size, times=shape.kv_heads)
        self.call("dots mix", shape.head_size, positions, group, times=shape.kv_heads)
        self.call("softmax", positions, group, times=shape.kv_heads)

    def attention(self) -> None:
        shape, dim, size = self.shape, self.shape.dim, self.shape.head_size
        inner, group, positions = shape.heads * size, shape.heads // shape.kv_heads, (self.context + 1) / 2
        self.attend()
        self.call("prepare", inner)
        self.forward(dim, inner, "o")
        self.call("pack_sum", dim)
        if self.training:
            self.weigh()
            self.call("pack pack unpack unpack rotate", inner)
            self.call("narrow", inner / 2)
            self.call("narrow", group * size, times=shape.kv_heads)
            self.call("dots", size, positions, group, times=shape.kv_heads)
            self.call("softmax_backward", positions, group, times=shape.kv_heads)
            self.call("narrow", group * positions, times=shape.kv_heads)
            self.backward(dim, inner, "o")
            self.backward(inner, dim, "q")
            self.call("unpack multiply pack multiply pack normalise_backward pack_sum", dim)

    def feedforward(self) -> None:
        dim, hidden = self.shape.dim, self.shape.hidden
        self.call("normalise prepare pack_sum", dim)
        self.call("pack pack swiglu prepare", hidden)
        for name, (rows, columns) in zip(
            FeedForward.adapted, _matrices(self.shape, FEEDFORWARD), strict=True
        ):
            self.forward(rows, columns, name)
            if self.training:
                self.backward(rows, columns, name)
        if self.training:
            self.call("swiglu_gradients pack multiply multiply", hidden)
            self.call("unpack multiply pack pack_sum multiply pack normalise_backward pack_sum", dim)

    def head(self) -> None:
        dim, vocabulary = self.shape.dim, self.shape.vocabulary
        self.call("normalise prepare", dim)
        self.forward(vocabulary, dim, "classifier")
        self.call("largest softmax", vocabulary)
        if self.training:
            self.backward(vocabulary, dim, "classifier")
            self.call("pack multiply pack normalise_backward pack", dim)
        else:
            self.call("draw", vocabulary / 2)
