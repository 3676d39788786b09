"""A frozen int8 matrix, perhaps with an adapter. Only this module and the loader know how its weights lie."""

from flock.kernels.products import lookup, prepare, product, transposed
from flock.stages.records import Record, uint8

if False:
    from collections.abc import Callable, Sequence

    from flock.stages.factor import Factor
    from flock.stages.token import Token
    from flockcore.formats import Buffer


class Matrix(Record):
    """Tokens are prepared one by one, and then share each piece of the weights while it is in the cache.

    A product gives its tokens back, each with its `out` and its `exponent`.
    """

    rows: int
    columns: int
    width: int  # the columns, with their padding
    piece_rows: int
    pieces: "Sequence[Buffer]"  # those in the heap, which are the first
    read: "Callable[[int], None]"  # brings any other from flash
    buffer: "Buffer"  # into this
    first_piece: int  # the number by which `read` would know it
    scales: "Buffer"
    exponent: int
    bits: int  # of an input
    gradient_bits: int
    a: "Factor"  # if it has an adapter
    b: "Factor"

    def piece(self, index: int) -> "Buffer":
        if index < len(self.pieces):
            return self.pieces[index]
        self.read(self.first_piece + index)
        return self.buffer

    def prepare(self, token: "Token", exponent: int):
        """Makes the token's `input`, of that exponent, ready for any matrix of as many columns."""
        token.input_exponent = exponent
        token.prepared = exponent + prepare(self.columns, self.bits, token.input, 0, token.ratios)

    def product(self, tokens: "Sequence[Token]") -> "Sequence[Token]":
        """With an adapter, `out` must have room for the input too."""
        if self.a:
            for token in tokens:
                token.offered = (
                    self.a.reduce(token.input, token.out, token.middle) + token.input_exponent - 14
                )
        row = index = 0
        while row < self.rows:
            last, piece = min(row + self.piece_rows, self.rows), self.piece(index)
            for token in tokens:
                product(piece, token.ratios, token.out, self.scales, row, last, self.width)
            row, index = last, index + 1
        return self.finish(tokens, self.b)

    def transposed(self, tokens: "Sequence[Token]") -> "Sequence[Token]":
        """Gives the gradients of the inputs."""
        row = index = 0
        while row < self.rows:
            last, piece = min(row + self.piece_rows, self.rows), self.piece(index)
            for token in tokens:
                transposed(piece, token.ratios, token.out, row, last, self.width)
            row, index = last, index + 1
        return self.finish(tokens, self.a)

    def finish(self, tokens: "Sequence[Token]", factor: "Factor") -> "Sequence[Token]":
        for token in tokens:
            token.exponent = token.prepared + self.exponent
            if factor:
                factor.expand(token)
        return tokens

    def prepare_gradient(
        self, token: "Token", gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int
    ):
        """Makes the output's `gradient` ready for `transposed`. Only an adapter needs the input `x`."""
        token.prepared = exponent + prepare(
            self.rows, self.gradient_bits, gradient, self.scales, token.ratios
        )
        self.learn(token, gradient, exponent, x, x_exponent)

    def learn(self, token: "Token", gradient: "Buffer", exponent: int, x: "Buffer", x_exponent: int):
        """Adds to an adapter's sums. Both vectors are lost."""
        if a := self.a:
            token.offered = exponent + self.b.reduce(gradient, gradient, token.middle) - 14
            x_exponent += a.reduce(x, x, a.middle) + token.offered
            self.b.gather(a.middle, gradient, x_exponent)
            a.gather(token.middle, x, x_exponent)

    def scale(self, token: "Token", exponent: int):
        """For some columns of a matrix, which lie as rows. Ends a product whose plain sums are in `out`."""
        prepare(self.columns, 0, token.out, self.scales, token.out)  # with no bits, it only scales
        token.exponent = exponent + self.exponent

    def row(self, index: int, out: "Buffer") -> int:
        """Returns the exponent of `out`."""
        assert index < self.rows
        piece = index // self.piece_rows
        row = index - piece * self.piece_rows
        start = (row & -16) * self.width + (row & 15)
        lookup(self.columns, uint8(self.scales)[index], self.piece(piece), start, out)
        return self.exponent - 8
