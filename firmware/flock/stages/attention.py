"""Grouped-query attention. Backward treats the cached keys and values as constants."""

from flock.kernels.attention import remember, rotate, softmax, softmax_backward
from flock.kernels.products import dots, mix
from flock.kernels.vectors import multiply, narrow, normalise, pack, unpack
from flock.stages.projection import Learner, make_room, norm_backward
from flockcore import const

if False:
    from flock.stages import Scratch
    from flock.stages.loader import Reader
    from flockcore.formats import Buffer

_ONE = const(0x1FFFFFFF)
_LOWEST = const(-0x100000)  # below any exponent


class Stage(Learner):
    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        super().__init__(reader, scratch)
        header = reader.header
        size, kv_heads = header.head_size, header.kv_heads
        self.head_size = size
        self.key_exponent = header.key_exponent
        self.value_exponent = header.value_exponent
        self.follows_embedding = header.follows_embedding
        self.group = self.inner // size // kv_heads
        self.steps = reader.take(2 * size)
        self.q = reader.matrix(scratch, self.inner, self.dim)
        self.k = reader.matrix(scratch, kv_heads * size, self.dim)
        self.v = reader.matrix(scratch, kv_heads * size, self.dim)
        self.o = reader.matrix(scratch, self.dim, self.inner)
        self.adapted = (self.q, self.o)
        size *= 2 * scratch.context
        self.caches: list[list[tuple[bytearray, bytearray]]] = []  # by stream, then by KV head
        for _ in range(scratch.streams):
            self.caches.append([])
            for _ in range(kv_heads):
                self.caches[-1].append((bytearray(size), bytearray(size)))

    def forward(self, x: "Buffer", position: int, stream: int):
        self.attend(x, position, stream)
        self.o.prepare(self.value_exponent - 15)
        pack(self.dim, self.o.forward(self.scratch.first), self.scratch.first, x, True)

    def attend(self, x: "Buffer", position: int, stream: int):
        """Leaves each head's mix of values in `scratch.input`."""
        s, size = self.scratch, self.head_size
        if position >= s.context:
            raise ValueError("context")
        unit, query, attended = self.saved[position % s.in_flight]
        self.q.prepare(normalise(self.dim, _ONE, x, self.gain, unit, s.input))
        exponent = self.q.forward(s.first) + 1
        key_shift = self.key_exponent - self.k.forward(s.second) - 1
        value_shift = self.value_exponent - self.v.forward(s.third)
        rotate(s.first, position, self.steps, size, self.inner)
        rotate(s.second, position, self.steps, size, self.k.rows)
        if s.training:
            pack(self.inner, exponent, s.first, query, False)
        first = 0
        for keys, values in self.caches[stream]:
            remember(size, key_shift, s.second, first, keys, position)
            remember(size, value_shift, s.third, first, values, position)
            self.weigh(s.first, first * self.group, exponent, keys, position + 1)
            mix(values, s.input, first * self.group, s.scores, position + 1, size, self.group, False)
            first += size
        if s.training:
            pack(self.inner, self.value_exponent - 15, s.input, attended, False)

    def weigh(self, query: bytearray, first: int, exponent: int, keys: bytearray, count: int):
        """Leaves in `scratch.scores` the Q15 probabilities of each head in the group at `query[first]`."""
        s, size = self.scratch, self.head_size
        exponent += narrow(self.group * size, _LOWEST, query, first, s.ratios, 12, 15)
        dots(keys, s.ratios, s.scores, count, size, self.group)
        softmax(count, exponent + self.key_exponent, s.scores, self.group, s.powers, 15)

    def backward(self, x: "Buffer", position: int):
        s, size, group = self.scratch, self.head_size, self.group
        if position >= s.context or not s.training:
            raise ValueError("context")
        unit, query, attended = self.saved[position % s.in_flight]
        gradient = self.o.backward(
            unpack(self.dim, x, s.first), unpack(self.inner, attended, s.input), self.terms
        )
        gradient += self.value_exponent + self.key_exponent + 1
        exponent = unpack(self.inner, query, s.third)
        count, total, first = position + 1, _LOWEST, 0
        for keys, values in self.caches[0]:
            self.weigh(s.third, first, exponent, keys, count)
            offered = gradient + narrow(group * size, _LOWEST, s.second, first, s.ratios, 12, 15)
            dots(values, s.ratios, s.gradients, count, size, group)
            softmax_backward(count, group, s.scores, s.gradients)
            total = make_room(s.first, first, total, s.gradients, group * count, offered, s.gradients)
            mix(keys, s.first, first, s.gradients, count, size, group, False)
            first += group * size
        rotate(s.first, -position, self.steps, size, self.inner)
        onward = not self.follows_embedding
        gradient = self.q.backward(
            total + 1, multiply(self.dim, unit, self.gain, s.input), self.terms, onward
        )
        self.terms += 1
        if onward:
            pack(self.dim, gradient, s.second, s.packed, False)
            norm_backward(s, self.dim, self.gain, unit, x, True)
