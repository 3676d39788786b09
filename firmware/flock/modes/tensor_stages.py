"""A board's slices of the stages. Where a whole vector shares an exponent, the boards agree on it."""

import struct
from array import array

from flock.kernels.language import draw, normalise, swiglu, tally
from flock.kernels.products import dots, outer, prepare
from flock.kernels.vectors import copy, largest, narrow, pack, softmax
from flockcore import const

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.jobs import Text
    from flock.stages import attention, embedding, head
    from flock.stages.chunk import Chunk
    from flock.stages.token import Token

    Task = Generator[bool, None, Any]  # yields False while it waits

_ONE = const(0x1FFFFFFF)


def call_steps(record: "Any", name: str, *arguments: "Any") -> None:
    """Runs a compiled method, which takes numbers and records."""
    sequencer = record.sequencer
    for at, argument in enumerate(arguments, sequencer.start(record, name)):
        sequencer.words[at] = sequencer.word(argument)
    while sequencer.resume() is None:
        pass


def _product(worker: "Any", matrix: "Any", count: int, out: "Any") -> int:
    """Its `count` elements go to `out`, whose bytes can be exchanged. Returns their exponent."""
    token = worker.tokens[0]
    call_steps(matrix, "product", worker.lone)
    copy(2 * count, token.out, out)
    return int(token.exponent)


class Attention:
    """Some groups of heads, or none, and some rows of the output's matrix."""

    def __init__(self, worker: "Any", plan: "dict[str, Any]", stage: "attention.Attention") -> None:
        self.worker, self.stage = worker, stage
        self.rows = plan["rows"]
        self.first = plan["heads"][0]  # its place among the values of all heads

    def run(self, chunk: "Chunk", token: "Token") -> "Task":
        stage = self.stage
        mixed, first, end = memoryview(token.input), self.first, self.first + stage.inner
        if first < end:
            call_steps(stage, "attend", chunk)
            mixed[4 * first : 4 * end] = mixed[: 4 * (end - first)]
        yield from self.worker.exchange(mixed, first, end)
        call_steps(stage.o, "prepare", token, stage.value_exponent - 15)
        out, (first, end) = memoryview(chunk.vectors[0]), self.rows
        exponent = _product(self.worker, stage.o, end - first, out[4 * first :])
        yield from self.worker.exchange(out, first, end)
        pack(stage.dim, exponent, out, token.x, True)


class FeedForward:
    """Some rows of `gate` and `up`, and those columns of `down`."""

    def __init__(self, worker: "Any", plan: "dict[str, Any]", reader: "Any", sigmoids: "array[int]") -> None:
        self.worker, self.sigmoids = worker, sigmoids
        self.dim, self.inner = dim, inner = reader.header.dim, reader.header.inner
        self.gain = reader.take(2 * dim + 8)
        self.unit = reader.shared(0, 2 * dim + 6)
        self.gate = reader.projection(inner, dim)
        self.up = reader.projection(inner, dim)
        self.down, self.factors = reader.columns(dim, inner, plan["sizes"][0]), reader.adapter(dim, inner)
        self.packed = (bytearray(2 * inner + 4), bytearray(2 * inner + 4))

    def activate(self, exponents: "tuple[int, int]", agreed: "list[int] | None") -> int:
        """From the gate and `up` in the shared vectors to the token's `input`; gives its exponent.

        A last element imposes `agreed` exponents.
        """
        vectors, count = self.worker.chunk.vectors, self.inner
        for at in range(2):
            peak = agreed[at] - exponents[at] + 15 if agreed else 0
            struct.pack_into("<i", vectors[at], 4 * count, (1 << peak) >> 1)
            pack(count + 1, exponents[at], vectors[at], self.packed[at], False)
        hidden = self.worker.tokens[0].input
        return int(swiglu(count + 1, False, self.packed[0], self.packed[1], hidden, self.sigmoids))

    def run(self, chunk: "Chunk", token: "Token") -> "Task":
        worker, down, count = self.worker, self.down, self.inner
        x, ratios = token.input, token.ratios  # `x` is the normed, and then the hidden
        gate, up = chunk.vectors
        call_steps(self.gate, "prepare", token, normalise(self.dim, _ONE, token.x, self.gain, self.unit, x))
        wide = _product(worker, self.gate, count, gate), _product(worker, self.up, count, up)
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
            call_steps(down, "transposed", worker.lone)
            copy(2 * self.dim, token.out, sums)
            coarse = max(odd - hidden + down.bits - 13, 0)
            mass = tally(count, coarse, x, 0, True) + count if self.factors and own <= odd else 0
            sums[notes : notes + 4 * len(odds)] = bytes(4 * len(odds))
            struct.pack_into("<i", sums, notes + 4 * worker.place, own)
            struct.pack_into("<i", sums, notes + 4 * len(odds), mass)
            yield from worker.exchange(sums, 0, self.dim + len(odds) + 1, True)
            *odds, mass = struct.unpack_from("<%di" % (len(odds) + 1), sums, notes)
            if max(odds) == odd:
                break
            odd = max(odds)
        copy(2 * self.dim, sums, token.out)
        call_steps(down, "scale", token, odd)
        if self.factors:
            a, b = self.factors
            shift = max(odd - hidden + down.bits - 12, len(bin(mass)) - 2 + coarse - 15)
            narrow(count, shift, x, 0, gate, 30, 60)
            dots(a.masters, gate, token.middle, a.rank, count, 1)
            yield from worker.exchange(memoryview(token.middle), 0, a.rank, True)
            token.offered = hidden + shift - 14
            call_steps(b, "expand", token)
        pack(self.dim, token.exponent, token.out, token.x, True)


class Head:
    """The embedding and the head, for the tokens from `first` on."""

    def __init__(
        self, worker: "Any", plan: "dict[str, Any]", stage: "head.Head", first: "embedding.Embedding"
    ) -> None:
        self.worker, self.stage, self.embedding = worker, stage, first
        self.rows, self.bounds = stage.inner, stage.bounds
        self.first = plan["first_token"]

    def embed(self, token: "Token", number: int) -> "Task":
        words, row = len(token.x) >> 2, number - self.first
        if 0 <= row < self.rows:
            call_steps(self.embedding, "look_up", token, row)
        yield from self.worker.exchange(token.x, words * (row < 0), words * (row < self.rows))

    def choose(self, chunk: "Chunk", token: "Token", job: "Text") -> "Task":
        scores, worker, rows = token.out, self.worker, self.rows
        call_steps(self.stage, "temper", token, job.temperature)
        call_steps(self.stage.table, "product", worker.lone)
        top = largest(rows, scores)
        tops, tokens = yield from worker.compare(scores[top], self.first + top)
        likeliest = tokens[tops.index(max(tops))]
        if not job.temperature:
            return likeliest
        scores[rows] = max(tops)  # which the softmax then measures all against
        tail = softmax(rows + 1, token.exponent, scores, 1, chunk.powers, 0, False)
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
        """As `keep_largest` of a whole head, for two bits in each exchange. Gives each board's sum."""
        worker, rows, probabilities, least = self.worker, self.rows, self.worker.tokens[0].out, 0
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
