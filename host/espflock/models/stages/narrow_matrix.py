"""A base matrix of 4 or 5 bits a weight. Each weight stands for an int8 value, and products use only that.

A group is one column of a panel. Its 16 weights share a byte, its `grid`, which gives a step and a centre.
A weight is a signed code, and its value is `code * step + centre`. docs/reference/formats.md has the bytes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.models.cost import buffer_bytes
from espflock.models.kernel_costs import Call
from espflock.models.stages.matrix import PANEL, Layout, Matrix, is_in_panels
from flockcore.formats import padded, piece_rows

_TILE = PANEL * PANEL  # weights
_MORE_WORDS = 16  # bytes of its record
_STEPS_BYTES = 300  # of heap
_KERNEL_BYTES = 1_900  # likewise, with its machine code in the largest tier


def steps_and_centres(grids: NDArray[Any], bits: int) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    signed = grids.astype(np.int8).astype(np.int16)
    return (signed & 255 >> bits) + 1, signed >> 2


class _NarrowLayout(Layout):
    # Planners cache by layout, and a tuple would equal that of the same size in another format.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, self.bits))

    @property
    def tiles(self) -> int:
        return padded(self.rows) * padded(self.columns) // _TILE

    @property
    def weight_bytes(self) -> int:
        return self.tiles * (PANEL + _TILE * self.bits // 8)

    @property
    def heap_bytes(self) -> int:
        return super().heap_bytes + _MORE_WORDS

    def shared_bytes(self) -> dict[str, int]:
        decoded = buffer_bytes(max(piece_rows(PANEL), padded(self.columns)) * PANEL)
        return {"decoded weights": decoded, "steps of narrow_matrix": _STEPS_BYTES}

    def code_bytes(self) -> dict[str, int]:
        return {"narrow_weights": _KERNEL_BYTES}

    def row_bytes(self, psram: bool) -> int:
        return self._replace(rows=min(self.rows, piece_rows(self.columns, psram))).weight_bytes

    def decode_calls(self, psram: bool) -> list[Call]:
        kernel = "decode" if self.bits == 4 else "decode_5"
        return [Call(kernel, piece.tiles * PANEL, 1) for piece in self.pieces(psram)]


class FourBits(_NarrowLayout):
    bits = 4


class FiveBits(_NarrowLayout):
    bits = 5


LAYOUTS: dict[int, type[Layout]] = {each.bits: each for each in (FourBits, FiveBits, Layout)}


@dataclass(frozen=True, eq=False)
class NarrowMatrix(Matrix):
    """`weights` are the values. Where the last panel has padding, its grids have a code for 0."""

    grids: NDArray[np.uint8]  # (panels, columns)
    bits: int

    def stored_weights(self) -> bytes:
        grids = np.pad(self.grids, [(0, 0), (0, -self.grids.shape[1] % PANEL)])
        steps, centres = steps_and_centres(grids[..., None], self.bits)
        signed = (self.panels().astype(np.int16) - 128 - centres) // steps
        codes = signed.astype(np.uint8).reshape(-1, PANEL, PANEL)  # (tiles, columns, rows)
        nibbles = codes >> self.bits - 4 & 15
        parts = [grids.reshape(-1, 1, PANEL), nibbles[:, 0::2] | nibbles[:, 1::2] << 4]
        if self.bits == 5:
            parts.append(np.packbits(codes & 1, axis=1, bitorder="little"))
        return np.concatenate(parts, axis=1).tobytes()

    def of_rows(self, run: range) -> "NarrowMatrix":
        """Only whole panels."""
        if not is_in_panels(run, len(self.weights)):
            raise ValueError(f"{run} divides a panel")
        rows, panels = slice(run.start, run.stop), slice(run.start // PANEL, padded(run.stop) // PANEL)
        return replace(self, weights=self.weights[rows], scales=self.scales[rows], grids=self.grids[panels])
