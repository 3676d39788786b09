"""MicroLoRA, and the stages that learn by it. An adapted projection's output gains B(A(input))."""

from flock.kernels.products import descend, dots, mix, outer
from flock.kernels.vectors import narrow
from flock.stages.projection import ceil_log2
from flockcore import const, shard

if False:
    from flock.stages import Scratch
    from flock.stages.projection import Projection

_LOWEST = const(-0x100000)  # below any exponent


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

    def gather(self, weights: bytearray, vector: bytearray, offered: int, position: int):
        """Adds their outer product to the gradient."""
        total, size = self.gradient, self.rank * self.width
        if not position:
            self.exponent = _LOWEST  # so any old sum is shifted out
        elif not position & 63:  # 64 terms of 24 bits fit above a sum of 29
            self.exponent += narrow(size, 0, total, 0, total, 29, 60)
        self.exponent = make_room(total, size, self.exponent, weights, self.rank, offered, self.weights)
        outer(total, vector, self.weights, self.rank, self.width)


class Learner:
    """What attention and feed-forward stages have in common."""

    def __init__(self, reader: shard.Reader, scratch: "Scratch", blob: "bytearray | None") -> None:
        self.scratch = scratch
        self.blob = blob
        self.header = reader.header
        self.dim = dim = reader.header.dim
        self.inner = inner = reader.header.inner
        self.gain = reader.take(2 * dim + 8)
        self.factors: list[Factor] = []
        # For each token in flight: its `unit`, and two packed vectors of the inner width.
        self.saved = []
        for _ in range(scratch.in_flight):
            self.saved.append((bytearray(2 * dim + 6), bytearray(2 * inner + 2), bytearray(2 * inner + 2)))

    def adapt(self, *projections: "Projection"):
        if self.blob is None:
            return
        rank = self.header.check(self.blob)
        masters = memoryview(self.blob)[shard.ADAPTER_START :]
        for projection in projections:
            for width in (projection.columns, projection.rows):
                projection.factors.append(Factor(self.scratch, masters, rank, width))
                masters = masters[2 * rank * width :]
            self.factors += projection.factors

    @property
    def adapter(self) -> "bytearray | None":
        """The masters live in the blob, so only its checksum can be out of date."""
        if self.blob:
            self.blob[-4:] = shard.checksum(memoryview(self.blob)[:-4])
        return self.blob

    def update(self, rate: int):
        for factor in self.factors:
            total, size = factor.gradient, factor.rank * factor.width
            if total:
                narrow(size, _LOWEST, total, 0, total, 29, ceil_log2(size) + 10)
                descend(size, rate, factor.masters, total)
