"""Grouped attention with RoPE. The header's `inner` is the width of all query heads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from espflock.models.adapter import Adapter
from espflock.models.cost import Cost, Workload, buffer_bytes, sequence_bytes
from espflock.models.llama import Block, Shape, frequencies
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import LOWEST, Ints, Vector
from espflock.models.reference.stage import Cache, ReferenceStage, drop
from espflock.models.stages.matrix import Layout, Matrix
from espflock.models.stages.norm import LOG2_E, Norm, NormedSpec, ReferenceNorm
from espflock.models.stages.spec import Calls, Exchange, Slice, scratch_bytes

HEADROOM = 2  # bits that a cache keeps free for what an adapter adds


def rope_steps(shape: Shape) -> NDArray[np.uint32]:
    """Each pair's angle a position, in 2**-30 turns."""
    plain = frequencies(shape.rope_base, shape.head_size)
    pairs = zip(plain, shape.rope_divisors or [1] * len(plain), strict=True)
    return np.array([round(2**30 * frequency / Decimal(divisor)) for frequency, divisor in pairs], "<u4")


def output_bound(matrix: Matrix, norm: Norm, together: int) -> tuple[float, int]:
    """Of any output, even after RoPE has mixed `together` rows; and the least exponent of a cache for it.

    The norm's output has a known length, so the Cauchy-Schwarz inequality bounds each output.
    """
    bits, exponent = ar.ceil_log2(len(norm.gain)), matrix.exponent + norm.exponent
    bound = math.sqrt(matrix.squared_lengths(norm.gain).reshape(-1, together).sum(axis=1).max() * 2**bits)
    # The highest exponent that the product can have after RoPE: the shift into the cache is to the right.
    highest = 15 + bits // 2 + 2 + matrix.product_exponent + 1
    return math.ldexp(bound, exponent), highest + 1 + exponent


def cache_exponent(matrix: Matrix, norm: Norm, together: int) -> int:
    """One at which any output fits an int16."""
    bound, least = output_bound(matrix, norm, together)
    return max(math.frexp(bound / 32000)[1], least) if bound else least


