"""The embedding and the head, which are always on one board."""

from array import array

from flock import borrow
from flock.kernels.attention import draw, softmax
from flock.kernels.products import lookup
from flock.kernels.vectors import largest, normalise, pack
from flock.stages.projection import ceil_log2, cross_entropy, norm_backward
from flockcore import const

if False:
    from typing import Any

    from flock.stages import Scratch
    from flock.stages.loader import Reader
    from flock.stages.projection import Projection
    from flockcore.formats import Buffer

_ONE = const(0x1FFFFFFF)


class Embedding:
    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        self.dim = reader.header.dim
        self.table = scratch.embedding = reader.matrix(scratch, reader.header.inner, self.dim)

    def embed(self, x: "Buffer", token: int):
        table, out = self.table, self.table.scratch.first
        row = token % table.step
        start = (row & -16) * table.width + (row & 15)
        lookup(self.dim, table.scales[token], table.pieces[token // table.step], start, out)
        pack(self.dim, table.exponent - 8, out, x, False)


class Stage:
    """Its gain carries log2(e), so logits are base 2."""

    limit: "Any" = None

    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        self.scratch = scratch
        self.dim = reader.header.dim
        self.gain = reader.take(2 * self.dim + 8)
        self.unit = bytearray(2 * self.dim + 6)
        self.top = 0
        self.limits = array("i", (0, 0, 0))  # for `draw`
        self.table: Projection = scratch.embedding
        if not reader.header.follows_embedding:
            self.table = reader.matrix(scratch, reader.header.inner, self.dim)
        elif not self.table:
            raise ValueError("no embedding")
        self.table.gradient_bits = 14  # the magnitudes sum to at most 256 times the largest

    def logits(self, x: "Buffer", temperature: int) -> int:
        """Fills `scratch.scores`, over the Q12 temperature unless that is 0, and returns their exponent."""
        s, factor, shift = self.scratch, _ONE, 0
        if temperature:
            shift = 13 - ceil_log2(temperature + 1)
            factor = _ONE // (temperature << shift + 3) << 15
        self.table.prepare(normalise(self.dim, factor, x, self.gain, self.unit, s.input))
        exponent = self.table.forward(s.scores)
        self.top = largest(self.table.rows, s.scores)
        return exponent + shift

    def score(self, x: "Buffer", target: int, weight: int) -> int:
        """The loss in Q12 nats. Unless the Q8 `weight` is 0, `x` becomes the gradient times that."""
        s, scores = self.scratch, self.scratch.scores
        if target >= self.table.rows:
            raise IndexError
        exponent = self.logits(x, 0)
        loss = cross_entropy(s, self.table.rows, exponent, self.top, target)
        if weight:
            unit = self.unit  # its factor scales the gradient
            weight = (unit[-3] << 8 | unit[-4]) * weight >> 8
            unit[-4] = weight & 255
            unit[-3] = weight >> 8
            scores[target] -= 0x20000000
            pack(self.dim, self.table.transposed(scores, -29, scores), s.second, s.packed, False)
            norm_backward(s, self.dim, self.gain, unit, x, False)
        return loss

    def sample(
        self,
        x: "Buffer",
        temperature: int,
        seed: int,
        stream: int,
        position: int,
        top_k: int = 0,
        top_p: int = 0,
    ) -> int:
        """`temperature` is Q12, and `top_p` Q15. A limit of 0 is none."""
        s, rows = self.scratch, self.table.rows
        exponent = self.logits(x, temperature)
        if not temperature:
            return self.top
        softmax(rows, exponent, s.scores, 1, s.powers, 29)
        mass = 0x20000000
        self.limits[1] = 0
        if top_k or top_p:
            self.limit = self.limit or borrow("flock.stages.limits", False).limit
            mass = self.limit(self, top_k, top_p)
        token: int = draw(rows, seed, s.scores, mass, stream, position, self.limits)
        return self.top if token < 0 else token
