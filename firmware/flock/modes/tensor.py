"""Every board holds a slice of every stage, and all take each token through the model in step.

They exchange int32 words, before any rounding, so the bits are the pipeline's.
docs/internals/protocol.md has the steps.
"""

from flock import borrow
from flock.jobs import Text
from flock.modes.tensor_exchanges import Exchanges

if False:
    from typing import Any

    from flock.modes.tensor_exchanges import Task
    from flock.node import Node
    from flock.stages.chunk import Chunk
    from flock.stages.token import Token


class _Follower(Text):
    """Only the lead sends the text to the host."""

    def write(self, token: "Token") -> None:
        self.tokens.append(token.top)
        if token.top in self.ends or len(self.tokens) == self.length:
            self.finish([])


class TensorWorker(Exchanges):
    CALLS = ("generate",)
    count = stride = 1  # of the tokens in hand

    if False:
        lone: Any  # the one token, as a sequence that a product takes

    def __init__(self, node: "Node", stages: object, plan: "dict[str, Any]") -> None:
        super().__init__(node, plan)
        self.jobs: list[list[Any]] = [[]]
        self.asked = None
        self.rows, *self.middle = borrow("flock.modes.tensor_loader").load(self, plan)
        self.head = self.rows.head
        self.stages = {0: self.head}  # whose `empty` frees all
        self.chunk: Chunk = self.head.chunk
        self.tokens = self.chunk.pool

    def generate(self, *settings: "Any") -> None:
        self.task = self.writing((_Follower if self.place else Text)(self, *settings))

    def writing(self, job: Text) -> "Task":
        chunk, token = self.chunk, self.tokens[0]
        while job.queue:
            while not job.ready():
                yield False
            self.position = chunk.position = token.position = position = job.fed
            job.body(position, 1)  # which notes the token for a penalty
            yield from self.rows.embed(token, job.tokens[position])
            for stage in self.middle:
                yield from stage.run(chunk, token)
            if position + 1 == len(job.tokens):
                job.ask()
                yield from self.rows.forward()
            self.node.tokens += 1
            job.at_head()
            job.fed += 1
        self.task = None
        yield True


Worker = TensorWorker
