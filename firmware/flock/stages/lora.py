"""MicroLoRA: the output gains B(A(input)). A and the transpose of B are `rank` rows of Q14 masters each."""

from flock.kernels.rows import descend, dots, mix, outer
from flock.kernels.vector import narrow
from flock.stages.scratch import LOWEST, Scratch, ceil_log2, make_room

if False:
    from flock.stages.projection import Projection


class Factor:
    def __init__(self, scratch: Scratch, masters: memoryview, rank: int, width: int) -> None:
        self.scratch = scratch
        self.masters = masters
        self.rank = rank
        self.width = width
        self.gradient = bytearray(4 * rank * width if scratch.training else 0)
        self.exponent = LOWEST

    def reduce(self, vector: bytearray, narrowed: bytearray, out: bytearray) -> int:
        """`out` becomes each row's product with `vector`. Returns the shift that made `narrowed`."""
        shift: int = narrow(self.width, LOWEST, vector, 0, narrowed, 12, 15)
        dots(self.masters, narrowed, out, self.rank, self.width, 1)
        return shift

    def expand(self, weights: bytearray, offered: int, out: bytearray, exponent: int) -> int:
        """Adds the weighted rows to `out`, and returns its exponent."""
        narrowed = self.scratch.weights
        exponent = make_room(out, self.width, exponent, weights, self.rank, offered - 14, narrowed)
        mix(self.masters, out, 0, narrowed, self.rank, self.width, 1, True)
        return exponent

    def gather(self, weights: bytearray, vector: bytearray, offered: int, position: int):
        """Adds their outer product to the gradient."""
        size = self.rank * self.width
        if not position:
            self.exponent = LOWEST  # so the old sum is shifted out
        elif not position & 63:  # 64 terms of 24 bits fit above a sum of 30
            self.exponent += narrow(size, 0, self.gradient, 0, self.gradient, 29, 60)
        narrowed = self.scratch.weights
        self.exponent = make_room(self.gradient, size, self.exponent, weights, self.rank, offered, narrowed)
        outer(self.gradient, vector, narrowed, self.rank, self.width)

    def update(self, rate: int):
        size = self.rank * self.width
        narrow(size, LOWEST, self.gradient, 0, self.gradient, 29, ceil_log2(size) + 10)
        descend(size, rate, self.masters, self.gradient)


class Lora:
    def __init__(self, projection: "Projection", masters: memoryview, rank: int) -> None:
        self.scratch = projection.scratch
        self.a = Factor(self.scratch, masters, rank, projection.columns)
        self.b = Factor(self.scratch, masters[2 * rank * projection.columns :], rank, projection.rows)

    def forward(self, out: bytearray, exponent: int) -> int:
        scratch = self.scratch
        middle = scratch.input_exponent + self.a.reduce(scratch.input, scratch.third, scratch.middle) - 14
        return self.b.expand(scratch.middle, middle, out, exponent)

    def learn(self, slope: int, exponent: int, position: int) -> int:
        """Takes the exponents of `scratch.first`, which it narrows, and of `scratch.input`.

        Returns that of `scratch.middle_slope`.
        """
        scratch = self.scratch
        exponent += self.a.reduce(scratch.input, scratch.third, scratch.middle)
        slope += self.b.reduce(scratch.first, scratch.first, scratch.middle_slope)
        self.b.gather(scratch.middle, scratch.first, exponent + slope - 14, position)
        self.a.gather(scratch.middle_slope, scratch.third, exponent + slope - 14, position)
        return slope - 14

    def pass_back(self, middle: int, exponent: int) -> int:
        return self.a.expand(self.scratch.middle_slope, middle, self.scratch.second, exponent)
