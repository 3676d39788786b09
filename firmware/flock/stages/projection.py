"""A frozen int8 matrix, with or without an adapter, and the norm before it."""

import struct

from flock.kernels.products import prepare, product, transposed
from flock.kernels.vectors import multiply, normalise_backward, pack
from flockcore import shard

if False:
    from flock.stages import Scratch
    from flock.stages.lora import Factor


def ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


def norm_backward(s: "Scratch", dim: int, gain: bytearray, unit: bytearray, x: "shard.Buffer", add: bool):
    """From the gradient of a norm's output, in `s.packed`, to that of its input, in `x` or added to it."""
    pack(dim, multiply(dim, s.packed, gain, s.first), s.first, s.packed, False)
    pack(dim, normalise_backward(dim, gain[-2], s.packed, unit, s.first), s.first, x, add)


class Projection:
    def __init__(self, reader: shard.Reader, scratch: "Scratch", rows: int, columns: int) -> None:
        self.scratch = scratch
        self.rows = rows
        self.columns = columns
        self.width = shard.padded(columns)
        self.step = shard.piece_rows(columns)
        self.factors: list[Factor] = []  # A and B
        # 127 * 2**23 < 2**30, which leaves the top bit for the adapter.
        self.bits = min(14, 23 - ceil_log2(columns))
        self.slope_bits = min(14, 23 - ceil_log2(rows))
        self.exponent: int = struct.unpack("<h", reader.take(2))[0] + 8  # products use scale / 256
        self.scales = reader.take(rows)
        self.pieces = []
        for row in range(0, rows, self.step):
            self.pieces.append(reader.take(min(self.step, shard.padded(rows) - row) * self.width))

    def prepare(self, exponent: int):
        """Readies `scratch.input` for `forward`, of this projection and of any other with as many columns."""
        s = self.scratch
        s.exponent = exponent
        s.shift = prepare(self.columns, self.bits, s.input, 0, s.ratios)

    def forward(self, out: "shard.Buffer") -> int:
        """Returns the exponent of `out`. An adapter overwrites `scratch.third`."""
        s, row = self.scratch, 0
        for piece in self.pieces:
            product(piece, s.ratios, out, self.scales, row, min(row + self.step, self.rows), self.width)
            row += self.step
        exponent = s.exponent + s.shift + self.exponent
        if self.factors:
            a, b = self.factors
            return b.expand(a.middle, s.exponent + a.reduce(s.input, s.third) - 14, out, exponent)
        return exponent

    def transposed(self, slope: "shard.Buffer", exponent: int, ratios: "shard.Buffer") -> int:
        """The base matrix's part of the input's gradient, in `scratch.second`. Returns its exponent."""
        exponent += prepare(self.rows, self.slope_bits, slope, self.scales, ratios)
        row = 0
        for piece in self.pieces:
            transposed(piece, ratios, self.scratch.second, row, min(row + self.step, self.rows), self.width)
            row += self.step
        return exponent + self.exponent

    def backward(self, slope: int, exponent: int, position: int, onward: bool = True) -> int:
        """From the output's gradient in `scratch.first`, which is lost, to the input's in `scratch.second`.

        `scratch.input` must hold the input again. Takes the exponents of `first` and `input`, and returns
        that of `second`. Without `onward`, only the adapter's gradients are summed.
        """
        s = self.scratch
        result = self.transposed(s.first, slope, s.ratios) if onward else 0
        if self.factors:
            a, b = self.factors
            slope += b.reduce(s.first, s.first) - 14
            exponent += a.reduce(s.input, s.third) + slope
            b.gather(a.middle, s.first, exponent, position)
            a.gather(b.middle, s.third, exponent, position)
            if onward:
                return a.expand(b.middle, slope, s.second, result)
        return result
