"""Every board holds a slice of every stage, and all take each token through the model in step.

They exchange int32 words, before any rounding, so the bits are the pipeline's.
docs/internals/protocol.md has the steps.
"""

import struct

from flock import borrow
from flock.jobs import Text
from flock.kernels.products import outer
from flock.stages import empty
from flockcore import const, messages
from flockcore.messages import BODY

if False:
    from typing import Any

    from flock.modes.tensor_stages import Task
    from flock.node import Node
    from flock.stages.chunk import Chunk
    from flock.stages.token import Token

_SEND = const(0)
_MERGE = const(1)  # otherwise a step takes the other board's words in place of its own
_UNIT = const(b"\x01\0\0\0")


class _Follower(Text):
    """Only the lead sends the text to the host."""

    def write(self, token: "Token") -> None:
        self.tokens.append(token.top)
        if token.top in self.ends or len(self.tokens) == self.length:
            self.finish([])


class TensorWorker:
    CALLS = ("generate",)
    empty = empty
    count = 1  # tokens in hand

    if False:
        lone: Any  # the one token, as a sequence that a product takes

    def __init__(self, node: "Node", stages: object, plan: "dict[str, Any]") -> None:
        self.node = node
        self.boards: list[int] = plan["owners"]
        self.place: int = plan["place"]
        self.steps = plan["steps"]  # of one exchange: what to do, and with which place among the boards
        self.inbox: list[bytearray] = []
        self.jobs: list[list[Any]] = [[]]
        self.task: Task | None = None
        self.head, *self.middle = borrow("flock.modes.tensor_loader").load(self, plan)
        self.stages = {0: self.head.stage}  # whose `empty` frees all
        self.chunk: Chunk = self.head.stage.chunk
        self.tokens = self.chunk.pool

    def generate(self, *settings: "Any") -> None:
        self.task = self.writing((_Follower if self.place else Text)(self, *settings))

    def work(self) -> bool:
        return bool(self.task and next(self.task))

    def writing(self, job: Text) -> "Task":
        chunk, token = self.chunk, self.tokens[0]
        while job.queue:
            while not job.ready():
                yield False
            chunk.position = token.position = position = job.fed
            yield from self.head.embed(token, job.tokens[position])
            for stage in self.middle:
                yield from stage.run(chunk, token)
            if position + 1 == len(job.tokens):
                token.top = yield from self.head.choose(chunk, token, job)
            self.node.tokens += 1
            job.at_head()
            job.fed += 1
        self.task = None
        yield True

    def exchange(self, words: "Any", first: int, end: int, adds: bool = False) -> "Task":
        """Each board brings its run of `words`, and the runs follow the boards' order. All end with all.

        If it `adds`, every board brings the whole, and they end with the sum.
        """
        node, inbox = self.node, self.inbox
        for action, other in self.steps:
            if action == _SEND:
                own = words[4 * first : 4 * end]
                node.endpoint.send(
                    self.boards[other], messages.pack(messages.WORDS, node.plan, first, own, self.place)
                )
                yield True
                continue
            at = 0
            while at == len(inbox) or messages.word(inbox[at], messages.STAGE) != other:
                if at == len(inbox):
                    yield False
                else:
                    at += 1
            message = inbox.pop(at)
            start, count = messages.word(message, messages.POSITION), len(message) - BODY >> 2
            if adds and action == _MERGE:
                outer(words, memoryview(message)[BODY:], _UNIT, 1, count)
            else:
                words[4 * start : 4 * (start + count)] = memoryview(message)[BODY:]
                first, end = min(first, start), max(end, start + count)

    def compare(self, *own: int) -> "Task":
        """Gives, for each of up to three numbers, every board's."""
        size, count = len(own), len(self.boards)
        words = bytearray(4 * size * count)
        struct.pack_into("<%di" % size, words, 4 * size * self.place, *own)
        yield from self.exchange(memoryview(words), size * self.place, size * (self.place + 1))
        everyones = list(struct.unpack("<%di" % (size * count), words))
        return [[everyones[at] for at in range(first, size * count, size)] for first in range(size)]


Worker = TensorWorker
