"""The head scores tokens' targets, or draws the next tokens. It is on the embedding's board."""

from array import array

from flock.kernels.language import draw, normalise, tally
from flock.kernels.vectors import copy, largest, narrow, softmax
from flock.stages.normed import Normed
from flock.stages.records import int16, int32
from flockcore import const

if False:
    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flock.stages.penalty import lower_repeated
    from flock.stages.token import Token
    from flockcore.formats import Buffer, Header

_ONE = const(0x1FFFFFFF)
_WHOLE = const(0x20000000)  # all probabilities together
_NOTHING = const(-16384)  # the exponent of a gradient of zeros


class Head(Normed):
    """Its gain carries log2(e), so logits are base 2."""

    table: "Matrix"
    bounds: "Buffer"  # for `draw`

    # What it is to do with the chunk in hand.
    unscored: int  # the first so many tokens get nothing
    scored: "list[Token]"  # the others
    weight: int  # of the targets' gradients, in Q8
    draws: bool  # in place of scoring
    temperature: int  # Q12
    seed: int
    number: int  # which gives a text random bits of its own
    top_k: int  # 0 for no limit
    top_p: int  # likewise, in Q15
    penalty: int  # for repetition, in Q12; 0 for none
    history: "Buffer"  # with a penalty, the text's ids as `flock.repetition` keeps them

    def temper(self, token: "Token", temperature: int):
        """As `norm`, but over the Q12 temperature unless that is 0."""
        factor, shift = _ONE, 0
        if temperature:
            shift = -3
            while temperature < 32768:
                temperature <<= 1
                shift += 1
            factor = _ONE // temperature << 15
        exponent = normalise(self.dim, factor, token.x, self.gain, self.saved[token.place][0], token.input)
        self.table.prepare(token, exponent + shift)

    def project(self, chunk: "Chunk"):
        """Leaves the logits of each of the `scored` in its `out`."""
        self.scored.clear()
        for token in chunk.tokens:
            if chunk.kept:  # it scores only on the way back, so its input waits where the unit vector will be
                unit = self.saved[token.place][0]
                copy(self.dim + 1, unit if chunk.keep else token.x, token.x if chunk.keep else unit)
            if token.number >= self.unscored:
                self.scored.append(token)
                self.temper(token, self.temperature if self.draws else 0)
        if len(self.scored):
            self.table.product(self.scored)

    def forward(self, chunk: "Chunk"):
        self.project(chunk)
        for token in self.scored:
            if self.draws:
                self.sample(token, chunk)
            else:
                token.cross_entropy(self.inner, token.exponent, chunk.powers, True)

    def penalise(self, token: "Token", first: int):
        """Lowers the logits of the text's ids, up to this token's own. The rows begin with the id `first`."""
        if self.penalty:
            lower_repeated(token, first, self.inner, self.history, self.penalty)

    def sample(self, token: "Token", chunk: "Chunk"):
        self.penalise(token, 0)
        token.top = largest(self.inner, token.out)
        if not self.temperature:
            return
        softmax(self.inner, token.exponent, token.out, 1, chunk.powers, 29, False)
        int32(self.bounds)[1] = 0
        mass = self.keep_largest(token.out, self.top_k, False) if self.top_k else _WHOLE
        if self.top_p:
            wanted = (mass >> 15) * self.top_p + ((mass & 32767) * self.top_p >> 15) + 1
            mass = self.keep_largest(token.out, wanted, True)
        drawn = draw(self.inner, self.seed, token.out, mass, self.number, token.position, self.bounds)
        if drawn >= 0:
            token.top = drawn

    def keep_largest(self, probabilities: "Buffer", wanted: int, by_mass: bool) -> int:
        """Up to the `wanted` number or sum, and the first of equals. Sets `bounds`, and gives their sum."""
        least, bit = 0, _WHOLE
        while bit:
            if tally(self.inner, 0, probabilities, least | bit, by_mass) >= wanted:
                least |= bit
            bit >>= 1
        ties = wanted - tally(self.inner, 0, probabilities, least + 1, by_mass)
        ties = (ties - 1) // (least if by_mass and least else 1) + 1
        int32(self.bounds)[1] = least
        int32(self.bounds)[2] = ties
        mass: int = tally(self.inner, 0, probabilities, least + 1, True)
        return mass + ties * least

    def backward(self, chunk: "Chunk"):
        """It must follow `forward` at once, whose probabilities the tokens still hold."""
        for token in self.scored:
            scores = token.out
            token.out, token.ratios = token.ratios, scores  # only that has room for the vocabulary
            int32(scores)[token.target] = 0  # what the others have is more exact than what it lacks
            int32(scores)[token.target] = -tally(self.inner, 0, scores, 0, True)
            shift = narrow(self.inner, -29, scores, 0, scores, 29, 60)  # up, as scaling drops 8 bits
            self.table.prepare_gradient(token, scores, shift - 29, None, 0)
        if len(self.scored):
            self.table.transposed(self.scored)
        self.finish_backward(chunk)

    def finish_backward(self, chunk: "Chunk"):
        """From the gradients of the normed vectors. Each token gets its own `out` and `ratios` back."""
        for token in chunk.tokens:
            copy(self.dim, 0, token.x)
            int16(token.x)[self.dim] = _NOTHING
        for token in self.scored:
            unit = self.saved[token.place][0]  # its factor scales the gradient
            int16(unit)[self.dim + 1] = int16(unit)[self.dim + 1] * self.weight >> 8
            self.norm_backward(token, False)
            token.out, token.ratios = token.ratios, token.out


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    if limits.penalises:
        __import__("flock.stages.penalty")
    return 0, header.dim, (header.inner + 15 & -16) + 2, 0, 0  # the logits' gradient is prepared in place


def read(reader: "Reader", limits: "Limits") -> Head:
    stage = reader.begin(Head)
    stage.gain = reader.take(2 * stage.dim + 8)
    stage.saved = reader.saved(2 * stage.dim + 6)
    stage.bounds, stage.scored = array("i", (0, 0, 0)), list(limits.chunk.pool)
    if limits.penalises:
        stage.history = b""  # which keeps a place among the sequencer's objects
    if not reader.header.follows_embedding:
        stage.table = reader.matrix(stage.inner, stage.dim)
    elif "embedding" in limits.latest:
        stage.table = limits.latest["embedding"].table
    else:
        raise ValueError("no embedding")
    stage.table.gradient_bits = 14  # the magnitudes sum to at most 256 times the largest
    return stage
