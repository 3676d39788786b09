"""A frozen int8 matrix, its MicroLoRA adapter, and the base of the stages that have one.

An adapted projection's output gains B(A(input)). They share a module, as each module costs heap.
"""

import struct
from binascii import crc32

from flock.kernels.attention import softmax
from flock.kernels.products import dots, mix, outer, prepare, product, transposed
from flock.kernels.updates import consolidate, descend, scale
from flock.kernels.vectors import multiply, narrow, normalise_backward, pack
from flockcore import const

if False:
    from flock.stages import Scratch
    from flock.stages.loader import Reader
    from flockcore.formats import Buffer

_LOWEST = const(-0x100000)  # below any exponent
_MAX_GAP = const(0x100000)  # 256 bits, in Q12


def ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


def seal(blob: bytearray) -> bytearray:
    blob[-4:] = struct.pack("<I", crc32(memoryview(blob)[:-4]))
    return blob


def norm_backward(s: "Scratch", dim: int, gain: bytearray, unit: bytearray, x: "Buffer", add: bool):
    """From the gradient of a norm's output, in `s.packed`, to that of its input, in `x` or added to it."""
    pack(dim, multiply(dim, s.packed, gain, s.first), s.first, s.packed, False)
    pack(dim, normalise_backward(dim, gain[-2], s.packed, unit, s.first), s.first, x, add)


def cross_entropy(s: "Scratch", count: int, exponent: int, top: int, target: int) -> int:
    """The loss in Q12 nats. The base-2 logits in `s.scores` become probabilities in Q29."""
    bits = (s.scores[top] >> 1) - (s.scores[target] >> 1)
    shift = -13 - exponent
    bits = min(bits >> shift if shift >= 0 else min(bits, _MAX_GAP) << min(-shift, 9), _MAX_GAP)
    total: int = softmax(count, exponent, s.scores, 1, s.powers, 29)
    # Add log2(total): its whole part, then a polynomial for the rest.
    while total >> 15:
        total >>= 1
        bits += 4096
    total -= 16384
    series = 1389
    for coefficient in (5335, 11141, 23577):
        series = coefficient - (series * total >> 14)
    bits += series * total + 32768 >> 16
    return bits * 355 - (bits * 7 >> 6) + 256 >> 9  # times ln 2


def make_room(
    total: bytearray, size: int, exponent: int, weights: bytearray, count: int, offered: int, out: bytearray
) -> int:
    """Narrows `weights` into `out` so that terms made from them can be added to `total`.

    `exponent` is that of `total`, and `offered` that of the terms before narrowing. Returns the one that
    both end with.
    """
    offered += narrow(count, exponent - offered, weights, 0, out, 12, 15)
    if offered > exponent:
        narrow(size, offered - exponent, total, 0, total, 30, 60)
    return offered


class Factor:
    """A, or the transpose of B: `rank` rows of Q14 masters."""

    prior: "list[memoryview] | None" = None  # earlier masters, and their importance

    def __init__(self, scratch: "Scratch", masters: memoryview, rank: int, width: int) -> None:
        self.weights = scratch.weights
        self.masters = masters
        self.rank = rank
        self.width = width
        self.middle = bytearray(4 * rank)
        self.gradient = bytearray(4 * rank * width * scratch.training)
        self.exponent = _LOWEST

    def reduce(self, vector: bytearray, out: bytearray) -> int:
        """Narrows `vector` into `out`, and returns the shift. `middle` becomes its product with each row."""
        shift: int = narrow(self.width, _LOWEST, vector, 0, out, 12, 15)
        dots(self.masters, out, self.middle, self.rank, self.width, 1)
        return shift

    def expand(self, weights: bytearray, offered: int, out: bytearray, exponent: int) -> int:
        """Adds the weighted rows to `out`, and returns its exponent."""
        exponent = make_room(out, self.width, exponent, weights, self.rank, offered - 14, self.weights)
        mix(self.masters, out, 0, self.weights, self.rank, self.width, 1, True)
        return exponent

    def gather(self, weights: bytearray, vector: bytearray, offered: int, terms: int):
        """Adds their outer product to the gradient, which holds so many `terms`."""
        total, size = self.gradient, self.rank * self.width
        if not terms:
            self.exponent = _LOWEST  # so any old sum is shifted out
        elif not terms & 63:  # 64 terms of 24 bits fit above a sum of 29
            self.exponent += narrow(size, 0, total, 0, total, 29, 60)
        self.exponent = make_room(total, size, self.exponent, weights, self.rank, offered, self.weights)
        outer(total, vector, self.weights, self.rank, self.width)

    def update(self, body: "Buffer"):
        """`body` is that of an update message. Its first field gains the gradient's squared length."""
        total, size = self.gradient, self.rank * self.width
        bits = ceil_log2(size)
        down = max(bits - 4, 0)  # the squares sum to at most the largest magnitude times the sum of all
        exponent = self.exponent + narrow(size, _LOWEST, total, 0, total, 15, bits + 10)
        scale(size, body[4] | body[5] << 8, total, body[10], down, self.weights)
        pack(1, 2 * exponent + down, self.weights, body, True)
        if self.prior:
            pull = -1 if body[11] else body[8] | body[9] << 8
            consolidate(size, pull, self.masters, total, self.prior[0], self.prior[1])
        descend(size, body[6] | body[7] << 8, self.masters, total)


