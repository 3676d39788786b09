"""What every kind of stage has: a file, a reference, a cost and perhaps an adapter."""

import copy
import functools
import itertools
import struct
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

from espflock.defaults import PROJECTIONS, TARGETS
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import RUN_CALLS, Cost, Work, Workload, buffer_bytes, sequence_bytes
from espflock.models.kernel_costs import CACHE_BYTES, CALLS_A_RUN, Call, instructions, sequencing
from espflock.models.reference.stage import ReferenceStage
from espflock.models.stages.matrix import PANEL, Layout, Matrix, is_in_panels
from flockcore import formats, messages

_FRAME_BYTES = struct.calcsize(formats.HEADER) + 8  # of a file: its header, and two checksums
_SCRATCH_OBJECTS = 1152
_TOKEN_OBJECTS = 232
_FACTOR_OBJECTS = 128
_PRIOR_OBJECTS = 96  # for each factor
PAIR = 2  # inputs round differently at odd places, so a slice begins at an even one


class Slice(NamedTuple):
    """A board's part of every stage, in tensor mode."""

    groups: range  # KV heads, each with the heads that share it
    heads: range  # the places of those heads' values
    rows: range  # of attention's output
    hidden: range
    tokens: range


def runs_of(total: int, weights: Sequence[float], whole_heads: bool = False) -> list[range]:
    """In proportion, in whole panels where there are enough. Only heads may leave a board out."""
    unit, least = (1, 0) if whole_heads else (PANEL if total >= PANEL * len(weights) else PAIR, 1)
    units = -(-total // unit)
    counts = [max(int(units * weight / sum(weights)) - 1, least) for weight in weights]
    while sum(counts) > units:
        counts[counts.index(max(counts))] -= 1
    while sum(counts) < units:
        counts[min(range(len(counts)), key=lambda at: (counts[at] + 1) / weights[at])] += 1
    ends = [min(unit * end, total) for end in itertools.accumulate(counts, initial=0)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


class Exchange(NamedTuple):
    words: int  # that a board brings
    adds: bool = False  # they are summed with the others', and not put side by side


@dataclass(frozen=True, eq=False)
class StageSpec:
    """Its header says all that planning needs, so an outline of a model has no `sections`."""

    header: formats.Header
    layer: int = 0  # its place among the model's stages of its kind
    sections: Mapping[str, Any] = field(default_factory=dict, repr=False)  # in the file's order
    layout: type[Layout] = Layout  # the format of its matrices

    label: ClassVar[str] = "stage {}"  # takes the layer
    adapted: ClassVar[tuple[str, ...]] = ()  # the matrices that can have an adapter, in the blob's order
    reference_class: ClassVar[type[ReferenceStage]] = ReferenceStage
    object_bytes: ClassVar[int] = 0  # of heap, for the stage's own objects
    divided: ClassVar[str] = ""  # the part of a `Slice` that divides `inner`, if tensor mode can
    summed: ClassVar[tuple[str, ...]] = ()  # the matrices that a slice divides by columns, not by rows
    code: ClassVar[dict[str, int]] = {"stages": 600, "records": 1000}
    # The heap for each module's compiled steps, and what training adds.
    steps: ClassVar[dict[str, tuple[int, int]]] = {"common": (3630, 760)}

    @property
    def kind(self) -> str:
        return self.header.kind

    @property
    def name(self) -> str:
        return self.label.format(self.layer)

    @property
    def layouts(self) -> dict[str, Layout]:
        """Of the matrices in its file."""
        return {}

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: each for name, each in self.sections.items() if isinstance(each, Matrix)}

    @property
    def out_bytes(self) -> int:
        """Of the packed vector that it hands on."""
        return 2 * self.header.dim + 2

    @property
    def token_bytes(self) -> int:
        """Of the vectors that it saves of a token for the backward pass."""
        return 0

    def blob(self) -> bytes:
        """The stage file. A matrix without a layout is in another stage's."""
        borrowed = self.matrices.keys() - self.layouts.keys()
        stored = (each for name, each in self.sections.items() if name not in borrowed)
        return self.file(b"".join(map(bytes, stored)))

    def file(self, body: bytes) -> bytes:
        h = self.header
        sizes = (h.dim, h.inner, h.kv_heads, h.head_size, h.key_exponent, h.value_exponent)
        kind = formats.KINDS.index(h.kind), h.follows_embedding, self.layout.bits % 8
        header = struct.pack(formats.HEADER, formats.STAGE_MAGIC, *kind, *sizes)
        return header + formats.checksum(header) + body + formats.checksum(body)

    def reference(self, adapter: Adapter | None) -> ReferenceStage:
        return self.reference_class(self, adapter)

    # Its adapter

    def targeted(self, targets: Collection[str]) -> list[str]:
        """The matrices that have one. Those that --targets cannot name always do."""
        return [name for name in self.adapted if name in targets or name not in PROJECTIONS]

    def gain(self, matrix: str) -> float:
        """By which that matrix, and so its adapter's B, exceeds the float model's."""
        return 1

    def tensor_names(self, matrix: str) -> tuple[str, str]:
        """Of A, which is (rank, inputs), and of B, which is (outputs, rank)."""
        return f"layers.{self.layer}.{matrix}.A", f"layers.{self.layer}.{matrix}.B"

    def tensor_shapes(self, rank: int, targets: Collection[str]) -> dict[str, tuple[int, int]]:
        """In the blob's order."""
        shapes: dict[str, tuple[int, int]] = {}
        for matrix in self.targeted(targets) if rank else ():
            (a, b), layout = self.tensor_names(matrix), self.layouts[matrix]
            shapes |= {a: (rank, layout.columns), b: (layout.rows, rank)}
        return shapes

    @property
    def adapted_layouts(self) -> list[Layout]:
        return [self.layouts[name] for name in self.adapted]

    def omitted(self, targets: Collection[str]) -> int:
        """A bit for each matrix that could have one, and has none."""
        return sum(1 << bit for bit, name in enumerate(self.adapted) if name not in self.targeted(targets))

    def adapter_bytes(self, rank: int, targets: Collection[str] = TARGETS) -> int:
        if not (rank and self.targeted(targets)):
            return 0
        return formats.adapter_bytes(self.adapted_layouts, rank, self.omitted(targets))

    # Its cost

    def cost(self, workload: Workload, list_calls: Callable[["Calls"], None] | None = None) -> Cost:
        """With `list_calls`, its work is only of those."""

        def work(architecture: str, tier: str, psram: bool) -> Work:
            (list_calls or self.list_calls)(calls := Calls(self, workload, psram))
            return calls.take(architecture, tier)

        files = self.file_bytes() + sum(self._adapter_blobs(workload))
        message = buffer_bytes(messages.BODY + workload.chunk * self.out_bytes)
        shared = {"message": message} | {
            f"steps of {name}": own + more * workload.training for name, (own, more) in self.steps.items()
        }
        widest = max(self.layouts.values(), key=lambda layout: layout.columns, default=Layout(0, 0))
        shared, code = shared | widest.shared_bytes(), self.code | widest.code_bytes()
        return Cost(self.heap_bytes(workload), self.shared_bytes(workload) | shared, code, files, (work,))

    @functools.cached_property
    def likeness(self) -> Hashable:
        """The same for two stages only if they cost the same."""
        h = self.header
        return h.kind, h.follows_embedding, h.dim, h.inner, h.kv_heads, h.head_size, self.layer == 0

    def file_bytes(self) -> int:
        """A kind adds its sections that are not matrices."""
        return _FRAME_BYTES + sum(layout.file_bytes for layout in self.layouts.values())

    def heap_bytes(self, workload: Workload) -> int:
        """A kind adds its buffers that are neither matrices nor its adapter."""
        size = self.object_bytes + sum(layout.heap_bytes for layout in self.layouts.values())
        size += sequence_bytes(len(blobs := self._adapter_blobs(workload))) + buffer_bytes(*blobs)
        for rows, columns in self.tensor_shapes(workload.rank, workload.targets).values():
            size += _FACTOR_OBJECTS + _PRIOR_OBJECTS * workload.has_prior
            size += buffer_bytes(4 * rows * columns * workload.training)
        return size

    def _adapter_blobs(self, workload: Workload) -> list[int]:
        size = self.adapter_bytes(workload.rank, workload.targets)
        return [size] * (3 if workload.has_prior else 1) if size else []

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        return scratch_bytes(workload, self.header.dim)

    def list_calls(self, calls: "Calls") -> None:
        """Those for one token."""
        raise NotImplementedError

    def list_output_calls(self, calls: "Calls") -> None:
        """Those that a repeated forward pass leaves out if no stage follows on the board."""

    # Its slices

    def widths(self) -> dict[str, int]:
        """The whole of what a `Slice` divides here."""
        if not self.divided:
            raise UserError(f"Tensor mode cannot divide {self.name}.")
        return {self.divided: self.header.inner}

    def runs(self, part: Slice) -> dict[str, range]:
        """The rows or columns that a slice has of each matrix."""
        return dict.fromkeys([*self.layouts, *self.matrices], getattr(part, self.divided))

    def split(self, part: Slice) -> Self:
        """The stage whose file a board holds for that slice."""
        sections, outline = dict(self.sections), self.slice_outline(part)
        for name, run in self.runs(part).items():
            matrix = sections[name].in_int8() if outline.layout is Layout else sections[name]
            sections[name] = matrix.of_columns(run) if name in self.summed else matrix.of_rows(run)
        return replace(outline, sections=sections)

    def slice_outline(self, part: Slice) -> Self:
        header = copy.copy(self.header)
        header.inner, header.kv_heads = len(getattr(part, self.divided)), header.kv_heads and len(part.groups)
        return replace(self, header=header, sections={}, layout=self._slice_format(part))

    def _slice_format(self, part: Slice) -> type[Layout]:
        """A panel of narrow weights cannot be divided. A slice that would do so has their values in int8."""
        if self.layout is Layout:
            return Layout
        rows = {name: layout.rows for name, layout in self.layouts.items()}
        runs = ((run, name) for name, run in self.runs(part).items() if name not in self.summed)
        is_whole = all(is_in_panels(run, rows.get(name, self.header.inner)) for run, name in runs)
        return self.layout if is_whole else Layout

    def slice_layouts(self, part: Slice) -> list[Layout]:
        """Of the matrices in that file. Columns lie there as rows, in int8."""
        runs, own = self.runs(part), self._slice_format(part)
        return [
            Layout(len(runs[name]), whole.rows)
            if name in self.summed
            else own(len(runs[name]), whole.columns)
            for name, whole in self.layouts.items()
        ]

    def slice_cost(self, part: Slice, workload: Workload) -> Cost:
        """Of heap and flash. Its time comes from `exchanges`."""
        cost = (outline := self.slice_outline(part)).cost(workload)
        summed = [outline.layouts[name] for name in self.summed]
        more = sum(Layout(*each).weight_bytes - each.weight_bytes for each in summed)
        return replace(cost, own_bytes=cost.own_bytes + more, file_bytes=cost.file_bytes + more)

    def exchanges(self, part: Slice, calls: "Calls", boards: int, samples: bool) -> Iterator[Exchange]:
        """Those of a token, each after listing the calls before it."""
        raise NotImplementedError


def scratch_bytes(workload: Workload, width: int, out: int = 0, scores: int = 0) -> dict[str, int]:
    """For vectors of so many elements. A token's `out` may need more."""
    wide, training = 4 * formats.padded(width), workload.training
    return {
        "tokens": _SCRATCH_OBJECTS + workload.chunk * (_TOKEN_OBJECTS + buffer_bytes(wide, wide + 8)),
        "outs": workload.chunk * buffer_bytes(max(wide, 4 * out)),
        "vectors": 2 * buffer_bytes(wide) * training,
        "scores": buffer_bytes(4 * scores, 4 * scores * training),
    }


class Calls:
    """Lists a stage's kernel calls, each with how often a token makes it."""

    def __init__(self, stage: StageSpec, workload: Workload, psram: bool) -> None:
        self.workload, self._psram = workload, psram
        self.adapted = stage.targeted(workload.targets) if workload.rank else []
        self._made: list[tuple[Call, float]] = []
        self._decoding: list[Call] = []
        self._weight_bytes = 0
        self.from_python = 0  # further calls

    def by_hand(self, runs: int, kernels: int) -> None:
        """In tensor mode, Python itself starts the sequencer so often, and calls so many kernels."""
        self.from_python += runs * (1 + RUN_CALLS) + kernels

    def take(self, architecture: str, tier: str) -> Work:
        """Of the calls since the last time."""
        total = sum(times * instructions(call, architecture, tier) for call, times in self._made)
        calls = sum(times for _, times in self._made)
        total += calls * sequencing(architecture, tier)
        decoding = sum(instructions(call, architecture, tier) for call in self._decoding)
        decoding += len(self._decoding) * sequencing(architecture, tier)
        spilled = sum(size for call in self._decoding if (size := PANEL * call.width) > CACHE_BYTES)
        panels = (PANEL * call.width for call, _ in self._made if call.kernel in ("product", "transposed"))
        reread = sum(size for size in panels if size > CACHE_BYTES) * (not self._decoding)
        calls = calls / CALLS_A_RUN + self.from_python
        work = Work(round(total), calls, self._weight_bytes, round(decoding), spilled, reread)
        self._made, self._decoding, self._weight_bytes, self.from_python = [], [], 0, 0
        return work

    def call(self, kernels: str, width: float, rows: float = 1, runs: int = 1, times: float = 1) -> None:
        self._made += [(Call(kernel, width, rows, runs), times) for kernel in kernels.split()]

    def _read(self, calls: list[Call], decoding: list[Call], weight_bytes: int) -> None:
        self._made += [(call, 1) for call in (*calls, *decoding)]
        self._decoding += decoding
        self._weight_bytes += weight_bytes

    def look_up(self, layout: Layout) -> None:
        """One row."""
        calls = [Call("lookup", layout.columns, 1)]
        self._read(calls, layout.decode_calls(self._psram)[:1], layout.row_bytes(self._psram))

    def forward(self, layout: Layout, name: str = "") -> None:
        self._read(layout.product_calls(self._psram), layout.decode_calls(self._psram), layout.weight_bytes)
        if name in self.adapted:
            self._reduce(layout.columns)
            self._expand(layout.rows)

    def backward(self, layout: Layout, name: str = "") -> None:
        self._read(
            layout.transposed_calls(self._psram), layout.decode_calls(self._psram), layout.weight_bytes
        )
        if name in self.adapted:
            self.learn(layout)
            self._expand(layout.columns)

    def learn(self, layout: Layout) -> None:
        """The sums of both factors' gradients, and a token's share of their update."""
        rank, context = self.workload.rank, self.workload.context
        for width in (layout.rows, layout.columns):
            self._reduce(width)
            self.call("narrow", rank)
            self.call("outer", width, rank)
            # In a window, a gradient's exponent rises about three times before the update narrows it.
            self.call("narrow", width * rank, times=(min(3, context) + 1) / context)
            self.call("scale descend", width * rank, times=1 / context)
            self.call("pack_sum", 1, times=1 / context)

    def _reduce(self, width: int) -> None:
        self.call("narrow", width)
        self.call("dots", width, self.workload.rank)

    def _expand(self, width: int) -> None:
        self.call("narrow", self.workload.rank)
        self.call("mix", width, self.workload.rank)
