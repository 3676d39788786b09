"""A frozen int8 matrix. Only this module and the loader know how its weights lie."""

from flock.kernels.products import lookup, prepare, product, transposed

if False:
    from collections.abc import Sequence
    from typing import Any, Protocol

    from flockcore.formats import Buffer

    Tokens = Sequence["Token"]

    class Store(Protocol):
        """Gives a matrix's pieces, each valid until the next is asked for. In the heap, it is a tuple."""

        def __getitem__(self, piece: int) -> Buffer: ...


def ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


class Token:
    """One of a chunk, or a classifier's row. Its vectors have room for a wide one, or a packed one."""

    if False:
        number: int  # its place in the chunk
        position: int
        x: Buffer  # packed: a stage's input, and then its output
        input: Buffer  # of a matrix
        input_exponent: int
        ratios: Buffer  # an input or a gradient, in the form that the kernels' tier multiplies by
        prepared: int  # the exponent of that
        middle: bytearray  # between an adapter's two factors
        offered: int  # the exponent of that
        out: Buffer  # of a matrix
        exponent: int  # of that
        target: int  # a token's id or a class
        top: int  # the likeliest, or the drawn
        loss: int  # Q12 nats


class Matrix:
    """The loader fills it in. Tokens are prepared one by one, and then share each piece of the weights.

    A product gives its tokens back, each with its `out` and its `exponent`. A long one can be taken in
    steps, from `row` up to `end`.
    """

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

    def prepare(self, token: "Token", exponent: int):
        """Makes the token's `input`, of that exponent, ready for any matrix of as many columns."""
        token.input_exponent = exponent
        token.prepared = exponent + prepare(self.columns, self.bits, token.input, 0, token.ratios)

    def product(self, tokens: "Tokens", row: int = 0, end: int = 0) -> "Tokens":
        end, size, width = end or self.rows, self.piece_rows, self.columns + 15 & -16
        while row < end:
            last, piece = row + size if row + size < end else end, self.store[row // size]
            for token in tokens:
                product(piece, token.ratios, token.out, self.scales, row, last, width)
                token.exponent = token.prepared + self.exponent
            row = last
        return tokens

    def prepare_gradient(
        self, token: "Token", gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int
    ):
        """Makes the output's `gradient` ready for `transposed`. Only an adapter needs the input `x`."""
        token.prepared = exponent + prepare(
            self.rows, self.gradient_bits, gradient, self.scales, token.ratios
        )
        if self.factors:
            self.learn(token, gradient, exponent, x, x_exponent)

    def learn(self, token: "Token", gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int):
        """Adds to an adapter's sums. Both vectors are lost."""

    def transposed(self, tokens: "Tokens", row: int = 0, end: int = 0) -> "Tokens":
        """Gives the gradients of the inputs."""
        end, size, width = end or self.rows, self.piece_rows, self.columns + 15 & -16
        while row < end:
            last, piece = row + size if row + size < end else end, self.store[row // size]
            for token in tokens:
                transposed(piece, token.ratios, token.out, row, last, width)
                token.exponent = token.prepared + self.exponent
            row = last
        return tokens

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
