"""A board's slices of the stages. Where a whole vector shares an exponent, the boards agree on it."""

import struct
from array import array

from flock.kernels.attention import draw, softmax
from flock.kernels.products import dots, outer, prepare, transposed
from flock.kernels.vectors import narrow, normalise, pack, rescale, swiglu, tally
from flock.stages import attention, head
from flock.stages.feedforward import SIGMOIDS
from flock.stages.projection import Learner, ceil_log2
from flockcore import const

if False:
    from typing import Any

    from flock.jobs import Text
    from flock.modes.tensor import Task, TensorWorker
    from flock.stages import Scratch
    from flock.stages.loader import Reader

_ONE = const(0x1FFFFFFF)


class Attention(attention.Stage):
    """Some groups of heads, or none, and some rows of the output's matrix."""

    def __init__(
        self, reader: "Reader", s: "Scratch", shard: "TensorWorker", rows: "list[int]", heads: "list[int]"
    ):
        """`heads` gives the place of its own among the values of all heads, and the number of those."""
        Learner.__init__(self, reader, s)
        header = reader.header
        self.shard = shard
        self.rows = rows
        self.first = heads[0]
        self.head_size = size = header.head_size
        self.key_exponent = header.key_exponent
        self.value_exponent = header.value_exponent
        self.group = self.inner // size // max(header.kv_heads, 1)
        self.steps = reader.take(2 * size)
        self.q = reader.matrix(s, self.inner, self.dim)
        self.k = reader.matrix(s, header.kv_heads * size, self.dim)
        self.v = reader.matrix(s, header.kv_heads * size, self.dim)
        self.o = reader.matrix(s, rows[1] - rows[0], heads[1])
        self.adapted = (self.q, self.o)
        size *= 2 * s.context
        self.caches = [[(bytearray(size), bytearray(size)) for _ in range(header.kv_heads)]]

    def run(self, x: bytearray, position: int) -> "Task":
        s, first, end = self.scratch, self.first, self.first + self.inner
        mixed, out = memoryview(s.input), memoryview(s.first)
        if self.inner:
            self.attend(x, position, 0)
            mixed[4 * first : 4 * end] = s.input[: 4 * self.inner]
        yield from self.shard.exchange(mixed, first, end)
        self.o.prepare(self.value_exponent - 15)
        exponent = self.o.forward(out[4 * self.rows[0] :])
        yield from self.shard.exchange(out, self.rows[0], self.rows[1])
        pack(self.dim, exponent, out, x, True)


class FeedForward(Learner):
    """Some rows of `gate` and `up`, and those columns of `down`, which its file holds as rows."""

    def __init__(self, reader: "Reader", s: "Scratch", shard: "TensorWorker", hidden: int) -> None:
        super().__init__(reader, s)
        self.shard = shard
        self.gate = reader.matrix(s, self.inner, self.dim)
        self.up = reader.matrix(s, self.inner, self.dim)
        self.down = down = reader.matrix(s, self.inner, self.dim)
        down.scales = reader.take(self.dim)
        down.rows, down.columns = self.dim, self.inner
        down.bits = min(14, 23 - ceil_log2(hidden))
        self.adapted = (self.gate, self.up, down)
        self.packed = (bytearray(2 * self.inner + 4), bytearray(2 * self.inner + 4))

    def activate(self, exponents: "tuple[int, int]", agreed: "list[int] | None") -> int:
        """Fills `scratch.input`, and returns its exponent. A last element imposes `agreed` exponents."""
        s, count = self.scratch, self.inner
        for at, wide in enumerate((s.first, s.second)):
            peak = agreed[at] - exponents[at] + 15 if agreed else 0
            struct.pack_into("<i", wide, 4 * count, (1 << peak) >> 1)
            pack(count + 1, exponents[at], wide, self.packed[at], False)
        return int(swiglu(count + 1, False, self.packed[0], self.packed[1], s.input, SIGMOIDS))

    def run(self, x: bytearray, position: int) -> "Task":
        s, shard, down, count = self.scratch, self.shard, self.down, self.inner
        self.gate.prepare(normalise(self.dim, _ONE, x, self.gain, self.saved[0][0], s.input))
        wide = self.gate.forward(s.first), self.up.forward(s.second)
        hidden = self.activate(wide, None)
        own = hidden + prepare(count, down.bits, s.input, 0, s.ratios)  # the exponent of the odd inputs
        packed = [struct.unpack_from("<h", each, 2 * count + 2)[0] for each in self.packed]
        gates, ups, odds = yield from shard.compare(packed[0], packed[1], own)
        if packed != [max(gates), max(ups)]:
            hidden = self.activate(wide, [max(gates), max(ups)])
            own = hidden + prepare(count, down.bits, s.input, 0, s.ratios)
        # The coarser rounding seldom changes `odd`. So the sums go out at once, with what would show that.
        odd, sums, notes = max(odds), memoryview(s.second), 4 * self.dim
        while True:
            prepare(count, down.bits - max(odd - own, 0), s.input, 0, s.ratios)
            for at, piece in enumerate(down.pieces):
                transposed(
                    piece, s.ratios, sums, at * down.step, min((at + 1) * down.step, count), down.width
                )
            coarse = max(odd - hidden + down.bits - 13, 0)
            mass = tally(count, coarse, s.input, 0, True) + count if down.factors and own <= odd else 0
            sums[notes : notes + 4 * len(odds)] = bytes(4 * len(odds))
            struct.pack_into("<i", sums, notes + 4 * shard.place, own)
            struct.pack_into("<i", sums, notes + 4 * len(odds), mass)
            yield from shard.exchange(sums, 0, self.dim + len(odds) + 1, True)
            *odds, mass = struct.unpack_from("<%di" % (len(odds) + 1), sums, notes)
            if max(odds) == odd:
                break
            odd = max(odds)
        rescale(self.dim, sums, down.scales)
        exponent = odd + down.exponent
        if down.factors:
            a, b = down.factors
            shift = max(odd - hidden + down.bits - 12, ceil_log2(mass + 1) + coarse - 15)
            narrow(count, shift, s.input, 0, s.third, 30, 60)
            dots(a.masters, s.third, a.middle, a.rank, count, 1)
            yield from shard.exchange(memoryview(a.middle), 0, a.rank, True)
            exponent = b.expand(a.middle, hidden + shift - 14, s.second, exponent)
        pack(self.dim, exponent, sums, x, True)


