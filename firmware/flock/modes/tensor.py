"""Every board holds a slice of every stage, and all take each token through the model in step.

They exchange int32 words, before any rounding, so the bits are the pipeline's. docs/tensor.md has the steps.
"""

import struct

from flock import borrow
from flock.jobs import Text
from flock.kernels.products import outer
from flockcore import const, messages
from flockcore.messages import BODY

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.node import Node

    Task = Generator[bool, None, Any]  # yields False while it waits

_WORDS = const(13)  # a kind of message; `stream` is the sender's place, and `position` that of the first word
_SEND = const(0)
_MERGE = const(1)  # otherwise a step takes the other board's words in place of its own
_UNIT = const(b"\x01\0\0\0")


class _Follower(Text):
    """Only the lead sends the text to the host."""

    def at_head(self, head: "Any", x: memoryview, position: int) -> bool:
        if position + 1 == len(self.tokens):
            self.tokens.append(head.token)
            if head.token in self.ends or len(self.tokens) == self.length:
                self.finish([])
        return False


class TensorWorker:
    CALLS = ("generate",)

    def __init__(
        self,
        node: "Node",
        stages: object,
        boards: "list[int]",
        in_flight: int,
        streams: int,
        place: int,
        steps: "list[list[int]]",
        *slices: "Any",
    ) -> None:
        """`steps` make up one exchange. Each is what to do, and with which place among the `boards`."""
        self.node = node
        self.boards = boards
        self.place = place
        self.steps = steps
        self.inbox: list[bytearray] = []
        self.jobs: list[list[Any]] = [[]]
        self.task: Task | None = None
        self.token = 0
        self.head, *self.middle = borrow("flock.modes.tensor_loader").load(self, *slices)
        self.x = bytearray(2 * self.head.dim + 7 & -4)  # in whole words

    def generate(self, *settings: "Any") -> None:
        self.task = self.writing((_Follower if self.place else Text)(self, *settings))  # type: ignore[arg-type]

    def work(self) -> bool:
        return bool(self.task and next(self.task))

    def sample(self, *_: object) -> int:
        """For a job, this stands for the head, whose token the boards have already agreed on."""
        return self.token

    def writing(self, job: Text) -> "Task":
        x: Any = self.x
        position = 0
        while job.queue:
            while not job.ready():
                yield False
            yield from self.head.embed(x, job.tokens[position])
            for stage in self.middle:
                yield from stage.run(x, position)
            if position + 1 == len(job.tokens):
                self.token = yield from self.head.choose(x, job, position)
            self.node.tokens += 1
            job.at_head(self, x, position)
            position += 1
        self.task = None
        yield True

    def exchange(self, words: "Any", first: int, end: int, adds: bool = False) -> "Task":
        """Each board brings its run of `words`, and the runs follow the boards' order. All end with all.

        If it `adds`, every board brings the whole, and they end with the sum.
        """
        node, inbox = self.node, self.inbox
        for action, other in self.steps:
            if action == _SEND:
                header = struct.pack(messages.LAYOUT, _WORDS, self.place, node.plan, 0, first)
                node.endpoint.send(self.boards[other], header + words[4 * first : 4 * end])
                yield True
                continue
            at = 0
            while at == len(inbox) or inbox[at][1] != other:
                if at == len(inbox):
                    yield False
                else:
                    at += 1
            message = inbox.pop(at)
            start, count = message[6] | message[7] << 8, len(message) - BODY >> 2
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
