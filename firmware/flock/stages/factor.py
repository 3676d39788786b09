"""One of the two factors of a MicroLoRA adapter, by which a matrix's output gains B(A(input))."""

from flock.kernels.products import dots, mix, outer
from flock.kernels.vectors import descend, narrow, pack, scale
from flock.stages.records import Record, compiled
from flockcore import const

if False:
    from flock.stages.token import Token
    from flockcore.formats import Buffer

_LOWEST = const(-0x100000)  # below any exponent


@compiled
def make_room(
    total: "Buffer", size: int, exponent: int, weights: "Buffer", count: int, offered: int, out: "Buffer"
) -> int:
    """Narrows `weights` into `out` so that terms made from them can be added to `total`.

    `exponent` is that of `total`, and `offered` that of the terms before narrowing. Returns the one that
    both end with.
    """
    offered += narrow(count, exponent - offered, weights, 0, out, 12, 15)
    if offered > exponent:
        narrow(size, offered - exponent, total, 0, total, 30, 60)
    return offered


class Factor(Record):
    """A, or the transpose of B: `rank` rows of Q14 masters."""

    masters: "Buffer"
    prior: "Buffer"  # earlier masters, if it has any
    importance: "Buffer"
    rank: int
    width: int
    bits: int  # that count all masters
    middle: "Buffer"  # which all share
    weights: "Buffer"  # likewise
    gradient: "Buffer"
    exponent: int
    terms: int  # summed in `gradient` since the last update

    def reduce(self, vector: "Buffer", out: "Buffer", middle: "Buffer") -> int:
        """Narrows `vector` into `out`, and returns the shift. `middle` becomes its product with each row."""
        shift: int = narrow(self.width, _LOWEST, vector, 0, out, 12, 15)
        dots(self.masters, out, middle, self.rank, self.width, 1)
        return shift

    def expand(self, token: "Token"):
        """Adds the rows, weighted by the token's `middle`, to its `out`."""
        token.exponent = make_room(
            token.out, self.width, token.exponent, token.middle, self.rank, token.offered - 14, self.weights
        )
        mix(self.masters, token.out, 0, self.weights, self.rank, self.width, 1, True)

    def gather(self, weights: "Buffer", vector: "Buffer", offered: int):
        """Adds their outer product to the gradient."""
        size = self.rank * self.width
        if not self.terms & 63:  # 64 terms of 24 bits fit above a sum of 29
            if self.terms:
                self.exponent += narrow(size, 0, self.gradient, 0, self.gradient, 29, 60)
            else:
                self.exponent = _LOWEST  # so any old sum is shifted out
        self.exponent = make_room(
            self.gradient, size, self.exponent, weights, self.rank, offered, self.weights
        )
        outer(self.gradient, vector, self.weights, self.rank, self.width)
        self.terms += 1

    def make_steps(self, squares: "Buffer", rate: int, clip: int):
        """Of the gradient, in its place. The packed number in `squares` gains its squared length."""
        size = self.rank * self.width
        down = max(self.bits - 4, 0)  # the squares sum to at most the largest magnitude times the sum of all
        exponent = self.exponent + narrow(size, _LOWEST, self.gradient, 0, self.gradient, 15, self.bits + 10)
        scale(size, rate, self.gradient, clip, down, self.weights)
        pack(1, 2 * exponent + down, self.weights, squares, True)

    def descend(self, decay: int):
        descend(self.rank * self.width, decay, self.masters, self.gradient)
        self.terms = 0