class Attention(ReferenceStage):
    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.header, self.steps = spec.header, spec.sections["rope"].astype(np.int64)
        self.norm = ReferenceNorm(spec.sections["norm"])
        self.q, self.k, self.v, self.o = self.projections.values()
        self.key_exponent = self.header.key_exponent + HEADROOM * bool(self.k.lora)
        self.value_exponent = self.header.value_exponent + HEADROOM * bool(self.v.lora)

    def forward(self, x: Vector, cache: Cache) -> Vector:
        header, (*windows, tokens, _) = self.header, x.values.shape
        empty = np.zeros((*windows, header.kv_heads, 0, header.head_size), np.int64)
        keys, values = cache.get(self, (empty, empty))
        self.positions = keys.shape[-2] + np.arange(tokens)[:, None]
        normed = self.norm.forward(x)
        odd = self.q.prepare(normed)
        q, k, v = (self.projected(name, normed, odd) for name in "qkv")
        q, k = (ar.rotate(vector, self.steps, self.positions) for vector in (q, k))
        self.query = ar.pack(q)
        self.keys = np.concatenate([keys, self._split(ar.remember(k, self.key_exponent))], axis=-2)
        self.values = np.concatenate([values, self._split(ar.remember(v, self.value_exponent))], axis=-2)
        cache[self] = self.keys, self.values
        mixed = ar.joined(self._mix(self.values, self._weigh(self._narrow(q))))
        attended = Vector(mixed, np.full((*windows, tokens, 1), self.value_exponent - 15))
        self.attended = ar.pack(attended)
        return ar.pack(self.projected("o", attended, self.o.prepare(attended)), onto=x)

    def projected(self, name: str, inputs: Vector, prepared: Vector) -> Vector:
        """Other kinds of attention go on from the product."""
        return self.projections[name].forward(inputs, prepared)

    def offer(self, name: str, gradient: Vector) -> Vector:
        """From the gradient of what a matrix made of the normed vector, to a part of that vector's."""
        return self.projections[name].backward(gradient, self.norm.normed)

    def backward(self, x: Vector) -> Vector:
        """Of whole windows."""
        tokens = x.values.shape[:-1]
        by_mixed = self._narrow(self.o.backward(ar.unpack(x), ar.unpack(self.attended)))
        query = self._narrow(ar.unpack(self.query))
        probabilities = self._weigh(query)
        by_scores = ar.softmax_backward(probabilities, self._dots(self.values, self.value_exponent, by_mixed))
        count = probabilities.shape[-2] * (self.positions + 1)
        by_query = Vector(np.zeros((*tokens, 0), np.int64), np.full((*tokens, 1), LOWEST))
        for head in range(self.header.kv_heads):
            values, exponent = by_scores.values[..., head, :, :, :], by_scores.exponent[..., head, :, 0, :]
            offered = Vector(values.reshape(*tokens, -1), exponent + self.key_exponent)
            by_query, weights = ar.make_room(by_query, offered, count)
            values[:], exponent[:] = weights.reshape(values.shape), by_query.exponent - self.key_exponent
            mixed = self._mix(self.keys[..., head, :, :], values)
            by_query = Vector(np.concatenate([by_query.values, mixed], axis=-1), by_query.exponent)
        gradient = self.offer("q", ar.rotate(by_query, self.steps, -self.positions))
        if self.header.follows_embedding and not (self.k.lora or self.v.lora):
            return x  # nothing learns from these keys and values, or from anything before them
        by_key = ar.rotate(ar.side_by_side(ar.spread(by_scores, query)), self.steps, -self.positions)
        by_value = ar.side_by_side(ar.spread(Vector(probabilities, np.array(-15)), by_mixed))
        gradient = ar.pack(self.offer("k", ar.unpack(ar.pack(by_key))), onto=ar.pack(gradient))
        gradient = ar.pack(self.offer("v", ar.unpack(ar.pack(by_value))), onto=gradient)
        return ar.pack(self.norm.backward(gradient), onto=x)

    def forget(self) -> None:
        super().forget()
        self.norm.forget()
        drop(self, "query", "keys", "values", "attended")

    def _split(self, values: Ints) -> Ints:
        """(..., KV heads, tokens, the elements that belong to one)"""
        return values.reshape(*values.shape[:-1], self.header.kv_heads, -1).swapaxes(-3, -2)

    def _seen(self) -> NDArray[np.bool_]:
        seen: NDArray[np.bool_] = np.arange(self.keys.shape[-2]) <= self.positions[:, None]
        return seen

    def _narrow(self, wide: Vector) -> Vector:
        """(..., KV heads, tokens, heads that share one, head size). Those heads are narrowed together."""
        values, exponent = ar.narrow(Vector(self._split(wide.values), wide.exponent[..., None, :, :]))
        return Vector(values.reshape(*values.shape[:-1], -1, self.header.head_size), exponent[..., None])

    def _dots(self, rows: Ints, exponent: int, heads: Vector) -> Vector:
        """(..., KV heads, tokens, heads that share one, positions)"""
        *kv_heads, tokens, group, size = heads.values.shape
        dots = ar.exact_product(heads.values.reshape(*kv_heads, -1, size), rows.swapaxes(-2, -1))
        return Vector(dots.reshape(*kv_heads, tokens, group, -1) * self._seen(), heads.exponent + exponent)

    def _weigh(self, query: Vector) -> Ints:
        return ar.softmax(self._dots(self.keys, self.key_exponent, query), 15, self._seen())[0]

    def _mix(self, rows: Ints, weights: Ints) -> Ints:
        *kv_heads, tokens, _, positions = weights.shape
        mixed = ar.exact_product(weights.reshape(*kv_heads, -1, positions), rows)
        return mixed.reshape(*kv_heads, tokens, -1)


