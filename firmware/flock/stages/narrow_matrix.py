"""A matrix of 4 or 5 bits a weight. Each piece becomes int8 once for a whole chunk, just before its use."""

# ruff: noqa: E402
import sys

from flock import borrow, forget
from flockcore import const

_KERNEL = const("flock.kernels.narrow_weights")
if _KERNEL not in sys.modules and borrow("flock.tier").choose(True, True)["failed_kernels"]:
    forget(_KERNEL)  # or the next plan would use it unchecked
    raise RuntimeError("kernels failed their check: decode")

from flock.kernels.narrow_weights import decode
from flock.stages.matrix import Matrix
from flockcore.formats import piece_rows

if False:
    from flock.stages.loader import Reader
    from flockcore.formats import Buffer


class NarrowMatrix(Matrix):
    decoded: "Buffer"  # which all matrices share
    weight_bits: int

    def piece(self, index: int) -> "Buffer":
        if index < len(self.pieces):
            stored = self.pieces[index]
        else:
            self.read(self.first_piece + index)
            stored = self.buffer
        rows = min(self.piece_rows, self.rows - index * self.piece_rows)
        decode(stored, self.decoded, (rows + 15 >> 4) * self.width >> 4, self.weight_bits)
        return self.decoded


def read(reader: "Reader") -> NarrowMatrix:
    """The loader fills in what every matrix has."""
    limits = reader.limits
    matrix: NarrowMatrix = limits.new(NarrowMatrix)
    widest = len(limits.chunk.pool[0].input) // 4  # of any matrix, with its padding
    matrix.decoded = reader.shared("decoded", 16 * max(piece_rows(16, limits.roomy), widest))
    matrix.weight_bits = reader.header.bits
    return matrix
