"""Attention with an RMSNorm on each head's query and key, before RoPE, as in Qwen3."""

import math
from typing import Any

import numpy as np

from espflock.models.adapter import Adapter
from espflock.models.cost import BLOCK, ENTRY, Workload, buffer_bytes, sequence_bytes
from espflock.models.llama import Block, NormedBlock, Shape
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.stages import attention
from espflock.models.stages.matrix import Layout, exponent_for
from espflock.models.stages.norm import ReferenceNorm, quantise_norm
from espflock.models.stages.spec import Calls

_UNIT_BITS = 8  # above any element of a unit vector
_MOST_BALANCING = 2.0**8


class NormedAttention(attention.Attention):
    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.key_exponent = spec.header.key_exponent  # no adapter makes a unit vector longer
        self.norms = {name: ReferenceNorm(spec.sections[f"{name}_norm"]) for name in "qk"}

    def projected(self, name: str, inputs: Vector, prepared: Vector) -> Vector:
        """All heads get an exponent that none depends on, so that boards can divide them."""
        out = super().projected(name, inputs, prepared)
        if not (norm := self.norms.get(name)):
            return out
        top = np.full_like(out.exponent, norm.norm.exponent + _UNIT_BITS)
        return _put_heads(norm.forward(self._take_heads(out)), top)

    def offer(self, name: str, gradient: Vector) -> Vector:
        if norm := self.norms.get(name):
            gradient = _put_heads(norm.backward(self._take_heads(gradient)), np.array([ar.LOWEST]))
        return super().offer(name, gradient)

    def forget(self) -> None:
        super().forget()
        for norm in self.norms.values():
            norm.forget()

    def _take_heads(self, wide: Vector) -> Vector:
        """(..., tokens, heads, head size), each packed by itself."""
        heads = wide.values.reshape(*wide.values.shape[:-1], -1, self.header.head_size)
        return ar.pack(_narrowed(Vector(heads, wide.exponent[..., None])))


def _narrowed(heads: Vector) -> Vector:
    shift = ar.narrowing(heads.values, 16, 60)
    return Vector(ar.rounded(heads.values, shift), heads.exponent + shift)


def _put_heads(heads: Vector, top: ar.Ints) -> Vector:
    """Side by side in a wide vector, whose exponent is `top` - 15 unless a head needs more."""
    values, exponent = _narrowed(heads)
    rows = ar.remember(Vector(values, np.array([0])), 1)
    top = np.maximum(top, (exponent + 1).max(axis=-2))
    wide = ar.down(rows << 15, top[..., None] - exponent - 1)
    return Vector(wide.reshape(*wide.shape[:-2], -1), top - 15)


class Spec(attention.Spec):
    """The keys' norm carries the factor that makes scores base 2, since it would undo one in `k`."""

    reference_class = NormedAttention
    object_bytes = attention.Spec.object_bytes + 16 + 3 * ENTRY + BLOCK
    steps = attention.Spec.steps | {"normed_attention": (620, 390)}

    def gain(self, matrix: str) -> float:
        return 1

    def completed(self, sections: dict[str, Any], shape: Shape, block: Block) -> dict[str, Any]:
        """A pair's two gains may differ a hundredfold. Only their product counts, so each gets its root."""
        assert isinstance(block, NormedBlock)
        q, k = (np.abs(gain).reshape(-1, 2).max(axis=1) + 2.0**-60 for gain in (block.q_gain, block.k_gain))
        balance = np.sqrt(k / q).clip(1 / _MOST_BALANCING, _MOST_BALANCING).repeat(2)
        queries = quantise_norm(block.q_gain * balance, shape.norm_epsilon)
        keys = quantise_norm(block.k_gain / balance, shape.norm_epsilon, super().gain("k"))
        bound = max(int(np.abs(keys.gain).max()), 1 << 14) * math.sqrt(2 ** ar.ceil_log2(shape.head_size))
        self.header.key_exponent = exponent_for(bound, 32000) + keys.exponent
        self.header.value_exponent = attention.cache_exponent(sections["v"], sections["norm"], together=1)
        return sections | {"q_norm": queries, "k_norm": keys}

    def file_bytes(self) -> int:
        return super().file_bytes() + 2 * (2 * self.header.head_size + 8)

    @property
    def saved(self) -> tuple[int, ...]:
        h = self.header
        return *super().saved, *[h.head_size + 2] * (h.inner // h.head_size + h.kv_heads)

    def heap_bytes(self, workload: Workload) -> int:
        gains = sequence_bytes(2) + 2 * buffer_bytes(2 * self.header.head_size + 8)
        return super().heap_bytes(workload) + gains

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        size = self.header.head_size
        return super().shared_bytes(workload) | {"one head": buffer_bytes(4 * size, 2 * size + 4)}

    def list_product(self, calls: Calls, layout: Layout, name: str) -> None:
        super().list_product(calls, layout, name)
        if name in "qk":
            self._each_head(calls, layout, "normalise")

    def list_calls(self, calls: Calls) -> None:
        super().list_calls(calls)
        for _ in range(calls.workload.forward_passes - 1):
            self.list_product(calls, self.layouts["k"], "k")
        for name in "qk"[: calls.workload.training + self._has_sums(calls.workload)]:
            self._each_head(calls, self.layouts[name], "multiply pack normalise_backward")

    def _each_head(self, calls: Calls, layout: Layout, kernels: str) -> None:
        size = self.header.head_size
        calls.call(f"narrow pack {kernels} narrow remember recall", size, times=layout.rows // size)
