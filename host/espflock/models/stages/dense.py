"""A layer of a classifier, from `dim` inputs to `inner` outputs. All but the first begin with ReLU."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Ints, Vector
from espflock.models.reference.fixed import LOSS_ONE
from espflock.models.reference.stage import Cache, LastStage
from espflock.models.stages.matrix import Layout, exponent_for
from espflock.models.stages.spec import Calls, StageSpec
from flockcore.formats import padded

_HALVING_LOSS = 4 * LOSS_ONE  # a row's gradient is halved for each such part of its loss
_PIECE_OBJECTS = 80
_LEARNER_OBJECTS = 3400


def quantise_bias(bias: NDArray[np.float32], factor: float) -> NDArray[np.int16]:
    """A packed vector: its values, and then its exponent."""
    values = bias.astype(np.float64) * factor
    exponent = exponent_for(np.abs(values).max(), 32767)
    return np.append(np.rint(np.ldexp(values, -exponent)), exponent).astype("<i2")


class Dense(LastStage):
    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.dense, self.rectifies = self.projections["dense"], spec.layer > 0
        self.bias = Vector(*np.split(spec.sections["bias"].astype(np.int64), [-1]))

    def forward(self, x: Vector, cache: Cache) -> Vector:
        self.x = x
        rectified = Vector(np.maximum(x.values, 0) << 14, x.exponent - 14) if self.rectifies else ar.unpack(x)
        self.inputs = rectified
        return ar.pack(self.dense.forward(self.inputs, self.dense.prepare(self.inputs)), onto=self.bias)

    def backward(self, x: Vector) -> Vector:
        return self._from_outputs(ar.unpack(x))

    def logits(self, x: Vector) -> Vector:
        return ar.unpack(self.forward(x, {}))

    def from_probabilities(self, probabilities: Ints, targets: Ints, losses: Ints) -> Vector:
        probabilities[np.arange(len(targets)), targets] -= 1 << 29
        return self._from_outputs(Vector(probabilities, -29 - losses[:, None] // _HALVING_LOSS))

    def _from_outputs(self, gradient: Vector) -> Vector:
        gradient = ar.pack(self.dense.backward(gradient, self.inputs))
        if not self.rectifies:
            return gradient
        return Vector(np.where(self.x.values < 0, 0, gradient.values + 1 >> 1), gradient.exponent + 1)


@dataclass(frozen=True, eq=False)
class Spec(StageSpec):
    is_last: bool = False  # It then carries log2(e), so that logits are base 2.

    label = "dense {}"
    adapted = ("dense",)
    reference_class = Dense
    object_bytes = 2000
    code = StageSpec.code | {"learner": 2850}
    steps = StageSpec.steps | {"dense": (300, 310)}

    @property
    def layouts(self) -> dict[str, Layout]:
        return {"dense": self.layout(self.header.inner, self.header.dim)}

    @property
    def out_bytes(self) -> int:
        return 2 * self.header.inner + 2

    def file_bytes(self) -> int:
        return super().file_bytes() + self.out_bytes

    def heap_bytes(self, workload: Workload) -> int:
        layout = self.layouts["dense"]
        weights = _PIECE_OBJECTS * len(layout.pieces()) + layout.weight_bytes
        return self.object_bytes + weights + 5 * layout.rows + 6 * workload.rank * sum(layout)

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        widest = padded(max(self.header.dim, self.header.inner))
        return {"learner": _LEARNER_OBJECTS, "vectors": 16 * widest}

    def list_calls(self, calls: Calls) -> None:
        layout = self.layouts["dense"]
        calls.call("copy relu prepare" if self.layer else "copy unpack prepare", layout.columns)
        calls.call("copy", layout.columns, times=not self.layer)  # the row
        calls.call("copy", layout.rows)
        calls.forward(layout, "dense")
        calls.call("pack_sum unpack largest softmax" if self.is_last else "pack_sum", layout.rows)
        if calls.workload.training and self.layer:
            calls.backward(layout, "dense")
            calls.call("relu pack relu_gradient unpack", layout.columns)
        elif calls.workload.training:  # nothing before it learns
            calls.call("unpack", layout.columns)
            calls.learn(layout)
