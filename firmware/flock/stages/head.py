"""The head scores tokens' targets, or draws a token by a `sampling`. It is on the embedding's board."""

from struct import pack_into

from flock import stages
from flock.kernels.language import draw, normalise, tally
from flock.kernels.vectors import largest, narrow, softmax
from flock.stages.matrix import ceil_log2
from flock.stages.projection import cross_entropy, norm_backward
from flockcore import const

if False:
    from array import array
    from collections.abc import Sequence
    from typing import Any

    from flock.stages import Chunk
    from flock.stages.loader import Limits, Reader
    from flock.stages.matrix import Matrix, Token
    from flockcore.formats import Header

_ONE = const(0x1FFFFFFF)
_NOTHING = const(-16384)  # the exponent of a gradient of zeros


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return 0, header.dim, (header.inner + 15 & -16) + 2, 0, 0  # the logits' gradient is prepared in place


def read(stage: "Stage", reader: "Reader", limits: "Limits") -> None:
    from array import array  # here, since each global takes heap

    reader.begin(stage)
    stage.gain = reader.take(2 * stage.dim + 8)
    stage.step_rows = reader.step_rows(stage.dim)
    stage.saved = reader.saved(2 * stage.dim + 6)  # the unit
    stage.bounds = array("i", (0, 0, 0))  # for `draw`
    stage.layout = "<%dsh" % (2 * stage.dim)  # of a packed vector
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
        saved: Sequence[Any]
        bounds: array[int]
        layout: str
        table: Matrix

    def prepare(self, token: "Token", temperature: int):
        """The normed vector, over the Q12 temperature unless that is 0."""
        factor, shift = _ONE, 0
        if temperature:
            shift = 13 - ceil_log2(temperature + 1)
            factor = _ONE // (temperature << shift + 3) << 15
        exponent = normalise(self.dim, factor, token.x, self.gain, self.saved[token.number][0], token.input)
        self.table.prepare(token, exponent + shift)

    def forward(self, chunk: "Chunk", step: int) -> int:
        table, sampling = self.table, chunk.sampling
        rows = table.rows
        if not chunk.scored:
            return 0
        for token in () if step else chunk.scored:
            self.prepare(token, sampling.temperature if sampling else 0)
        end = min(step + self.step_rows, rows)
        table.product(chunk.scored, step, end)
        if end < rows:
            return end
        for token in chunk.scored:
            if sampling:
                self.sample(token, sampling)
            else:
                cross_entropy(token, rows, token.exponent, self.scratch.powers, True)
        return 0

    def sample(self, token: "Token", sampling: "Any"):
        """`top_p` is Q15, and a limit of 0 is none."""
        rows, scores = self.table.rows, token.out
        token.top = largest(rows, scores)
        if not sampling.temperature:
            return
        softmax(rows, token.exponent, scores, 1, self.scratch.powers, 29, False)
        self.bounds[1] = 0
        mass = sampling.limit(self, scores, sampling.top_k, sampling.top_p) if sampling.limit else 0x20000000
        drawn = draw(rows, sampling.seed, scores, mass, sampling.number, token.position, self.bounds)
        if drawn >= 0:
            token.top = drawn

    def backward(self, chunk: "Chunk", step: int) -> int:
        """It must follow `forward` at once, whose probabilities the tokens still hold."""
        table = self.table
        rows = table.rows
        for token in () if step else chunk.tokens:
            pack_into(self.layout, token.x, 0, b"", _NOTHING)
        if not chunk.scored:
            return 0
        for token in () if step else chunk.scored:
            scores = token.out
            token.out, token.ratios = token.ratios, scores  # only that has room for the vocabulary
            scores[token.target] = 0  # what the others have is more exact than what it lacks
            scores[token.target] = -tally(rows, 0, scores, 0, True)
            shift = narrow(rows, -29, scores, 0, scores, 29, 60)  # up, as scaling drops 8 bits
            table.prepare_gradient(token, scores, shift - 29, None, 0)
        end = min(step + self.step_rows, rows)
        table.transposed(chunk.scored, step, end)
        if end < rows:
            return end
        for token in chunk.scored:
            unit = self.saved[token.number][0]  # its factor scales the gradient
            factor = (unit[-3] << 8 | unit[-4]) * chunk.weight >> 8
            unit[-4] = factor & 255
            unit[-3] = factor >> 8
            norm_backward(self, token, False)
            token.out, token.ratios = token.ratios, token.out
        return 0
