"""The head scores a chunk's `target`, or draws a token by its `sampling`. It is on the embedding's board."""

from array import array

from flock import stages
from flock.kernels.vectors import draw, largest, normalise, pack, softmax
from flock.stages.matrix import ceil_log2
from flock.stages.projection import cross_entropy, norm_backward
from flockcore import const

if False:
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix, Prepared
    from flockcore.formats import Buffer, Header

_ONE = const(0x1FFFFFFF)


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 2, header.dim, (header.inner + 15 & -16) + 2, 0  # the scores' gradient is prepared in place


def read(stage: "Stage", reader: "Reader", limits: "Limits") -> None:
    reader.begin(stage)
    stage.gain = reader.take(2 * stage.dim + 8)
    stage.step_rows = reader.step_rows(stage.dim)
    stage.unit = bytearray(2 * stage.dim + 6)
    stage.bounds = array("i", (0, 0, 0))  # for `draw`
    stage.exponent = 0  # of the gradient, between steps
    if not reader.header.follows_embedding:
        stage.table = reader.matrix(stage.inner, stage.dim)
    elif reader.earlier and hasattr(reader.earlier[0], "table"):
        stage.table = reader.earlier[0].table
    else:
        raise ValueError("no embedding")
    if limits.training:
        stage.table.gradient_bits = 14  # the magnitudes sum to at most 256 times the largest


def hand_over() -> "Any":
    own = globals()
    del own["hand_over"]
    return own.pop("needs"), own.pop("read")


class Stage(stages.Stage):
    """Its gain carries log2(e), so logits are base 2. A step's number is its first row."""

    if False:
        gain: bytearray
        step_rows: int
        unit: bytearray
        bounds: array[int]
        exponent: int
        table: Matrix

    def prepare(self, x: "Buffer", temperature: int) -> "Prepared":
        """The normed `x`, over the Q12 temperature unless that is 0."""
        normed, factor, shift = self.scratch.vectors[0], _ONE, 0
        if temperature:
            shift = 13 - ceil_log2(temperature + 1)
            factor = _ONE // (temperature << shift + 3) << 15
        exponent = normalise(self.dim, factor, x, self.gain, self.unit, normed)
        return self.table.prepare(normed, exponent + shift)

    def forward(self, chunk: "Chunk", step: int) -> int:
        s, table, sampling = self.scratch, self.table, chunk.sampling
        if not sampling and chunk.target is None:
            return 0
        if not step:
            self.prepare(chunk.x, sampling.temperature if sampling else 0)
        end = min(step + self.step_rows, table.rows)
        exponent = table.product(table.prepared, s.scores, step, end)
        if end < table.rows:
            return end
        if sampling:
            self.sample(chunk, exponent)
        else:
            cross_entropy(s, table.rows, exponent, chunk)
        return 0

    def sample(self, chunk: "Chunk", exponent: int):
        """`top_p` is Q15, and a limit of 0 is none."""
        s, rows, sampling = self.scratch, self.table.rows, chunk.sampling
        chunk.top = largest(rows, s.scores)
        if not sampling.temperature:
            return
        softmax(rows, exponent, s.scores, 1, s.powers, 29)
        self.bounds[1] = 0
        mass = sampling.limit(self, sampling.top_k, sampling.top_p) if sampling.limit else 0x20000000
        token = draw(rows, sampling.seed, s.scores, mass, sampling.number, chunk.positions[0], self.bounds)
        if token >= 0:
            chunk.top = token

    def backward(self, chunk: "Chunk", step: int) -> int:
        """It must follow `forward` at once, whose probabilities are still in the scratch."""
        s, table, out = self.scratch, self.table, self.scratch.vectors[0]
        if not step:
            s.scores[chunk.target] -= 0x20000000
            self.exponent = table.prepare_gradient(s.scores, -29, s.scores)
        end = min(step + self.step_rows, table.rows)
        table.transposed(s.scores, out, step, end)
        if end < table.rows:
            return end
        unit = self.unit  # its factor scales the gradient
        factor = (unit[-3] << 8 | unit[-4]) * chunk.weight >> 8
        unit[-4] = factor & 255
        unit[-3] = factor >> 8
        pack(self.dim, self.exponent, out, s.vectors[1], False)
        norm_backward(self, s.vectors[1], unit, chunk.x, False)
        return 0