class Head(head.Stage):
    """The embedding and the head, for the tokens from `first` on."""

    def __init__(
        self, reader: "Reader", s: "Scratch", shard: "TensorWorker", embedding: "Any", first: int
    ) -> None:
        super().__init__(reader, s)
        self.shard = shard
        self.embedding = embedding
        self.first = first

    def embed(self, x: bytearray, token: int) -> "Task":
        words, token = len(x) >> 2, token - self.first
        if 0 <= token < self.table.rows:
            self.embedding.embed(x, token)
        yield from self.shard.exchange(memoryview(x), words * (token < 0), words * (token < self.table.rows))

    def choose(self, x: bytearray, job: "Text", position: int) -> "Task":
        s, shard, rows = self.scratch, self.shard, self.table.rows
        exponent = self.logits(x, job.temperature)
        tops, tokens = yield from shard.compare(s.scores[self.top], self.first + self.top)
        likeliest = tokens[tops.index(max(tops))]
        if not job.temperature:
            return likeliest
        s.scores[rows] = max(tops)  # which the softmax then measures all against
        tail = softmax(rows + 1, exponent, s.scores, 1, s.powers, 0)
        totals, tails = yield from shard.compare(tally(rows, 0, s.scores, 0, True), tail)
        total, drop = sum(totals) + (sum(tails) >> 15), 0
        while total > 65536:
            total = total + 1 >> 1
            drop += 1
        outer(s.scores, s.scores, array("i", (0x20000000 // total - 1,)), 1, rows)
        narrow(rows, drop, s.scores, 0, s.scores, 30, 60)
        self.limits[1] = 0
        mass, masses = 0x20000000, None
        if job.top_k:
            masses = yield from self.limiting(job.top_k, False)
            mass = sum(masses)
        if job.top_p:
            masses = yield from self.limiting((mass * job.top_p >> 15) + 1, True)
            mass = sum(masses)
        if not masses:
            (masses,) = yield from shard.compare(tally(rows, 0, s.scores, 0, True))
        self.limits[0] = sum(masses[: shard.place])
        drawn = draw(rows, job.seed, s.scores, mass, job.number, position, self.limits)
        (tokens,) = yield from shard.compare(-1 if drawn < 0 else self.first + drawn)
        return likeliest if max(tokens) < 0 else max(tokens)

    def limiting(self, wanted: int, by_mass: bool) -> "Task":
        """As `flock.stages.limits`, for two bits in each exchange. Gives each board's sum."""
        shard, rows, probabilities, least = self.shard, self.table.rows, self.scratch.scores, 0
        for bit in range(28, -1, -2):
            own = [tally(rows, 0, probabilities, least | step << bit, by_mass) for step in (1, 2, 3)]
            totals = yield from shard.compare(*own)
            least |= sum(sum(each) >= wanted for each in totals) << bit
        equal = tally(rows, 0, probabilities, least, False) - tally(rows, 0, probabilities, least + 1, False)
        own = [
            tally(rows, 0, probabilities, least + 1, by_mass),
            tally(rows, 0, probabilities, least + 1, True),
            equal,
        ]
        above, masses, equals = yield from shard.compare(*own)
        ties = (wanted - sum(above) - 1) // (least if by_mass and least else 1) + 1
        self.limits[1] = least
        self.limits[2] = ties - sum(equals[: shard.place])
        for place, count in enumerate(equals):
            masses[place] += least * max(min(count, ties), 0)
            ties -= count
        return masses
