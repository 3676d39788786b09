"""Grouped-query attention.

A window comes back last token first. Each query adds its part to the `sums`, which are the gradients of all
keys and values that it saw. So when a token's turn comes, those of its own key and value are complete.
"""

from flock.kernels.language import recall, remember, rotate, softmax_backward, spread
from flock.kernels.products import dots, mix
from flock.kernels.vectors import multiply, narrow, pack, softmax, unpack
from flock.stages.factor import make_room
from flock.stages.normed import Normed
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flock.stages.token import Token
    from flockcore.formats import Buffer, Header

    Rows = Sequence[Sequence[Buffer]]  # for each KV head: of its keys, and of its values

_LOWEST = const(-0x100000)  # below any exponent
_HEADROOM = const(2)  # bits that a cache keeps free for what an adapter adds


class Attention(Normed):
    """It saves the query and the mix of each token."""

    context: int
    head_size: int
    group: int  # the heads that share a key
    key_exponent: int
    value_exponent: int
    steps: "Buffer"  # of RoPE
    q: "Matrix"
    k: "Matrix"
    v: "Matrix"
    o: "Matrix"
    caches: "Sequence[Rows]"  # by slot
    sums: "Sequence[Sequence[Buffer]]"

    def forward(self, chunk: "Chunk"):
        self.attend(chunk)
        if chunk.last is not self:
            for token in chunk.tokens:
                self.o.prepare(token, self.value_exponent - 15)
            for token in self.projected(chunk, self.o):
                pack(self.dim, token.exponent, token.out, token.x, True)

    def attend(self, chunk: "Chunk"):
        """Leaves each head's mix of values in a token's `input`."""
        assert 0 <= chunk.position <= self.context - chunk.count
        caches, size = self.caches[chunk.slot], self.head_size
        for token in chunk.tokens:
            self.norm(token, self.q)
        if not chunk.keep:
            for token in self.projected(chunk, self.k):
                rotate(token.out, token.position, self.steps, size, self.k.rows)
                self.remember(token, self.key_exponent - 1 - token.exponent, caches, 0)
            for token in self.projected(chunk, self.v):
                self.remember(token, self.value_exponent - token.exponent, caches, 1)
        for token in self.projected(chunk, self.q):
            saved, exponent, count, first = (
                self.saved[token.place],
                token.exponent + 1,
                token.position + 1,
                0,
            )
            rotate(token.out, token.position, self.steps, size, self.inner)
            if chunk.keep | chunk.kept:
                pack(self.inner, exponent, token.out, saved[1], False)
            for cache in caches:
                self.weigh(chunk, token.out, first, exponent, cache[0], count)
                mix(cache[1], token.input, first, chunk.scores, count, size, self.group, False)
                first += self.group * size
            if chunk.keep | chunk.kept:
                pack(self.inner, self.value_exponent - 15, token.input, saved[2], False)

    def projected(self, chunk: "Chunk", matrix: "Matrix") -> "Sequence[Token]":
        """Other kinds of attention go on from the product."""
        return matrix.product(chunk.tokens)

    def remember(self, token: "Token", shift: int, caches: "Rows", which: int):
        first = 0
        for cache in caches:
            remember(self.head_size, shift, token.out, first, cache[which], token.position)
            first += self.head_size

    def weigh(
        self, chunk: "Chunk", q: "Buffer", first: int, exponent: int, keys: "Buffer", count: int
    ) -> int:
        """Leaves in the chunk's `scores` the Q15 probabilities of each head in the group at `q[first]`.

        Those heads are narrowed into the start of `q`, and it returns their exponent.
        """
        exponent += narrow(self.group * self.head_size, _LOWEST, q, first, q, 12, 15)
        dots(keys, q, chunk.scores, count, self.head_size, self.group)
        softmax(count, exponent + self.key_exponent, chunk.scores, self.group, chunk.powers, 15, False)
        return exponent

    def backward(self, chunk: "Chunk"):
        """A token's `input` gathers the packed gradient of the normed vector."""
        x, gradient = chunk.vectors
        for token in chunk.tokens:
            exponent = unpack(self.inner, self.saved[token.place][2], x)
            self.o.prepare_gradient(token, gradient, unpack(self.dim, token.x, gradient), x, exponent)
        for token in self.o.transposed(chunk.tokens):
            self.offer(chunk, self.q, token, self.attend_backward(chunk, token))
        if not self.sums:
            return
        for token in self.q.transposed(chunk.tokens):
            pack(self.dim, token.exponent, token.out, token.input, False)
            self.offer(chunk, self.k, token, unpack(self.k.rows, self.saved[token.place][1], gradient))
        for token in self.k.transposed(chunk.tokens):
            pack(self.dim, token.exponent, token.out, token.input, True)
            self.offer(chunk, self.v, token, unpack(self.v.rows, self.saved[token.place][2], gradient))
        for token in self.v.transposed(chunk.tokens):
            self.norm_backward(token, True)

    def offer(self, chunk: "Chunk", matrix: "Matrix", token: "Token", exponent: int):
        """Prepares the gradient, in the second shared vector, of what `matrix` made of the normed vector."""
        x, gradient = chunk.vectors
        normed = multiply(self.dim, self.saved[token.place][0], self.gain, x) if matrix.a else 0
        matrix.prepare_gradient(token, gradient, exponent, x, normed)

    def attend_backward(self, chunk: "Chunk", token: "Token") -> int:
        """From the gradient of the mixes, in the token's `out`, to that of its query, in the second vector.

        Returns its exponent. The packed gradients of the key and the value replace the saved query and mix.
        """
        size, group, count = self.head_size, self.group, token.position + 1
        q, by_query = chunk.vectors
        by_mixed, by_key, by_value, by_scores = token.out, token.input, token.ratios, chunk.gradients
        query = self.saved[token.place][1]
        attended = self.saved[token.place][2]
        q_exponent, head = unpack(self.inner, query, q), 0
        total = of_key = of_value = _LOWEST  # the three gradients' exponents
        for cache in self.caches[chunk.slot]:
            own = head * size
            first = own * group
            exponent = self.weigh(chunk, q, first, q_exponent, cache[0], count) - self.key_exponent
            mixed = token.exponent + narrow(group * size, _LOWEST, by_mixed, first, by_mixed, 12, 15)
            dots(cache[1], by_mixed, by_scores, count, size, group)
            softmax_backward(count, group, chunk.scores, by_scores)
            offered = mixed + self.value_exponent + self.key_exponent + 1
            total = make_room(by_query, first, total, by_scores, group * count, offered, by_scores)
            mix(cache[0], by_query, first, by_scores, count, size, group, False)
            if self.sums:
                sums = self.sums[head]
                exponent = spread(size, total + exponent, by_scores, q, count, group, sums[0])
                recall(size, of_key - exponent, sums[0], token.position, by_key, own)
                of_key = max(of_key, exponent)
                exponent = spread(size, mixed - 15, chunk.scores, by_mixed, count, group, sums[1])
                recall(size, of_value - exponent, sums[1], token.position, by_value, own)
                of_value = max(of_value, exponent)
            head += 1
        if self.sums:
            rotate(by_key, -token.position, self.steps, size, self.k.rows)
            pack(self.k.rows, of_key - 14, by_key, query, False)
            pack(self.v.rows, of_value - 15, by_value, attended, False)
        rotate(by_query, -token.position, self.steps, size, self.inner)
        return total + 1


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    scores = header.inner // header.head_size // header.kv_heads * limits.context
    return 2 * limits.training, max(header.dim, header.inner), 0, scores, scores * limits.training


