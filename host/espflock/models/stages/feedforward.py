"""SwiGLU. The header's `inner` is the hidden size."""

from collections.abc import Iterator
from dataclasses import replace

from espflock.models.adapter import Adapter
from espflock.models.cost import Cost, Workload
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.reference.stage import Cache, ReferenceStage, drop
from espflock.models.stages.matrix import Layout
from espflock.models.stages.norm import NormedSpec, ReferenceNorm
from espflock.models.stages.spec import Calls, Exchange, Slice, scratch_bytes


class FeedForward(ReferenceStage):
    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.norm = ReferenceNorm(spec.sections["norm"])
        self.gate, self.up, self.down = self.projections.values()

    def forward(self, x: Vector, cache: Cache) -> Vector:
        normed = self.norm.forward(x)
        odd = self.gate.prepare(normed)
        gate, up = ar.pack(self.gate.forward(normed, odd)), ar.pack(self.up.forward(normed, odd))
        self.hidden, self.by_up, self.by_gate = ar.swiglu(gate, up)
        return ar.pack(self.down.forward(self.hidden, self.down.prepare(self.hidden)), onto=x)

    def backward(self, x: Vector) -> Vector:
        hidden = ar.pack(self.down.backward(ar.unpack(x), self.hidden))
        gradient = ar.pack(self.gate.backward(ar.multiply(hidden, self.by_gate), self.norm.normed))
        gradient = ar.pack(self.up.backward(ar.multiply(hidden, self.by_up), self.norm.normed), onto=gradient)
        return ar.pack(self.norm.backward(gradient), onto=x)

    def forget(self) -> None:
        super().forget()
        self.norm.forget()
        drop(self, "hidden", "by_up", "by_gate")


class Spec(NormedSpec):
    label = "feed-forward {}"
    adapted = ("gate", "up", "down")
    divided = "hidden"
    summed = ("down",)
    reference_class = FeedForward
    object_bytes = 156
    steps = NormedSpec.steps | {"feedforward": (720, 520)}

    @property
    def layouts(self) -> dict[str, Layout]:
        outward = self.layout(self.header.inner, self.header.dim)
        return {"gate": outward, "up": outward, "down": self.layout(self.header.dim, self.header.inner)}

    @property
    def saved(self) -> tuple[int, ...]:
        return self.header.inner, self.header.inner

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        return scratch_bytes(workload, max(self.header.dim, self.header.inner)) | self.shared_saved(workload)

    def list_calls(self, calls: Calls) -> None:
        dim, hidden = self.header.dim, self.header.inner
        for _ in range(calls.workload.forward_passes):
            self._widen(calls, hidden)
            self.list_output_calls(calls)
        if calls.workload.training:
            for name, layout in self.layouts.items():
                calls.backward(layout, name)
            calls.call("swiglu_gradients pack multiply multiply", hidden)
            calls.call(
                "unpack multiply multiply pack pack_sum multiply pack normalise_backward pack_sum", dim
            )

    def _widen(self, calls: Calls, hidden: int) -> None:
        calls.call("normalise prepare", self.header.dim)
        for name in ("gate", "up"):
            calls.forward(self.layout(hidden, self.header.dim), name)
        calls.call("pack pack", hidden)

    def list_output_calls(self, calls: Calls) -> None:
        calls.call("swiglu prepare", self.header.inner)
        calls.forward(self.layouts["down"], "down")
        calls.call("pack_sum", self.header.dim)

    def slice_cost(self, part: Slice, workload: Workload) -> Cost:
        """With the scales of `down`, and room to keep its inputs."""
        cost = super().slice_cost(part, workload)
        return replace(cost, own_bytes=cost.own_bytes + self.header.dim + 4 * len(part.hidden))

    def exchanges(self, part: Slice, calls: Calls, boards: int, samples: bool) -> Iterator[Exchange]:
        dim, hidden = self.header.dim, len(part.hidden)
        self._widen(calls, hidden)
        calls.call("swiglu prepare", hidden)
        calls.by_hand(3, 7)
        yield Exchange(3)
        calls.by_hand(2 + ("down" in calls.adapted), 6)
        calls.call("pack pack swiglu prepare", hidden, times=0.5)  # where another board's peak is higher
        calls.backward(Layout(hidden, dim))
        calls.call("outer rescale pack_sum", dim)
        yield Exchange(dim + boards + 1, adds=True)
        if "down" in calls.adapted:
            yield Exchange(calls.workload.rank, adds=True)
