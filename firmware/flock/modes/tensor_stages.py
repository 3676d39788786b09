"""A board's slices of the stages. Where a whole vector shares an exponent, the boards agree on it."""

import struct
from array import array

from flock import borrow
from flock.kernels.language import draw, normalise, swiglu, tally
from flock.kernels.products import dots, outer, prepare
from flock.kernels.vectors import largest, narrow, pack, softmax
from flock.stages import Stage, attention, head
from flock.stages.matrix import ceil_log2
from flockcore import const

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.jobs import Text
    from flock.stages import Chunk
    from flock.stages.matrix import Token

    Task = Generator[bool, None, Any]  # yields False while it waits

_ONE = const(0x1FFFFFFF)

SIGMOIDS = borrow("flock.stages.feedforward").SIGMOIDS


def _product(matrix: "Any", chunk: "Chunk", out: "Any", transposed: bool = False) -> int:
    """Into `out`, whose bytes can be exchanged, in place of the token's own. Returns its exponent."""
    token = chunk.tokens[0]
    own, token.out = token.out, out
    (matrix.transposed if transposed else matrix.product)(chunk.tokens)
    token.out = own
    return int(token.exponent)


class Attention(attention.Stage):
    """Some groups of heads, or none, and some rows of the output's matrix."""

    def __init__(self, reader: "Any", worker: "Any", plan: "dict[str, Any]") -> None:
        self.worker = worker
        self.rows = rows = plan["rows"]
        self.first, columns = plan["heads"]  # its place among the values of all heads, and their number
        attention.read(self, reader, reader.limits, rows[1] - rows[0], columns)

    def run(self, chunk: "Chunk") -> "Task":
        token = chunk.tokens[0]
        mixed, first, end = memoryview(token.input), self.first, self.first + self.inner
        if self.inner:
            self.attend(chunk)
            mixed[4 * first : 4 * end] = mixed[: 4 * self.inner]
        yield from self.worker.exchange(mixed, first, end)
        self.o.prepare(token, self.value_exponent - 15)
        out, (first, end) = memoryview(self.scratch.vectors[0]), self.rows
        exponent = _product(self.o, chunk, out)
        out[4 * first : 4 * end] = out[: 4 * (end - first)]
        yield from self.worker.exchange(out, first, end)
        pack(self.dim, exponent, out, chunk.x, True)


class FeedForward(Stage):
    """Some rows of `gate` and `up`, and those columns of `down`."""

    def __init__(self, reader: "Any", worker: "Any", plan: "dict[str, Any]") -> None:
        reader.begin(self)
        self.worker = worker
        self.gain = reader.take(2 * self.dim + 8)
        self.unit = reader.shared(0, 2 * self.dim + 6)
        self.gate = reader.projection(self.inner, self.dim)
        self.up = reader.projection(self.inner, self.dim)
        self.down = reader.columns(self.dim, self.inner, plan["sizes"][0])
        self.packed = (bytearray(2 * self.inner + 4), bytearray(2 * self.inner + 4))

    def activate(self, exponents: "tuple[int, int]", agreed: "list[int] | None") -> int:
        """From the gate and `up` in the shared vectors to the token's `input`; gives its exponent.

        A last element imposes `agreed` exponents.
        """
        vectors, count = self.scratch.vectors, self.inner
        for at in range(2):
            peak = agreed[at] - exponents[at] + 15 if agreed else 0
            struct.pack_into("<i", vectors[at], 4 * count, (1 << peak) >> 1)
            pack(count + 1, exponents[at], vectors[at], self.packed[at], False)
        return int(
            swiglu(count + 1, False, self.packed[0], self.packed[1], self.scratch.tokens[0].input, SIGMOIDS)
        )

    def run(self, chunk: "Chunk") -> "Task":
        worker, down, count, token = self.worker, self.down, self.inner, chunk.tokens[0]
        x, ratios, narrowed = token.input, token.ratios, token.out  # `x` is the normed, and then the hidden
        gate, up = self.scratch.vectors
        self.gate.prepare(token, normalise(self.dim, _ONE, chunk.x, self.gain, self.unit, x))
        wide = _product(self.gate, chunk, gate), _product(self.up, chunk, up)
        hidden = self.activate(wide, None)
        own = hidden + prepare(count, down.bits, x, 0, ratios)  # the exponent of the odd inputs
        packed = [struct.unpack_from("<h", each, 2 * count + 2)[0] for each in self.packed]
        gates, ups, odds = yield from worker.compare(packed[0], packed[1], own)
        if packed != [max(gates), max(ups)]:
            hidden = self.activate(wide, [max(gates), max(ups)])
            own = hidden + prepare(count, down.bits, x, 0, ratios)
        # The coarser rounding seldom changes `odd`. So the sums go out at once, with what would show that.
        odd, sums, notes = max(odds), memoryview(up), 4 * self.dim
        while True:
            prepare(count, down.bits - max(odd - own, 0), x, 0, ratios)
            _product(down, chunk, sums, True)
            coarse = max(odd - hidden + down.bits - 13, 0)
            mass = tally(count, coarse, x, 0, True) + count if down.factors and own <= odd else 0
            sums[notes : notes + 4 * len(odds)] = bytes(4 * len(odds))
            struct.pack_into("<i", sums, notes + 4 * worker.place, own)
            struct.pack_into("<i", sums, notes + 4 * len(odds), mass)
            yield from worker.exchange(sums, 0, self.dim + len(odds) + 1, True)
            *odds, mass = struct.unpack_from("<%di" % (len(odds) + 1), sums, notes)
            if max(odds) == odd:
                break
            odd = max(odds)
        exponent = odd + down.scale(sums)
        if down.factors:
            a, b = down.factors
            shift = max(odd - hidden + down.bits - 12, ceil_log2(mass + 1) + coarse - 15)
            narrow(count, shift, x, 0, narrowed, 30, 60)
            dots(a.masters, narrowed, a.middle, a.rank, count, 1)
            yield from worker.exchange(memoryview(a.middle), 0, a.rank, True)
            exponent = b.expand(a.middle, hidden + shift - 14, sums, exponent)
        pack(self.dim, exponent, sums, chunk.x, True)


