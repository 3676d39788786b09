"""A base matrix. Only this module and `narrow_matrix` know how its weights lie, in a file or in a heap."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from espflock.models.cost import buffer_bytes, sequence_bytes
from espflock.models.kernel_costs import Call
from espflock.models.llama import row_runs
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Ints, Vector
from flockcore.formats import padded, piece_rows

MAX_WIDTH = 8192  # Beyond it, a product's inputs would have fewer than 10 bits.
MAX_WEIGHT = 2.0**16  # Keeps every exponent far inside an int16.
PANEL = 16  # rows that lie together

_RECORD = 56  # bytes


def input_bits(terms: int) -> int:
    """Of the inputs to a product, so that the sum stays below 2**30."""
    return min(14, 23 - ar.ceil_log2(terms))


def exponent_for(largest: float, limit: int) -> int:
    """The lowest at which `largest` is below `limit`."""
    return math.frexp(max(largest, 2.0**-200) / limit)[1]


def is_in_panels(run: range, rows: int) -> bool:
    """Whether those of a matrix's rows divide none of its panels."""
    return not run.start % PANEL and (run.stop == rows or not run.stop % PANEL)


class _Size(NamedTuple):
    rows: int
    columns: int


class Layout(_Size):
    """What a matrix of this size takes in int8. Another format of weights is a subclass."""

    bits = 8

    @property
    def weight_bytes(self) -> int:
        return padded(self.rows) * padded(self.columns)

    @property
    def file_bytes(self) -> int:
        return 2 + self.rows + self.weight_bytes

    @property
    @functools.lru_cache(None, typed=True)  # noqa: B019 (a planner asks for few sizes, very often)
    def heap_bytes(self) -> int:
        pieces = [piece.weight_bytes for piece in self.pieces()]
        return _RECORD + sequence_bytes(len(pieces)) + buffer_bytes(self.rows, *pieces)

    def pieces(self, psram: bool = False) -> list[Self]:
        step = piece_rows(self.columns, psram)
        return [self._replace(rows=min(step, self.rows - row)) for row in range(0, self.rows, step)]

    def shared_bytes(self) -> dict[str, int]:
        """What all of a board's matrices of this format share, as `Cost.shared` has it."""
        return {}

    def code_bytes(self) -> dict[str, int]:
        """Likewise for `Cost.code`."""
        return {}

    def decode_calls(self, psram: bool) -> list[Call]:
        """Those that make its pieces ready for products, once for a whole chunk."""
        return []

    def product_calls(self, psram: bool) -> list[Call]:
        return [Call("product", padded(self.columns), piece.rows) for piece in self.pieces(psram)]

    def transposed_calls(self, psram: bool) -> list[Call]:
        panels = (padded(piece.rows) // PANEL for piece in self.pieces(psram))
        calls = [Call("transposed", padded(self.columns), count) for count in panels]
        return [Call("prepare_scaled", self.rows, 1), *calls]

    def row_bytes(self, psram: bool) -> int:
        """That are read to look up one row."""
        return self.columns

    @staticmethod
    def quantise(matrix: NDArray[np.float32], factor: float = 1.0) -> "Matrix":
        """Scales are rounded up before the weights are rounded, so their 8 bits add no error."""
        steps = np.maximum(matrix.max(axis=1), -matrix.min(axis=1)).astype(np.float64) * factor / 127
        exponent = exponent_for(steps.max(), 255)
        scales = np.clip(np.ceil(np.ldexp(steps, -exponent)), 1, 255)
        weights = np.empty(matrix.shape, np.int8)
        for run in row_runs(matrix):
            weights[run] = np.rint(
                np.ldexp(matrix[run].astype(np.float64) * factor, -exponent) / scales[run, None]
            )
        return Matrix(weights, scales.astype(np.uint8), exponent)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Element (i, j) is `weights[i, j] * scales[i] * 2**exponent`."""

    weights: NDArray[np.int8]
    scales: NDArray[np.uint8]
    exponent: int

    def panels(self) -> NDArray[np.uint8]:
        """(panels, padded columns, PANEL), each byte a weight plus 128."""
        padding = [(0, padded(count) - count) for count in self.weights.shape]
        full = np.pad(self.weights, padding).view(np.uint8) ^ np.uint8(128)
        return np.ascontiguousarray(full.reshape(-1, PANEL, full.shape[1]).swapaxes(1, 2))

    def __bytes__(self) -> bytes:
        return struct.pack("<h", self.exponent) + self.scales.tobytes() + self.stored_weights()

    def stored_weights(self) -> bytes:
        return self.panels().tobytes()

    def in_int8(self) -> "Matrix":
        return Matrix(self.weights, self.scales, self.exponent)

    def of_rows(self, run: range) -> "Matrix":
        return Matrix(self.weights[run.start : run.stop], self.scales[run.start : run.stop], self.exponent)

    def of_columns(self, run: range) -> bytes:
        """For a board that adds up its part of each row's sum. They lie transposed, before all the scales."""
        turned = Matrix(self.weights.T, np.zeros(self.weights.shape[1], np.uint8), self.exponent)
        return bytes(turned.of_rows(run)) + self.scales.tobytes()

    def prepare(self, inputs: Vector) -> Vector:
        return ar.prepare(inputs, input_bits(self.weights.shape[1]))

    def product(self, prepared: Vector) -> Vector:
        inputs = prepared.values.reshape(-1, self.weights.shape[1]).astype(np.float64)
        sums = np.empty((len(inputs), len(self.weights)), np.int64)
        for run in row_runs(self.weights):
            sums[:, run] = (ar.word(ar.exact_product(inputs, self.weights[run].T), 30) >> 8) * self.scales[
                run
            ]
        return Vector(
            sums.reshape(*prepared.values.shape[:-1], len(self.weights)),
            prepared.exponent + self.exponent + 8,
        )

    def transposed(self, gradient: Vector, bits: int | None = None) -> Vector:
        """A gradient whose magnitudes have a small sum can keep more `bits` than the rows allow others."""
        scaled = Vector((gradient.values >> 8) * self.scales, gradient.exponent + self.exponent + 8)
        odd = ar.prepare(scaled, bits or input_bits(len(self.weights)))
        inputs = odd.values.reshape(-1, len(self.weights))
        sums = sum(ar.exact_product(inputs[:, run], self.weights[run]) for run in row_runs(self.weights))
        return Vector(
            ar.word(np.reshape(sums, (*odd.values.shape[:-1], self.weights.shape[1])), 30), odd.exponent
        )

    def rows(self, indices: Ints) -> Vector:
        values = self.weights[indices].astype(np.int64) * self.scales[indices, None]
        return Vector(values, np.full((*indices.shape, 1), self.exponent))

    def squared_lengths(self, gain: NDArray[np.int16]) -> NDArray[np.float64]:
        """Of each row, without the exponent, once each column is multiplied by its gain."""
        gained = self.weights.astype(np.int64) * gain
        lengths: NDArray[np.float64] = (gained * gained).sum(axis=1) * self.scales.astype(np.float64) ** 2
        return lengths

    @property
    def product_exponent(self) -> int:
        """The most by which a product's exponent exceeds the matrix's and its inputs' highest bit."""
        return 8 - input_bits(self.weights.shape[1])
