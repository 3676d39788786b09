"""What slices cost in memory and time."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from espflock.cluster.planner import Offer
from espflock.devices import speeds
from espflock.devices.firmware import tier_of
from espflock.models import footprint
from espflock.models.llama import Shape
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import LEAD_CODE_BYTES
from espflock.modes.tensor.exchanges import Clocks
from espflock.modes.tensor.slices import Slice
from flockcore.formats import ATTENTION, EMBEDDING, FEEDFORWARD, HEAD, padded

_CODE_BYTES = 25_000  # the mode's modules with the loader's, connections, and garbage between collections
_BYTES_A_STAGE = 450  # its entry in the call that loads it
_BYTES_AN_ID = 12
_COPIES = 3  # of a message in the heap: as frames, as it grows, and whole


class TensorCosts:
    def __init__(self, job: Job, boards: int) -> None:
        self._job, self._shape, self._boards = job, job.shape, boards
        self._workload = dataclasses.replace(job.workload, in_flight=1, streams=1)
        self._window = job.window or job.workload.context
        self._inner = job.shape.heads * job.shape.head_size

    def _as_model(self, own: Slice) -> Shape:
        """One that takes as much as the slice, but for attention's output. No heads count as one group."""
        shape, groups = self._shape, max(len(own.groups), 1)
        sizes = {"hidden": len(own.hidden), "vocabulary": len(own.tokens), "kv_heads": groups}
        return dataclasses.replace(shape, heads=shape.heads // shape.kv_heads * groups, **sizes)  # type: ignore[arg-type]

    def _amended(self, own: Slice, size: Callable[[int, int], int]) -> int:
        """What each attention stage has beyond that model's."""
        shape, model = self._shape, self._as_model(own)
        inner, keys = model.heads * shape.head_size, model.kv_heads * shape.head_size
        unused = 0 if own.groups else size(inner, shape.dim) + 2 * size(keys, shape.dim)
        factors = 2 * self._workload.rank * self._inner
        return size(len(own.rows), self._inner) - size(shape.dim, inner) - unused + factors

    def _kinds(self) -> list[str]:
        return [EMBEDDING, *[ATTENTION, FEEDFORWARD] * self._shape.layers, HEAD]

    def heap_bytes(self, own: Slice) -> int:
        shape, model, workload = self._shape, self._as_model(own), self._workload
        size = footprint.heap_bytes(model, self._kinds(), workload) + _BYTES_A_STAGE * len(self._kinds())
        size += shape.layers * (self._amended(own, footprint.matrix_bytes) + 4 * len(own.hidden) + shape.dim)
        size -= 0 if own.groups else shape.layers * 4 * shape.head_size * workload.context
        widest = padded(own.widest(shape, self._boards))
        size += 22 * max(widest - max(model.dim, model.hidden, model.heads * model.head_size), 0)
        messages = 4 * max(shape.dim, self._inner) * (_COPIES + self._boards)
        return size + messages + workload.context * _BYTES_AN_ID + _CODE_BYTES + LEAD_CODE_BYTES

    def file_bytes(self, own: Slice) -> int:
        size = sum(footprint.file_bytes(self._as_model(own), kind, self._workload) for kind in self._kinds())
        return size + self._shape.layers * self._amended(
            own, lambda rows, width: padded(rows) * padded(width)
        )

    def _seconds(self, offer: Offer, own: Slice, make: Callable[[footprint.Calls, Slice], None]) -> float:
        workload, profile = dataclasses.replace(self._workload, context=self._window), offer.profile
        calls = footprint.Calls(self._as_model(own), workload, profile.psram)
        make(calls, own)
        work = calls.work(profile.architecture, offer.tier or tier_of(profile))
        return speeds.compute_seconds(work, profile, offer.slowness)

    def _attend(self, calls: footprint.Calls, own: Slice) -> None:
        if own.groups:
            calls.attend()

    def _project(self, calls: footprint.Calls, own: Slice) -> None:
        calls.call("prepare", self._inner)
        calls.forward(len(own.rows), self._inner, "o")
        calls.call("pack_sum", self._shape.dim)

    def _activate(self, calls: footprint.Calls, own: Slice) -> None:
        calls.call("normalise prepare", self._shape.dim)
        for name in ("gate", "up"):
            calls.forward(len(own.hidden), self._shape.dim, name)
        calls.call("pack pack swiglu prepare", len(own.hidden))

    def _descend(self, calls: footprint.Calls, own: Slice) -> None:
        calls.call(
            "pack pack swiglu prepare", len(own.hidden), times=0.5
        )  # where another board's peak is higher
        calls.backward(len(own.hidden), self._shape.dim, "")
        calls.call("outer rescale pack_sum", self._shape.dim)

    def _score(self, calls: footprint.Calls, own: Slice) -> None:
        calls.call("normalise prepare", self._shape.dim)
        calls.forward(len(own.tokens), self._shape.dim, "")
        sampling = " softmax tally outer narrow tally" * bool(self._job.temperature)
        calls.call("largest" + sampling, len(own.tokens))

    def token_seconds(
        self, offers: Sequence[Offer], slices: Sequence[Slice], clocks: Clocks
    ) -> tuple[float, float]:
        """On average over a text, and how much of that is computing."""
        shape, job, count = self._shape, self._job, len(slices)
        computing = 0.0

        def compute(make: Callable[[footprint.Calls, Slice], None]) -> None:
            nonlocal computing
            seconds = [self._seconds(offer, own, make) for offer, own in zip(offers, slices, strict=True)]
            computing += max(seconds)
            clocks.compute(seconds)

        def taken(times: float, since: tuple[float, float]) -> tuple[float, float]:
            return times * (max(clocks.now) - since[0]), times * (computing - since[1])

        clocks.exchange([math.ceil((shape.dim + 1) / 2)] + [0] * (count - 1))
        parts, since = [taken(1, (0, 0))], (max(clocks.now), computing)
        compute(self._attend)
        clocks.exchange([len(own.heads(shape)) for own in slices])
        compute(self._project)
        clocks.exchange([len(own.rows) for own in slices])
        compute(self._activate)
        clocks.exchange([3] * count)
        compute(self._descend)
        clocks.exchange([shape.dim + count + 1] * count, adds=True)
        if self._workload.rank and "down" in self._workload.targets:
            clocks.exchange([self._workload.rank] * count, adds=True)
        parts.append(taken(shape.layers, since))
        since = max(clocks.now), computing
        compute(self._score)
        for _ in range(4 if job.temperature else 1):
            clocks.exchange([2] * count)
        parts.append(taken(1 - (job.prompt - 1) / self._window, since))
        return sum(whole for whole, _ in parts), sum(own for _, own in parts)
