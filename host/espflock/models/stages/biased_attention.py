"""Attention whose four matrices each add a bias, as Qwen2's do. No adapter changes a bias."""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from espflock.models.adapter import Adapter
from espflock.models.cost import Workload, buffer_bytes, sequence_bytes
from espflock.models.llama import Block, Floats, Shape
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.stages import attention
from espflock.models.stages.matrix import Layout, exponent_for
from espflock.models.stages.spec import Calls, Slice
from flockcore.formats import padded


@dataclass(frozen=True, eq=False)
class Bias:
    values: NDArray[np.int16]
    exponent: int

    @classmethod
    def quantise(cls, bias: Floats, factor: float) -> Self:
        values = bias.astype(np.float64) * factor
        exponent = exponent_for(np.abs(values).max(), 32767)
        return cls(np.rint(np.ldexp(values, -exponent)).astype(np.int16), exponent)

    def __bytes__(self) -> bytes:
        return self.values.astype("<i2").tobytes() + struct.pack("<h", self.exponent)

    def bound(self, together: int) -> float:
        """Of an element, even after RoPE has mixed `together` of them."""
        squares = self.values.astype(np.int64).reshape(-1, together) ** 2
        return math.ldexp(math.sqrt(squares.sum(axis=1).max()), self.exponent)


class BiasedAttention(attention.Attention):
    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.key_exponent = spec.header.key_exponent
        biases = {name: spec.sections[f"{name}_bias"] for name in "qkvo"}
        self.biases = {
            n: Vector(b.values.astype(np.int64), np.array([b.exponent])) for n, b in biases.items()
        }

    def projected(self, name: str, inputs: Vector, prepared: Vector) -> Vector:
        return ar.add(super().projected(name, inputs, prepared), self.biases[name])


class Spec(attention.Spec):
    reference_class = BiasedAttention
    object_bytes = attention.Spec.object_bytes + 4
    steps = attention.Spec.steps | {"biased_attention": (370, 0)}

    def completed(self, sections: dict[str, Any], shape: Shape, block: Block) -> dict[str, Any]:
        """A key's bias may dwarf the rest of it, so only the rest gets room for what an adapter adds."""
        biases = {name: Bias.quantise(getattr(block, f"{name}_bias"), self.gain(name)) for name in "qkvo"}

        def exponent(name: str, together: int, headroom: int) -> int:
            bound, least = attention.output_bound(sections[name], sections["norm"], together)
            bound = math.ldexp(bound, headroom) + biases[name].bound(together)
            return max(exponent_for(bound, 32000), least + headroom + 1, biases[name].exponent - 13)

        self.header.key_exponent = exponent("k", 2, attention.HEADROOM)
        self.header.value_exponent = exponent("v", 1, 0)
        return sections | {f"{name}_bias": bias for name, bias in biases.items()}

    def _bias_bytes(self) -> list[int]:
        return [2 * layout.rows + 2 for layout in self.layouts.values()]

    def file_bytes(self) -> int:
        return super().file_bytes() + sum(self._bias_bytes())

    def heap_bytes(self, workload: Workload) -> int:
        return super().heap_bytes(workload) + sequence_bytes(4) + buffer_bytes(*self._bias_bytes())

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        wide = 4 * padded(max(self.header.dim, self.header.inner))
        return super().shared_bytes(workload) | {"vectors": 2 * buffer_bytes(wide)}

    def list_product(self, calls: Calls, layout: Layout, name: str) -> None:
        super().list_product(calls, layout, name)
        calls.call("copy pack_sum", layout.rows)

    def split(self, part: Slice) -> Self:
        own = super().split(part)
        runs = {f"{name}_bias": slice(run.start, run.stop) for name, run in self.runs(part).items()}
        biases = {name: replace(b := own.sections[name], values=b.values[run]) for name, run in runs.items()}
        return replace(own, sections={**own.sections, **biases})