class Projection:
    """The loader fills in the matrix."""

    if False:
        width: int  # the columns with their padding
        step: int  # rows in a piece
        pieces: list[bytearray]
        scales: bytearray
        exponent: int
        bits: int  # of an input
        gradient_bits: int

    def __init__(self, scratch: "Scratch", rows: int, columns: int) -> None:
        self.scratch = scratch
        self.rows = rows
        self.columns = columns
        self.factors: list[Factor] = []  # A and B

    def prepare(self, exponent: int):
        """Readies `scratch.input` for `forward`, of this projection and of any other with as many columns."""
        s = self.scratch
        s.exponent = exponent
        s.shift = prepare(self.columns, self.bits, s.input, 0, s.ratios)

    def forward(self, out: "Buffer") -> int:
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

    def transposed(self, gradient: "Buffer", exponent: int, ratios: "Buffer") -> int:
        """The base matrix's part of the input's gradient, in `scratch.second`. Returns its exponent."""
        exponent += prepare(self.rows, self.gradient_bits, gradient, self.scales, ratios)
        row = 0
        for piece in self.pieces:
            transposed(piece, ratios, self.scratch.second, row, min(row + self.step, self.rows), self.width)
            row += self.step
        return exponent + self.exponent

    def backward(self, gradient: int, exponent: int, terms: int, onward: bool = True) -> int:
        """From the output's gradient in `scratch.first`, which is lost, to the input's in `scratch.second`.

        `scratch.input` must hold the input again. Takes the exponents of `first` and `input`, and returns
        that of `second`. Without `onward`, only the adapter's gradients are summed.
        """
        s = self.scratch
        result = self.transposed(s.first, gradient, s.ratios) if onward else 0
        if self.factors:
            a, b = self.factors
            gradient += b.reduce(s.first, s.first) - 14
            exponent += a.reduce(s.input, s.third) + gradient
            b.gather(a.middle, s.first, exponent, terms)
            a.gather(b.middle, s.third, exponent, terms)
            if onward:
                return a.expand(b.middle, gradient, s.second, result)
        return result


class Learner:
    """What attention and feed-forward stages have in common."""

    if False:
        adapted: tuple[Projection, ...]  # in the order of the adapter's blob

    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        self.scratch = scratch
        self.blobs: list[bytearray] = []  # the adapter; with a prior, also that and its importance
        self.terms = 0  # gradients summed since the last update
        self.dim = dim = reader.header.dim
        self.inner = inner = reader.header.inner
        self.gain = reader.take(2 * dim + 8)
        # For each token in flight: its `unit`, and two packed vectors of the inner width.
        self.saved = []
        for _ in range(scratch.in_flight):
            self.saved.append((bytearray(2 * dim + 6), bytearray(2 * inner + 2), bytearray(2 * inner + 2)))

    def sealed(self, index: int = 0) -> bytearray:
        """The values live in the blob, so only its checksum can be out of date."""
        return seal(self.blobs[index])

    def update(self, body: "Buffer"):
        self.terms = 0
        for projection in self.adapted:
            for factor in projection.factors if self.scratch.training else ():
                factor.update(body)