class Spec(NormedSpec):
    """`k` carries log2(e) / sqrt(head size), so that scores are base 2."""

    label = "attention {}"
    adapted = ("q", "o", "k", "v")
    divided = "heads"
    reference_class: ClassVar[type[Attention]] = Attention
    object_bytes = 180
    steps = NormedSpec.steps | {"attention": (1020, 1330)}

    @property
    def layouts(self) -> dict[str, Layout]:
        h = self.header
        keys = self.layout(h.kv_heads * h.head_size, h.dim)
        return {"q": self.layout(h.inner, h.dim), "k": keys, "v": keys, "o": self.layout(h.dim, h.inner)}

    @property
    def _group(self) -> int:
        """The heads that share a key."""
        return self.header.inner // self.header.head_size // self.header.kv_heads

    def gain(self, matrix: str) -> float:
        return LOG2_E / math.sqrt(self.header.head_size) if matrix == "k" else 1

    def completed(self, sections: dict[str, Any], shape: Shape, block: Block) -> dict[str, Any]:
        """With those that its kind adds. Also gives its header the exponents of the cache."""
        self.header.key_exponent = cache_exponent(sections["k"], sections["norm"], together=2)
        self.header.value_exponent = cache_exponent(sections["v"], sections["norm"], together=1)
        return sections

    def file_bytes(self) -> int:
        return super().file_bytes() + 2 * self.header.head_size

    @property
    def saved(self) -> tuple[int, ...]:
        return self.header.inner, self.header.inner

    def _has_sums(self, workload: Workload) -> bool:
        learns_here = workload.rank > 0 and bool({"k", "v"} & {*workload.targets})
        return workload.training and (learns_here or not self.header.follows_embedding)

    def heap_bytes(self, workload: Workload) -> int:
        h = self.header

        def rows(extra: int) -> int:
            pair = sequence_bytes(2) + 2 * buffer_bytes(2 * h.head_size * workload.context + extra)
            return sequence_bytes(h.kv_heads) + h.kv_heads * pair

        size = buffer_bytes(2 * h.head_size) + sequence_bytes(workload.streams) + workload.streams * rows(0)
        return super().heap_bytes(workload) + size + self._has_sums(workload) * rows(4)

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        width, scores = max(self.header.dim, self.header.inner), self._group * workload.context
        return scratch_bytes(workload, width, 0, scores) | self.shared_saved(workload)

    def list_calls(self, calls: Calls) -> None:
        h, group, positions = self.header, self._group, (calls.workload.context + 1) / 2
        self._remember(calls)
        for _ in range(calls.workload.forward_passes):
            self._attend(calls)
            self.list_output_calls(calls)
        if not calls.workload.training:
            return
        calls.backward(self.layouts["o"], "o")
        self._weigh(calls)
        calls.call("pack pack unpack unpack rotate", h.inner)
        calls.call("narrow", h.inner / 2)
        calls.call("narrow", group * h.head_size, times=h.kv_heads)
        calls.call("dots", h.head_size, positions, group, times=h.kv_heads)
        calls.call("softmax_backward", positions, group, times=h.kv_heads)
        calls.call("narrow", group * positions, times=h.kv_heads)
        calls.call("unpack", h.dim)
        calls.call("multiply", h.dim, times=len({*"qkv"} & {*calls.adapted}))
        if not self._has_sums(calls.workload):
            calls.call("prepare_scaled", h.inner)
            if "q" in calls.adapted:
                calls.learn(self.layouts["q"])
            return
        calls.call("spread", group, positions * h.head_size, times=2 * h.kv_heads)
        calls.call("recall", h.head_size, times=2 * h.kv_heads)
        calls.call("rotate pack pack unpack unpack", h.kv_heads * h.head_size)
        for name in "qkv":
            calls.backward(self.layouts[name], name)
        calls.call("pack pack_sum pack_sum multiply pack normalise_backward pack_sum", h.dim)

    def list_product(self, calls: Calls, layout: Layout, name: str) -> None:
        calls.forward(layout, name)

    def _remember(self, calls: Calls) -> None:
        h = self.header
        for name in "kv":
            self.list_product(calls, self.layouts[name], name)
        calls.call("rotate", h.kv_heads * h.head_size)
        calls.call("remember", h.head_size, times=2 * h.kv_heads)

    def _attend(self, calls: Calls) -> None:
        calls.call("normalise prepare", self.header.dim)
        self.list_product(calls, self.layouts["q"], "q")
        calls.call("rotate", self.header.inner)
        self._weigh(calls)

    def list_output_calls(self, calls: Calls) -> None:
        self._project(calls, self.header.dim)

    def _weigh(self, calls: Calls) -> None:
        h, group, positions = self.header, self._group, (calls.workload.context + 1) / 2
        calls.call("narrow", group * h.head_size, times=h.kv_heads)
        calls.call("dots mix", h.head_size, positions, group, times=h.kv_heads)
        calls.call("softmax", positions, group, times=h.kv_heads)

    def _project(self, calls: Calls, rows: int) -> None:
        calls.call("prepare", self.header.inner)
        self.list_product(calls, self.layout(rows, self.header.inner), "o")
        calls.call("pack_sum", self.header.dim)

    def widths(self) -> dict[str, int]:
        h = self.header
        return {"groups": h.kv_heads, "heads": h.inner, "rows": h.dim, "heads_a_group": self._group}

    def runs(self, part: Slice) -> dict[str, range]:
        keys = range(part.groups.start * self.header.head_size, part.groups.stop * self.header.head_size)
        return {"q": part.heads, "k": keys, "v": keys, "o": part.rows}

    def slice_cost(self, part: Slice, workload: Workload) -> Cost:
        """That of a stage with the slice's heads, but its `o` takes all heads. No heads count as a group."""
        h = self.header
        one_group = part._replace(groups=range(1), heads=range(h.inner // h.kv_heads))
        like = self.slice_outline(part if part.groups else one_group)
        cost, o = like.cost(workload), self.layout(len(part.rows), h.inner)
        absent = [like.layouts[name] for name in ("o" if part.groups else "qkvo")]
        factor = 2 * workload.rank * h.inner
        heap = o.heap_bytes + factor - sum(layout.heap_bytes for layout in absent)
        heap -= 0 if part.groups else 4 * h.head_size * workload.context
        files = o.weight_bytes + factor - sum(layout.weight_bytes for layout in absent)
        return replace(cost, own_bytes=cost.own_bytes + heap, file_bytes=cost.file_bytes + files)

    def exchanges(self, part: Slice, calls: Calls, boards: int, samples: bool) -> Iterator[Exchange]:
        if part.groups:
            (own := self.slice_outline(part))._remember(calls)
            own._attend(calls)
            calls.by_hand(1, 0)
        yield Exchange(len(part.heads))
        self._project(calls, len(part.rows))
        calls.by_hand(2, 2)
        yield Exchange(len(part.rows))
