"""What a stage is, and the one loop that takes a chunk through a board's stages.

Each kind has a module here, whose stages take the same steps as those of espflock.models.stages. It has:

- a class `Stage`;
- `needs(header, limits)`, which gives the scratch that a stage needs: the number of shared vectors, the
  width of any vector, and the elements of a token's `out`, of `scores` and of `gradients`;
- `read(stage, reader, limits)`, which fills a new stage from its file;
- `hand_over()`, which gives those two to the loader and forgets them, so that they leave the heap with it.
"""

import time

from micropython import heap_lock, heap_unlock

from flock import borrow
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.stages.loader import Scratch
    from flock.stages.matrix import Token
    from flock.stages.projection import Factor
    from flockcore.formats import Buffer

FOLDER = "/espflock/stages"

FORWARD = const(0)
BACKWARD = const(1)
UPDATE = const(2)

_SLICE_MS = const(20)  # of computing, before the links get a turn


class Chunk:
    """Tokens of one window or text that pass through the stages together, and over each matrix at once."""

    def __init__(self, x: "Buffer", tokens: "list[Token]", keep: bool) -> None:
        self.x = tokens[0].x = x  # in an update, it holds the gradient's squared length
        self.tokens = tokens  # going backward, the last comes first
        self.slot = 0  # which window or text
        self.keep = keep  # the stages record what a backward pass needs, and their caches are filled already
        self.last: Any = None  # a stage whose output is not wanted
        # What the last stage is to do.
        self.scored: Sequence[Token] = ()  # for their `target`, or by the `sampling`
        self.weight = 0  # of the targets' gradients, in Q8
        self.sampling: Any = None
        self.settings: Sequence[int] = ()  # of an update: rate, decay, pull, clip, and whether it measures


def empty(self: object) -> None:
    """A method of stages and workers. A pointer left on the stack would keep all that they hold."""
    for name in self.__dict__:
        setattr(self, name, None)


class Stage:
    """`forward` and `backward` return their next step, or 0 when done. No step may allocate.

    A slice allocates, and so does assigning more than three names at once.
    """

    if False:  # the loader fills these in
        scratch: Scratch
        dim: int
        inner: int
        in_bytes: int
        out_bytes: int
        blobs: Sequence[bytearray]  # the adapter; with a prior, also that and its importance
        factors: Sequence[Factor]

    empty = empty

    def update(self, chunk: Chunk):
        for factor in self.factors:
            factor.update(chunk.x, chunk.settings)


class Chain:
    """Nothing else may compute between two steps of a stage, since all stages share one scratch.

    If it `locks` the heap, a stage's frames go on the stack. Finding each a place in the heap is slower than
    the kernels, since the search passes over all the weights.
    """

    def __init__(self, stages: "dict[int, Any]", locks: bool = True) -> None:
        self.stages = stages
        self.locks = locks
        self.index = self.step = 0  # of the stage to run next

    def run(self, chunk: Chunk, way: int) -> bool:
        """Goes on from `index`. True once that is no stage of this board; False after a slice of time."""
        if way != FORWARD and not chunk.keep:
            raise ValueError("training")
        stages, started = self.stages, time.ticks_ms()
        if self.locks:
            heap_lock()
        try:
            while self.index in stages:
                if time.ticks_diff(time.ticks_ms(), started) >= _SLICE_MS:
                    return False
                stage = stages[self.index]
                if way == FORWARD:
                    self.step = stage.forward(chunk, self.step)
                elif way == BACKWARD:
                    self.step = stage.backward(chunk, self.step)
                else:
                    stage.update(chunk)
                if not self.step:
                    self.index += 1 if way == FORWARD else -1
        finally:
            if self.locks:
                heap_unlock()
        return True


def path_of(key: str) -> str:
    int(key, 16)  # raises for any name that could leave the folder
    return FOLDER + "/" + key


def load(*settings: object) -> "list[Any]":
    """As `flock.stages.loader.load`, which then leaves the heap."""
    stages: list[Any] = borrow("flock.stages.loader").load(*settings)
    return stages
