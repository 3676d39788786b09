"""Grouped-query attention. Backward treats the cached keys and values as constants."""

from flock.kernels.attention import remember, rotate, softmax, softmax_backward
from flock.kernels.nonlinear import normalise
from flock.kernels.rows import dots, mix
from flock.kernels.vector import multiply, narrow, pack, unpack
from flock.stages.projection import Projection
from flock.stages.residual import Residual
from flock.stages.scratch import LOWEST, ONE, Scratch, make_room
from flockcore import shard


class Stage(Residual):
    def __init__(self, reader: shard.Reader, scratch: Scratch, adapter: "bytearray | None") -> None:
        super().__init__(reader, scratch)
        self.header = header = reader.header
        size = header.head_size
        self.group = self.inner // size // header.kv_heads
        self.steps = reader.take(2 * size)
        self.q = Projection(reader, scratch, self.inner, self.dim)
        self.k = Projection(reader, scratch, header.kv_heads * size, self.dim)
        self.v = Projection(reader, scratch, header.kv_heads * size, self.dim)
        self.o = Projection(reader, scratch, self.dim, self.inner)
        self.adapt(header, adapter, (self.q, self.o))
        length = 2 * size * scratch.context
        self.caches = [
            [(bytearray(length), bytearray(length)) for _ in range(header.kv_heads)]
            for _ in range(scratch.streams)
        ]

    def forward(self, x: "shard.Buffer", position: int, stream: int):
        s, header, size = self.scratch, self.header, self.header.head_size
        if position >= s.context:
            raise ValueError("context")
        unit, query, attended = self.saved[position % s.slots]
        self.q.prepare(normalise(self.dim, ONE, x, self.gain, unit, s.input))
        q_exponent = self.q.forward(s.first) + 1
        key_shift = header.key_exponent - self.k.forward(s.second) - 1
        value_shift = header.value_exponent - self.v.forward(s.third)
        rotate(s.first, position, self.steps, size, self.inner)
        rotate(s.second, position, self.steps, size, self.k.rows)
        if s.training:
            pack(self.inner, q_exponent, s.first, query, False)
        first = 0
        for keys, values in self.caches[stream]:
            remember(size, key_shift, s.second, first, keys, position)
            remember(size, value_shift, s.third, first, values, position)
            self.weigh(s.first, first * self.group, q_exponent, keys, position + 1)
            mix(values, s.input, first * self.group, s.scores, position + 1, size, self.group, False)
            first += size
        if s.training:
            pack(self.inner, header.value_exponent - 15, s.input, attended, False)
        self.o.prepare(header.value_exponent - 15)
        pack(self.dim, self.o.forward(s.first), s.first, x, True)

    def weigh(self, queries: bytearray, first: int, exponent: int, keys: bytearray, count: int):
        """Leaves in `scratch.scores` each query's Q15 shares, for the group that starts at `queries[first]`."""
        s, size = self.scratch, self.header.head_size
        exponent += narrow(self.group * size, LOWEST, queries, first, s.ratios, 12, 15)
        dots(keys, s.ratios, s.scores, count, size, self.group)
        softmax(count, exponent + self.header.key_exponent, s.scores, self.group, s.powers, 15)

    def backward(self, x: "shard.Buffer", position: int):
        s, header, size = self.scratch, self.header, self.header.head_size
        unit, query, attended = self.saved[position % s.slots]
        exponent = self.o.backward(
            unpack(self.dim, x, s.first), unpack(self.inner, attended, s.input), position
        )
        exponent += header.value_exponent + header.key_exponent + 1
        q_exponent = unpack(self.inner, query, s.third)
        count, total, first = position + 1, LOWEST, 0
        for keys, values in self.caches[0]:
            self.weigh(s.third, first, q_exponent, keys, count)
            offered = exponent + narrow(self.group * size, LOWEST, s.second, first, s.ratios, 12, 15)
            dots(values, s.ratios, s.slopes, count, size, self.group)
            softmax_backward(count, self.group, s.scores, s.slopes)
            total = make_room(s.first, first, total, s.slopes, self.group * count, offered, s.slopes)
            mix(keys, s.first, first, s.slopes, count, size, self.group, False)
            first += self.group * size
        rotate(s.first, -position, self.steps, size, self.inner)
        exponent = multiply(self.dim, unit, self.gain, s.input)
        if not header.follows_embedding:
            pack(self.dim, self.q.backward(total + 1, exponent, position), s.second, s.packed, False)
            s.norm_backward(self.dim, self.gain, unit, x, True)
        elif self.q.lora:
            self.q.lora.learn(total + 1, exponent, position)
