"""What a stage is, and the one loop that takes a chunk through a run of stages."""

from flock.stages.records import Record
from flockcore.ways import BACKWARD, FORWARD

if False:
    from collections.abc import Sequence

    from flock.stages.factor import Factor
    from flock.stages.token import Token
    from flockcore.formats import Buffer


class Chunk(Record):
    """Consecutive tokens of one window or text, which pass over each matrix together. A board has one."""

    pool: "Sequence[Token]"
    position: int  # of the first
    count: int
    slot: int  # which window or text
    keep: bool  # it is on its way back: stages save what a backward pass needs, and their caches are full
    kept: int  # the context, if stages save that for whole windows on the first pass; otherwise 0
    tokens: "list[Token]"  # on the way back, the last comes first
    message: "Buffer"  # which brings it and takes it on
    x: "Buffer"  # the body of that; in an update, it holds the gradient's squared length
    stride: int  # bytes between the tokens' vectors there
    last: "Stage | None"  # one whose output is not wanted

    # For one token at a time.
    vectors: "Sequence[Buffer]"
    scores: "Buffer"
    gradients: "Buffer"  # of the scores
    powers: "Buffer"  # 2**(-i / 256) in Q15

    # Of an update.
    rate: int
    decay: int
    pull: int
    clip: int
    measures: bool

    def run(
        self, stage: "Stage", way: int, slot: int, position: int, count: int, keep: bool, last: "Stage"
    ) -> int:
        """From that stage on. Gives the number that it went through, which is negative for the way back."""
        self.slot, self.position, self.count, self.keep, self.last = slot, position, count, keep, last
        self.tokens.clear()
        while count:
            count -= 1
            token = self.pool[count if keep else self.count - 1 - count]
            token.position = position + token.number
            token.place = slot * self.kept + token.position if self.kept else token.number
            self.tokens.append(token)
        passed = 0
        while stage:
            if way == FORWARD:
                stage.forward(self)
                stage, passed = stage.following, passed + 1
            else:
                if way == BACKWARD:
                    stage.backward(self)
                else:
                    stage.update(self)
                stage, passed = stage.preceding, passed - 1
        return passed


class Stage(Record):
    """It works in place on the `x` of each of a chunk's tokens."""

    chunk: Chunk
    preceding: "Stage"  # if that is on this board
    following: "Stage"
    dim: int
    inner: int
    in_bytes: int
    out_bytes: int
    blobs: "Sequence[bytearray]"  # the adapter; with a prior, also that and its importance
    factors: "Sequence[Factor]"

    def forward(self, chunk: Chunk):
        pass

    def backward(self, chunk: Chunk):
        pass

    def update(self, chunk: Chunk):
        for factor in self.factors:
            factor.make_steps(chunk.x, chunk.rate, chunk.clip)
            self.consolidate(factor, chunk)
            factor.descend(chunk.decay)

    def consolidate(self, factor: "Factor", chunk: Chunk):
        """A kind whose adapter can have a prior pulls the steps towards it."""
