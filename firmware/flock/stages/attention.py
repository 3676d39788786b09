"""Grouped-query attention. Backward treats the cached keys and values as constants."""

from flock import stages
from flock.kernels.products import dots, mix
from flock.kernels.vectors import (
    multiply,
    narrow,
    normalise,
    pack,
    remember,
    rotate,
    softmax,
    softmax_backward,
    unpack,
)
from flock.stages.projection import make_room, norm_backward
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix
    from flockcore.formats import Buffer, Header

_ONE = const(0x1FFFFFFF)
_LOWEST = const(-0x100000)  # below any exponent


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    scores = header.inner // header.head_size // header.kv_heads * limits.context
    return 4, max(header.dim, header.inner), scores, scores * limits.training


def read(stage: "Stage", reader: "Reader", limits: "Limits", *o_shape: int) -> None:
    """A slice in tensor mode gives `o_shape`, and may have no heads."""
    reader.begin(stage)
    stage.gain = reader.take(2 * stage.dim + 8)
    packed = (2 * stage.inner + 2) * limits.training
    stage.saved = reader.saved(2 * stage.dim + 6, packed, packed)  # the unit, the query and the mix
    header = reader.header
    size, kv_heads = header.head_size, header.kv_heads
    stage.context = limits.context
    stage.head_size = size
    stage.key_exponent = header.key_exponent
    stage.value_exponent = header.value_exponent
    stage.follows_embedding = header.follows_embedding
    stage.group = stage.inner // size // max(kv_heads, 1)
    stage.steps = reader.take(2 * size)
    stage.q = reader.projection(stage.inner, stage.dim)
    stage.k = reader.matrix(kv_heads * size, stage.dim)
    stage.v = reader.matrix(kv_heads * size, stage.dim)
    stage.o = reader.projection(*(o_shape or (stage.dim, stage.inner)))
    size *= 2 * limits.context
    stage.caches = tuple(  # by slot, then by KV head
        tuple((bytearray(size), bytearray(size)) for _ in range(kv_heads)) for _ in range(limits.slots)
    )


def hand_over() -> "Any":
    own = globals()
    del own["hand_over"]
    return own.pop("needs"), own.pop("read")


class Stage(stages.Stage):
    if False:
        gain: bytearray
        saved: Sequence[Any]
        context: int
        head_size: int
        key_exponent: int
        value_exponent: int
        follows_embedding: bool
        group: int
        steps: bytearray
        q: Matrix
        k: Matrix
        v: Matrix
        o: Matrix
        caches: Sequence[Any]

    def forward(self, chunk: "Chunk", step: int) -> int:
        mixed, out, _, _ = self.scratch.vectors
        self.attend(chunk, mixed)
        pack(
            self.dim, self.o.product(self.o.prepare(mixed, self.value_exponent - 15), out), out, chunk.x, True
        )
        return 0

    def attend(self, chunk: "Chunk", mixed: "Buffer"):
        """Gives each head's mix of values. `mixed` is the first working vector; this uses all four."""
        position, size, group = chunk.positions[0], self.head_size, self.group
        if position >= self.context:
            raise ValueError("context")
        normed, q, k, v = self.scratch.vectors
        scores, count = self.scratch.scores, position + 1
        unit, query, attended = self.saved[position % len(self.saved)]
        prepared = self.q.prepare(normed, normalise(self.dim, _ONE, chunk.x, self.gain, unit, normed))
        exponent = self.q.product(prepared, q) + 1
        key_shift = self.key_exponent - self.k.product(prepared, k) - 1
        value_shift = self.value_exponent - self.v.product(prepared, v)
        rotate(q, position, self.steps, size, self.inner)
        rotate(k, position, self.steps, size, self.k.rows)
        first = 0
        for keys, values in self.caches[chunk.slots[0]]:
            remember(size, key_shift, k, first, keys, position)
            remember(size, value_shift, v, first, values, position)
            self.weigh(q, first * group, exponent, keys, count)
            mix(values, mixed, first * group, scores, count, size, group, False)
            first += size
        if chunk.keep:
            pack(self.inner, exponent, q, query, False)
            pack(self.inner, self.value_exponent - 15, mixed, attended, False)

    def weigh(self, q: "Buffer", first: int, exponent: int, keys: bytearray, count: int):
        """Leaves in `scratch.scores` the Q15 probabilities of each head in the group at `q[first]`."""
        s, size, group = self.scratch, self.head_size, self.group
        narrowed, scores = s.ratios, s.scores
        exponent += narrow(group * size, _LOWEST, q, first, narrowed, 12, 15)
        dots(keys, narrowed, scores, count, size, group)
        softmax(count, exponent + self.key_exponent, scores, group, s.powers, 15)

    def backward(self, chunk: "Chunk", step: int) -> int:
        s, dim = self.scratch, self.dim
        position, size, group = chunk.positions[0], self.head_size, self.group
        if position >= self.context:
            raise ValueError("context")
        x, gradient, by_x, q = s.vectors  # `x` is each projection's input in turn, and `by_x` its gradient
        unit, query, attended = self.saved[position % len(self.saved)]
        exponent = self.o.backward(
            gradient, unpack(dim, chunk.x, gradient), x, unpack(self.inner, attended, x), by_x
        )
        exponent += self.value_exponent + self.key_exponent + 1
        q_exponent = unpack(self.inner, query, q)
        narrowed, by_scores = s.ratios, s.gradients
        count, total, first = position + 1, _LOWEST, 0
        for keys, values in self.caches[chunk.slots[0]]:
            self.weigh(q, first, q_exponent, keys, count)
            offered = exponent + narrow(group * size, _LOWEST, by_x, first, narrowed, 12, 15)
            dots(values, narrowed, by_scores, count, size, group)
            softmax_backward(count, group, s.scores, by_scores)
            total = make_room(gradient, first, total, by_scores, group * count, offered, by_scores)
            mix(keys, gradient, first, by_scores, count, size, group, False)
            first += group * size
        rotate(gradient, -position, self.steps, size, self.inner)
        out = None if self.follows_embedding else by_x
        exponent = self.q.backward(gradient, total + 1, x, multiply(dim, unit, self.gain, x), out)
        if out:
            pack(dim, exponent, out, q, False)
            norm_backward(self, q, unit, chunk.x, True)
        return 0
