"""Grouped-query attention.

A window comes back last token first. Each query adds its part to the `sums`, which are the gradients of all
keys and values that it saw. So when a token's turn comes, those of its own key and value are complete.
"""

from flock import stages
from flock.kernels.language import normalise, recall, remember, rotate, softmax_backward, spread
from flock.kernels.products import dots, mix
from flock.kernels.vectors import multiply, narrow, pack, softmax, unpack
from flock.stages.projection import make_room, norm_backward
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix, Token
    from flockcore.formats import Buffer, Header

_ONE = const(0x1FFFFFFF)
_LOWEST = const(-0x100000)  # below any exponent
_HEADROOM = const(2)  # bits that a cache keeps free for what an adapter adds


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    scores = header.inner // header.head_size // header.kv_heads * limits.context
    return 2 * limits.training, max(header.dim, header.inner), 0, scores, scores * limits.training


def read(stage: "Stage", reader: "Reader", limits: "Limits", *o_shape: int) -> None:
    """A slice in tensor mode gives `o_shape`, and may have no heads."""
    reader.begin(stage)
    stage.gain = reader.take(2 * stage.dim + 8)
    packed = 2 * stage.inner + 2
    stage.saved = reader.saved(2 * stage.dim + 6, packed, packed)  # the unit, the query and the mix
    header = reader.header
    size, kv_heads = header.head_size, header.kv_heads
    stage.context = limits.context
    stage.head_size = size
    stage.group = stage.inner // size // max(kv_heads, 1)
    stage.steps = reader.take(2 * size)
    outward, shared = (stage.inner, stage.dim), (kv_heads * size, stage.dim)
    inward: Any = o_shape or (stage.dim, stage.inner)
    q, o, k, v = [
        reader.adapter(*shape) for shape in (outward, inward, shared, shared)
    ]  # in the blob's order
    stage.q = reader.matrix(*outward, factors=q)
    stage.k = reader.matrix(*shared, factors=k)
    stage.v = reader.matrix(*shared, factors=v)
    stage.o = reader.matrix(inward[0], inward[1], o)
    stage.key_exponent = header.key_exponent + _HEADROOM * bool(k)
    stage.value_exponent = header.value_exponent + _HEADROOM * bool(v)

    def rows(extra: int) -> "Any":
        """Of keys and of values, by KV head."""
        length = 2 * size * limits.context + extra
        return tuple((bytearray(length), bytearray(length)) for _ in range(kv_heads))

    stage.caches = tuple(rows(0) for _ in range(limits.slots))
    # Windows come back one after another, so they share the sums. Before the first layer, nothing learns.
    stage.sums = rows(4) if limits.training and (k or v or not header.follows_embedding) else ()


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
        group: int
        steps: bytearray
        q: Matrix
        k: Matrix
        v: Matrix
        o: Matrix
        caches: Sequence[Any]
        sums: Sequence[Any]

    def forward(self, chunk: "Chunk", step: int) -> int:
        self.attend(chunk)
        if chunk.last is not self:
            for token in chunk.tokens:
                self.o.prepare(token, self.value_exponent - 15)
            for token in self.o.product(chunk.tokens):
                pack(self.dim, token.exponent, token.out, token.x, True)
        return 0

    def attend(self, chunk: "Chunk"):
        """Leaves each head's mix of values in a token's `input`."""
        tokens, caches = chunk.tokens, self.caches[chunk.slot]
        size, group, scores = self.head_size, self.group, self.scratch.scores
        for token in tokens:
            if token.position >= self.context:
                raise ValueError("context")
            unit = self.saved[token.number][0]
            self.q.prepare(token, normalise(self.dim, _ONE, token.x, self.gain, unit, token.input))
        if not chunk.keep:
            for token in self.k.product(tokens):
                rotate(token.out, token.position, self.steps, size, self.k.rows)
                self.remember(token, self.key_exponent - 1, caches, 0)
            for token in self.v.product(tokens):
                self.remember(token, self.value_exponent, caches, 1)
        for token in self.q.product(tokens):
            _, query, attended = self.saved[token.number]
            exponent, count, first = token.exponent + 1, token.position + 1, 0
            rotate(token.out, token.position, self.steps, size, self.inner)
            if chunk.keep:
                pack(self.inner, exponent, token.out, query, False)
            for keys, values in caches:
                self.weigh(token.out, first, exponent, keys, count)
                mix(values, token.input, first, scores, count, size, group, False)
                first += group * size
            if chunk.keep:
                pack(self.inner, self.value_exponent - 15, token.input, attended, False)

    def remember(self, token: "Token", exponent: int, caches: "Any", which: int):
        first = 0
        for pair in caches:
            remember(self.head_size, exponent - token.exponent, token.out, first, pair[which], token.position)
            first += self.head_size

    def weigh(self, q: "Buffer", first: int, exponent: int, keys: bytearray, count: int) -> int:
        """Leaves in `scratch.scores` the Q15 probabilities of each head in the group at `q[first]`.

        Those heads are narrowed into the start of `q`, and it returns their exponent.
        """
        s, size, group = self.scratch, self.head_size, self.group
        exponent += narrow(group * size, _LOWEST, q, first, q, 12, 15)
        dots(keys, q, s.scores, count, size, group)
        softmax(count, exponent + self.key_exponent, s.scores, group, s.powers, 15, False)
        return exponent

    def backward(self, chunk: "Chunk", step: int) -> int:
        """A token's `input` gathers the packed gradient of the normed vector."""
        dim, tokens = self.dim, chunk.tokens
        x, gradient = self.scratch.vectors
        for token in tokens:
            exponent = unpack(self.inner, self.saved[token.number][2], x)
            self.o.prepare_gradient(token, gradient, unpack(dim, token.x, gradient), x, exponent)
        for token in self.o.transposed(tokens):
            self.offer(self.q, token, self.attend_backward(token, self.caches[chunk.slot]))
        if not self.sums:
            return 0
        for token in self.q.transposed(tokens):
            pack(dim, token.exponent, token.out, token.input, False)
            self.offer(self.k, token, unpack(self.k.rows, self.saved[token.number][1], gradient))
        for token in self.k.transposed(tokens):
            pack(dim, token.exponent, token.out, token.input, True)
            self.offer(self.v, token, unpack(self.v.rows, self.saved[token.number][2], gradient))
        for token in self.v.transposed(tokens):
            norm_backward(self, token, True)
        return 0

    def offer(self, matrix: "Matrix", token: "Token", exponent: int):
        """Prepares the gradient, in the second shared vector, of what `matrix` made of the normed vector."""
        x, gradient = self.scratch.vectors
        normed = multiply(self.dim, self.saved[token.number][0], self.gain, x) if matrix.factors else 0
        matrix.prepare_gradient(token, gradient, exponent, x, normed)

    def attend_backward(self, token: "Token", caches: "Any") -> int:
        """From the gradient of the mixes, in the token's `out`, to that of its query, in the second vector.

        Returns its exponent. The packed gradients of the key and the value replace the saved query and mix.
        """
        s, size, group = self.scratch, self.head_size, self.group
        q, by_query = s.vectors
        by_mixed, by_key, by_value = token.out, token.input, token.ratios
        _, query, attended = self.saved[token.number]
        q_exponent, position, by_scores = unpack(self.inner, query, q), token.position, s.gradients
        count = position + 1
        total = of_key = of_value = _LOWEST  # the three gradients' exponents
        for head in range(len(caches)):
            keys, values = caches[head]
            first = head * group * size
            exponent = self.weigh(q, first, q_exponent, keys, count) - self.key_exponent
            mixed = token.exponent + narrow(group * size, _LOWEST, by_mixed, first, by_mixed, 12, 15)
            dots(values, by_mixed, by_scores, count, size, group)
            softmax_backward(count, group, s.scores, by_scores)
            offered = mixed + self.value_exponent + self.key_exponent + 1
            total = make_room(by_query, first, total, by_scores, group * count, offered, by_scores)
            mix(keys, by_query, first, by_scores, count, size, group, False)
            if self.sums:
                keys, values = self.sums[head]
                exponent = spread(size, total + exponent, by_scores, q, count, group, keys)
                recall(size, of_key - exponent, keys, position, by_key, head * size)
                of_key = max(of_key, exponent)
                exponent = spread(size, mixed - 15, s.scores, by_mixed, count, group, values)
                recall(size, of_value - exponent, values, position, by_value, head * size)
                of_value = max(of_value, exponent)
        if self.sums:
            rotate(by_key, -position, self.steps, size, self.k.rows)
            pack(self.k.rows, of_key - 14, by_key, query, False)
            pack(self.v.rows, of_value - 15, by_value, attended, False)
        rotate(by_query, -position, self.steps, size, self.inner)
        return total + 1
