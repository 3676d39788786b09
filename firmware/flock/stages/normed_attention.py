"""Attention with an RMSNorm on each head's query and key, before RoPE, as in Qwen3."""

from flock.kernels.language import normalise, normalise_backward, recall, remember
from flock.kernels.vectors import multiply, narrow, pack
from flock.stages import attention
from flock.stages.attention import Attention
from flock.stages.records import int16
from flockcore import const

if False:
    from collections.abc import Sequence

    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flock.stages.token import Token
    from flockcore.formats import Buffer, Header

_LOWEST = const(-0x100000)  # below any exponent
_ONE = const(0x1FFFFFFF)
_UNIT_BITS = const(8)  # above any element of a unit vector
_FIRST_UNIT = const(3)


class NormedAttention(Attention):
    """It also saves each head's unit vector: those of the queries, and then those of the keys."""

    gains: "Sequence[Buffer]"  # of the queries and of the keys
    wide: "Buffer"  # one head
    packed: "Buffer"  # the same
    sum_row: "Buffer"  # the place in `packed` where `recall` reads

    def projected(self, chunk: "Chunk", matrix: "Matrix") -> "Sequence[Token]":
        if chunk.keep and matrix is self.q:  # the cache has the keys, but not their unit vectors
            for token in self.k.product(chunk.tokens):
                self.norm_heads(token, self.k)
        for token in matrix.product(chunk.tokens):
            if matrix is self.q or matrix is self.k:
                self.norm_heads(token, matrix)
        return chunk.tokens

    def norm_heads(self, token: "Token", matrix: "Matrix"):
        """All heads get an exponent that none depends on, so that boards can divide them."""
        size, gain, first = self.head_size, self.gains[0 if matrix is self.q else 1], 0
        top = int16(gain)[size] + _UNIT_BITS
        while first < matrix.rows:
            self.take_head(token.out, first, token.exponent)
            own = normalise(size, _ONE, self.packed, gain, self.unit_at(token, matrix, first), self.wide)
            self.put_head(token.out, first, own, top)
            first += size
        token.exponent = top - 15

    def unit_at(self, token: "Token", matrix: "Matrix", first: int) -> "Buffer":
        first += 0 if matrix is self.q else self.inner
        return self.saved[token.place][first // self.head_size + _FIRST_UNIT]

    def take_head(self, heads: "Buffer", first: int, exponent: int):
        exponent += narrow(self.head_size, _LOWEST, heads, first, self.wide, 16, 60)
        pack(self.head_size, exponent, self.wide, self.packed, False)

    def put_head(self, heads: "Buffer", first: int, exponent: int, top: int) -> int:
        """The heads so far have the exponent `top` - 15. Returns that `top`, which may have risen."""
        exponent += narrow(self.head_size, _LOWEST, self.wide, 0, self.wide, 16, 60) + 1
        remember(self.head_size, 1, self.wide, 0, self.sum_row, 0)
        recall(self.head_size, top - exponent, self.packed, 0, heads, first)
        return max(top, exponent)

    def offer(self, chunk: "Chunk", matrix: "Matrix", token: "Token", exponent: int):
        x, gradient = chunk.vectors
        if matrix is not self.v:
            exponent = self.heads_backward(token, matrix, gradient, exponent)
        normed = multiply(self.dim, self.saved[token.place][0], self.gain, x) if matrix.a else 0
        matrix.prepare_gradient(token, gradient, exponent, x, normed)

    def heads_backward(self, token: "Token", matrix: "Matrix", gradient: "Buffer", exponent: int) -> int:
        """Takes the gradient back through the norms, and returns its exponent."""
        size, gain, top, first = self.head_size, self.gains[0 if matrix is self.q else 1], _LOWEST, 0
        while first < matrix.rows:
            self.take_head(gradient, first, exponent)
            pack(size, multiply(size, self.packed, gain, self.wide), self.wide, self.packed, False)
            unit = self.unit_at(token, matrix, first)
            own = normalise_backward(size, int16(gain)[size + 3], self.packed, unit, self.wide)
            top = self.put_head(gradient, first, own, top)
            first += size
        return top - 15


needs = attention.needs


def read(reader: "Reader", limits: "Limits", *o_shape: int) -> NormedAttention:
    header: Header = reader.header
    size = header.head_size
    units = (2 * size + 6,) * (header.inner // size + header.kv_heads)
    stage: NormedAttention = attention.read(reader, limits, *o_shape, kind=NormedAttention, saved=units)
    stage.gains = [reader.take(2 * size + 8) for _ in range(2)]
    stage.wide = reader.shared("wide", 4 * size)
    stage.packed = packed = reader.shared("packed", 2 * size + 4)
    stage.sum_row = memoryview(packed)[4:]
    stage.key_exponent = header.key_exponent  # no adapter makes a unit vector longer
    return stage
