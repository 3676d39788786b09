"""A frozen int8 matrix. Only this module and the loader know how its weights lie."""

from flock.kernels.products import lookup, prepare, product, transposed

if False:
    from collections.abc import Sequence
    from typing import Any, Protocol

    from flockcore.formats import Buffer

    class Store(Protocol):
        """Gives a matrix's pieces, each valid until the next is asked for. In the heap, it is a tuple."""

        def __getitem__(self, piece: int) -> Buffer: ...

    class Prepared(Protocol):
        """An input, ready for products with any matrix of as many columns. A board has room for one."""

        x: Buffer
        exponent: int
        ratios: Buffer  # in the form that the kernels' tier multiplies by
        shift: int  # from `x` to the odd numbers behind `ratios`


def ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


class Matrix:
    """The loader fills it in. A long product can be taken in steps, from `row` up to `end`."""

    factors: "Sequence[Any]" = ()  # of an adapter

    if False:
        rows: int
        columns: int
        store: Store
        piece_rows: int
        scales: bytearray
        exponent: int
        bits: int  # of an input
        gradient_bits: int  # only in training
        prepared: Prepared

    def prepare(self, x: "Buffer", exponent: int) -> "Prepared":
        """The result holds until the next `prepare` or `backward` of any matrix."""
        into = self.prepared
        into.x = x
        into.exponent = exponent
        into.shift = prepare(self.columns, self.bits, x, 0, into.ratios)
        return into

    def product(self, prepared: "Prepared", out: "Buffer", row: int = 0, end: int = 0) -> int:
        """Returns the exponent of `out`."""
        end, size, width = end or self.rows, self.piece_rows, self.columns + 15 & -16
        while row < end:
            last = row + size if row + size < end else end
            product(self.store[row // size], prepared.ratios, out, self.scales, row, last, width)
            row = last
        return prepared.exponent + prepared.shift + self.exponent

    def prepare_gradient(self, gradient: "Buffer", exponent: int, ratios: "Buffer") -> int:
        """Fills `ratios`, which may be `gradient`. Returns the exponent of what `transposed` makes of it."""
        exponent += prepare(self.rows, self.gradient_bits, gradient, self.scales, ratios)
        return exponent + self.exponent

    def transposed(self, ratios: "Buffer", out: "Buffer", row: int = 0, end: int = 0):
        end, size, width = end or self.rows, self.piece_rows, self.columns + 15 & -16
        while row < end:
            last = row + size if row + size < end else end
            transposed(self.store[row // size], ratios, out, row, last, width)
            row = last

    def backward(self, gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int, out: "Buffer") -> int:
        """From the output's `gradient`, which is lost, to that of the input `x`, whose exponent it returns.

        That is not computed if `out` is None. Only an adapter needs `x`.
        """
        if out:
            ratios = self.prepared.ratios
            exponent = self.prepare_gradient(gradient, exponent, ratios)
            self.transposed(ratios, out)
        return exponent

    def scale(self, sums: "Buffer") -> int:
        """Ends a product whose plain `sums` came in parts. Returns what their exponent gains."""
        prepare(len(self.scales), 0, sums, self.scales, sums)  # with no bits, it only scales
        return self.exponent

    def row(self, index: int, out: "Buffer") -> int:
        """Returns the exponent of `out`."""
        piece, row = index // self.piece_rows, index % self.piece_rows
        start = (row & -16) * (self.columns + 15 & -16) + (row & 15)
        lookup(self.columns, self.scales[index], self.store[piece], start, out)
        return self.exponent - 8