def read(
    reader: "Reader", limits: "Limits", *o_shape: int, kind: "Any" = Attention, saved: "Any" = ()
) -> "Any":
    """A slice in tensor mode gives `o_shape`, and may have no heads. Another `kind` may have more `saved`."""
    stage, header = reader.begin(kind), reader.header
    dim, inner, size, kv_heads = header.dim, header.inner, header.head_size, header.kv_heads
    stage.gain = reader.take(2 * dim + 8)
    stage.saved = reader.saved(2 * dim + 6, 2 * inner + 2, 2 * inner + 2, *saved)
    stage.context = limits.context
    stage.head_size = size
    stage.group = inner // size // max(kv_heads, 1)
    stage.steps = reader.take(2 * size)
    outward, shared = (inner, dim), (kv_heads * size, dim)
    inward: Any = o_shape or (dim, inner)
    q, o, k, v = [reader.adapter(*shape) for shape in (outward, inward, shared, shared)]  # the blob's order
    stage.q = reader.matrix(*outward, factors=q)
    stage.k = reader.matrix(*shared, factors=k)
    stage.v = reader.matrix(*shared, factors=v)
    stage.o = reader.matrix(inward[0], inward[1], o)
    stage.key_exponent = header.key_exponent + _HEADROOM * bool(k)
    stage.value_exponent = header.value_exponent + _HEADROOM * bool(v)

    def rows(extra: int) -> "Rows":
        length = 2 * size * limits.context + extra
        return [(bytearray(length), bytearray(length)) for _ in range(kv_heads)]

    stage.caches = [rows(0) for _ in range(limits.slots)]
    # Windows come back one after another, so they share the sums. Before the first layer, nothing learns.
    stage.sums = rows(4) if limits.training and (k or v or not header.follows_embedding) else ()
    return stage
