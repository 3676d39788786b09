"""A board's slices of the blocks. Where a whole vector shares an exponent, the boards agree on it."""

import struct

from flock.kernels.language import normalise, swiglu, tally
from flock.kernels.products import dots, prepare
from flock.kernels.vectors import copy, narrow, pack
from flock.modes.tensor_exchanges import call_steps, slowly_call_steps
from flockcore import const

if False:
    from array import array
    from typing import Any

    from flock.modes.tensor_exchanges import Task
    from flock.stages import attention
    from flock.stages.chunk import Chunk
    from flock.stages.token import Token

_ONE = const(0x1FFFFFFF)


def _product(worker: "Any", matrix: "Any", count: int, out: "Any", biased: "Any" = None) -> "Task":
    """Its `count` elements go to `out`, whose bytes can be exchanged. Gives their exponent."""
    token = worker.tokens[0]
    yield from slowly_call_steps(matrix, "product", worker.lone)
    if biased:
        call_steps(biased, "add_bias", token, matrix)
    copy(2 * count, token.out, out)
    return token.exponent


class Attention:
    """Some groups of heads, or none, and some rows of the output's matrix."""

    def __init__(self, worker: "Any", plan: "dict[str, Any]", stage: "attention.Attention") -> None:
        self.worker, self.stage = worker, stage
        self.rows = plan["rows"]
        self.biased = stage if plan["kind"] == "biased_attention" else None
        self.first = plan["heads"][0]  # its place among the values of all heads

    def run(self, chunk: "Chunk", token: "Token") -> "Task":
        stage = self.stage
        mixed, first, end = memoryview(token.input), self.first, self.first + stage.inner
        if first < end:
            yield from slowly_call_steps(stage, "attend", chunk)
            mixed[4 * first : 4 * end] = mixed[: 4 * (end - first)]
        yield from self.worker.exchange(mixed, 4 * first, 4 * end)
        call_steps(stage.o, "prepare", token, stage.value_exponent - 15)
        out, (first, end) = memoryview(chunk.vectors[0]), self.rows
        exponent = yield from _product(self.worker, stage.o, end - first, out[4 * first :], self.biased)
        yield from self.worker.exchange(out, 4 * first, 4 * end)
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
        wide = (
            (yield from _product(worker, self.gate, count, gate)),
            (yield from _product(worker, self.up, count, up)),
        )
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
            yield from slowly_call_steps(down, "transposed", worker.lone)
            copy(2 * self.dim, token.out, sums)
            coarse = max(odd - hidden + down.bits - 13, 0)
            mass = tally(count, coarse, x, 0, True) + count if self.factors and own <= odd else 0
            sums[notes : notes + 4 * len(odds)] = bytes(4 * len(odds))
            struct.pack_into("<i", sums, notes + 4 * worker.place, own)
            struct.pack_into("<i", sums, notes + 4 * len(odds), mass)
            yield from worker.exchange(sums, 0, notes + 4 * len(odds) + 4, True)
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
            yield from worker.exchange(memoryview(token.middle), 0, 4 * a.rank, True)
            token.offered = hidden + shift - 14
            call_steps(b, "expand", token)
        pack(self.dim, token.exponent, token.out, token.x, True)
