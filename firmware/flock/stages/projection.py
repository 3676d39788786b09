"""A frozen int8 matrix, with or without an adapter."""

import struct

from flock.kernels.matrix import prepare, product, scale, transposed
from flock.stages.scratch import Scratch, ceil_log2
from flockcore import shard

if False:
    from flock.stages.lora import Lora


class Projection:
    def __init__(self, reader: shard.Reader, scratch: Scratch, rows: int, columns: int) -> None:
        self.scratch = scratch
        self.rows = rows
        self.columns = columns
        self.width = shard.padded(columns)
        self.step = shard.piece_rows(columns)
        self.lora: Lora | None = None
        # 127 * 2**23 < 2**30, which leaves the top bit for the adapter.
        self.bits = min(14, 23 - ceil_log2(columns))
        self.slope_bits = min(14, 23 - ceil_log2(rows))
        self.exponent: int = struct.unpack("<h", reader.take(2))[0]
        self.scales = reader.take(rows)
        self.pieces = [
            reader.take(min(self.step, shard.padded(rows) - row) * self.width)
            for row in range(0, rows, self.step)
        ]

    def prepare(self, exponent: int):
        """Readies `scratch.input` for `forward`, of this projection and of any other with as many columns."""
        scratch = self.scratch
        scratch.input_exponent = exponent
        scratch.ratio_exponent = exponent + prepare(self.columns, self.bits, scratch.input, scratch.ratios)

    def forward(self, out: "shard.Buffer") -> int:
        """Returns the exponent of `out`. An adapter overwrites `scratch.third`."""
        row = 0
        for piece in self.pieces:
            last = min(row + self.step, self.rows)
            product(piece, self.scratch.ratios, out, self.scales, row, last, self.width)
            row = last
        exponent = self.scratch.ratio_exponent + self.exponent + 8
        return self.lora.forward(out, exponent) if self.lora else exponent

    def transposed(self, slope: "shard.Buffer", exponent: int, ratios: "shard.Buffer") -> int:
        """The base matrix's part of the input's gradient, in `scratch.second`. Returns its exponent."""
        scale(self.rows, slope, self.scales, ratios)
        exponent += prepare(self.rows, self.slope_bits, ratios, ratios)
        row = 0
        for piece in self.pieces:
            last = min(row + self.step, self.rows)
            transposed(piece, ratios, self.scratch.second, row, last, self.width)
            row = last
        return exponent + self.exponent + 8

    def backward(self, exponent: int, input_exponent: int, position: int) -> int:
        """From the output's gradient in `scratch.first` to the input's in `scratch.second`.

        Returns the exponent of that. `scratch.input` must hold the input again.
        """
        result = self.transposed(self.scratch.first, exponent, self.scratch.ratios)
        if self.lora:
            return self.lora.pass_back(self.lora.learn(exponent, input_exponent, position), result)
        return result