class Head(head.Stage):
    """The embedding and the head, for the tokens from `first` on."""

    def __init__(self, reader: "Any", worker: "Any", plan: "dict[str, Any]") -> None:
        head.read(self, reader, reader.limits)
        self.worker = worker
        self.embedding = reader.earlier[0]
        self.first = plan["first_token"]

    def embed(self, chunk: "Chunk", token: int) -> "Task":
        words, token = len(chunk.x) >> 2, token - self.first
        if 0 <= token < self.inner:
            struct.pack_into("<H", chunk.x, 0, token)
            self.embedding.forward(chunk, 0)
        yield from self.worker.exchange(chunk.x, words * (token < 0), words * (token < self.inner))

    def choose(self, token: "Token", job: "Text") -> "Task":
        scores, worker, rows = token.out, self.worker, self.table.rows
        self.prepare(token, job.temperature)
        self.table.product(self.scratch.tokens)
        top = largest(rows, scores)
        tops, tokens = yield from worker.compare(scores[top], self.first + top)
        likeliest = tokens[tops.index(max(tops))]
        if not job.temperature:
            return likeliest
        scores[rows] = max(tops)  # which the softmax then measures all against
        tail = softmax(rows + 1, token.exponent, scores, 1, self.scratch.powers, 0, False)
        totals, tails = yield from worker.compare(tally(rows, 0, scores, 0, True), tail)
        total, drop = sum(totals) + (sum(tails) >> 15), 0
        while total > 65536:
            total = total + 1 >> 1
            drop += 1
        outer(scores, scores, array("i", (0x20000000 // total - 1,)), 1, rows)
        narrow(rows, drop, scores, 0, scores, 30, 60)
        self.bounds[1] = 0
        mass, masses = 0x20000000, None
        if job.top_k:
            masses = yield from self.limiting(job.top_k, False)
            mass = sum(masses)
        if job.top_p:
            masses = yield from self.limiting((mass * job.top_p >> 15) + 1, True)
            mass = sum(masses)
        if not masses:
            (masses,) = yield from worker.compare(tally(rows, 0, scores, 0, True))
        self.bounds[0] = sum(masses[: worker.place])
        drawn = draw(rows, job.seed, scores, mass, job.number, token.position, self.bounds)
        (tokens,) = yield from worker.compare(-1 if drawn < 0 else self.first + drawn)
        return likeliest if max(tokens) < 0 else max(tokens)

    def limiting(self, wanted: int, by_mass: bool) -> "Task":
        """As `flock.stages.sampling`, for two bits in each exchange. Gives each board's sum."""
        worker, rows, probabilities, least = self.worker, self.table.rows, self.scratch.tokens[0].out, 0
        for bit in range(28, -1, -2):
            own = [tally(rows, 0, probabilities, least | step << bit, by_mass) for step in (1, 2, 3)]
            totals = yield from worker.compare(*own)
            least |= sum(sum(each) >= wanted for each in totals) << bit
        equal = tally(rows, 0, probabilities, least, False) - tally(rows, 0, probabilities, least + 1, False)
        own = [
            tally(rows, 0, probabilities, least + 1, by_mass),
            tally(rows, 0, probabilities, least + 1, True),
            equal,
        ]
        above, masses, equals = yield from worker.compare(*own)
        ties = (wanted - sum(above) - 1) // (least if by_mass and least else 1) + 1
        self.bounds[1] = least
        self.bounds[2] = ties - sum(equals[: worker.place])
        for place, count in enumerate(equals):
            masses[place] += least * max(min(count, ties), 0)
            ties -= count
        return masses
