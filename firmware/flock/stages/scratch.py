"""What a board's stages share: working vectors, tables and the workload."""

from array import array

from flock.kernels.nonlinear import normalise_backward
from flock.kernels.vector import multiply, narrow, pack
from flockcore import const, shard

if False:
    from typing import Any

ONE = const(0x1FFFFFFF)  # for `normalise`: no temperature
LOWEST = const(-0x100000)  # below any exponent


def decay(count: int, ratio: int) -> "array[int]":
    """Successive powers of `ratio`, all in Q30."""
    table = array("i", range(count))
    value = 1 << 30
    for i in range(count):
        table[i] = value
        value = value * ratio + (1 << 29) >> 30
    return table


def ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


class Scratch:
    def __init__(
        self, headers: "list[shard.Header]", context: int, in_flight: int, streams: int, training: bool
    ) -> None:
        self.context = context
        self.slots = in_flight if training else 1
        self.streams = streams
        self.training = training
        self.embedding: Any = None  # its matrix, for a tied head
        self.input_exponent = self.ratio_exponent = 0
        width = scores = slopes = 0
        for header in headers:
            width = max(width, header.dim)
            if header.kind == shard.HEAD:
                scores = max(scores, shard.padded(header.inner) + 2)
            elif header.kind != shard.EMBEDDING:
                width = max(width, header.inner)
            if header.kind == shard.ATTENTION:
                slopes = max(slopes, header.inner // header.head_size // header.kv_heads * context)
        size = 4 * shard.padded(width)
        # Wide vectors. Every forward product reads `input`, through `ratios`.
        self.input = bytearray(size)
        self.ratios = bytearray(size + 8)
        self.first = bytearray(size)
        self.second = bytearray(size)
        self.third = bytearray(size)
        self.scores = array("i", range(max(scores, slopes)))
        self.slopes = bytearray(4 * slopes if training else 0)
        # Between an adapter's two factors.
        self.middle = bytearray(4 * shard.MAX_RANK)
        self.middle_slope = bytearray(4 * shard.MAX_RANK)
        self.weights = bytearray(4 * shard.MAX_RANK)
        self.packed = bytearray(2 * width + 2)
        self.powers = array("H", range(256))  # 2**(-i / 256) in Q15
        for i, value in enumerate(decay(256, 1070838486)):
            self.powers[i] = value + 16384 >> 15

    def norm_backward(self, dim: int, gain: bytearray, unit: bytearray, x: "shard.Buffer", add: bool):
        """From the gradient of the norm's output, in `packed`, to that of its input, in `x` or added to it."""
        out = self.first
        pack(dim, multiply(dim, self.packed, gain, out), out, self.packed, False)
        pack(dim, normalise_backward(dim, gain[-2], self.packed, unit, out), out, x, add)


def make_room(
    total: bytearray,
    size: int,
    exponent: int,
    weights: "shard.Buffer",
    count: int,
    offered: int,
    out: bytearray,
) -> int:
    """Narrows `weights` into `out` so that terms made from them can be added to `total`.

    `exponent` is that of `total`, and `offered` that of the terms before narrowing. Returns the one that
    both end with.
    """
    offered += narrow(count, exponent - offered, weights, 0, out, 12, 15)
    if offered > exponent:
        narrow(size, offered - exponent, total, 0, total, 30, 60)
    return offered
