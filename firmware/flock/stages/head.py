"""From the last vector to a loss, a gradient or a token. The gain carries log2(e), so logits are base 2."""

from flock.kernels.attention import draw, softmax
from flock.kernels.nonlinear import normalise
from flock.kernels.vector import largest, pack
from flock.stages.projection import Projection
from flock.stages.scratch import ONE, Scratch
from flockcore import const, shard

_MAX_GAP = const(0x100000)  # 256 bits, in Q12


class Stage:
    adapter = None

    def __init__(self, reader: shard.Reader, scratch: Scratch, adapter: None) -> None:
        header = reader.header
        self.scratch = scratch
        self.dim = header.dim
        self.gain = reader.take(2 * self.dim + 8)
        self.unit = bytearray(2 * self.dim + 6)
        self.top = 0
        self.classifier: Projection = (
            scratch.embedding
            if header.follows_embedding
            else Projection(reader, scratch, header.inner, self.dim)
        )
        if not self.classifier:
            raise ValueError("a tied head needs its embedding")
        self.classifier.slope_bits = 14  # the magnitudes sum to at most 256 times the largest

    def logits(self, x: "shard.Buffer", factor: int) -> int:
        """Fills `scratch.scores`, and returns their exponent."""
        s = self.scratch
        self.classifier.prepare(normalise(self.dim, factor, x, self.gain, self.unit, s.input))
        exponent = self.classifier.forward(s.scores)
        self.top = largest(self.classifier.rows, s.scores)
        return exponent

    def score(self, x: "shard.Buffer", target: int, learn: bool) -> int:
        """The loss in Q12 nats."""
        s, scores = self.scratch, self.scratch.scores
        if target >= self.classifier.rows:
            raise IndexError
        exponent = self.logits(x, ONE)
        gap = (scores[self.top] >> 1) - (scores[target] >> 1)
        shift = -13 - exponent
        gap = gap >> min(shift, 30) if shift >= 0 else min(gap, _MAX_GAP) << min(-shift, 9)
        bits = min(gap, _MAX_GAP) + _log2(softmax(self.classifier.rows, exponent, scores, 1, s.powers, 29))
        if learn:
            scores[target] -= 0x20000000
            pack(self.dim, self.classifier.transposed(scores, -29, scores), s.second, s.packed, False)
            s.norm_backward(self.dim, self.gain, self.unit, x, False)
        return bits * 355 - (bits * 7 >> 6) + 256 >> 9  # times ln 2

    def sample(self, x: "shard.Buffer", temperature: int, seed: int, stream: int, position: int) -> int:
        """`temperature` is Q12."""
        if not temperature:
            self.logits(x, ONE)
            return self.top
        shift = -3
        while temperature < 32768:
            temperature <<= 1
            shift += 1
        s, count = self.scratch, self.classifier.rows
        softmax(count, self.logits(x, ONE // temperature << 15) + shift, s.scores, 1, s.powers, 29)
        token: int = draw(count, seed, s.scores, stream, position, self.top)
        return token


def _log2(value: int) -> int:
    """From Q14, at least 1, to Q12."""
    whole = 0
    while value >> 15:
        value >>= 1
        whole += 4096
    f = value - 16384
    return whole + ((23577 - ((11141 - ((5335 - (1389 * f >> 14)) * f >> 14)) * f >> 14)) * f + 32768 >> 16)
