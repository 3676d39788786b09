"""A board's part in a pipeline: run its stages on each chunk that arrives, and pass it on.

Activations climb from stage 0, the embedding, to the head. Every queue and link keeps order, so timing
changes no result.
"""

import struct
import time

from flock.stages import empty
from flockcore import const, messages
from flockcore.messages import BODY
from flockcore.ways import FORWARD

if False:
    from typing import Any

    from flock.node import Node

_SLICE_MS = const(20)  # of computing, before the links get a turn


class PipelineWorker:
    CALLS: "tuple[str, ...]" = ("score", "generate", "stop")
    empty = empty
    gradient: "Any" = None  # a message that waits for the forward pass

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        self.node = node
        self.stages = stages
        self.owners: list[int] = plan["owners"]  # each stage's board
        self.length: int = plan["chunk"]
        self.in_flight: int = plan["in_flight"] // plan["streams"] * self.length  # tokens, for each stream
        self.inbox: list[Any] = []
        # A queue for each stream, on the board with the embedding and the head.
        self.jobs: list[list[Any]] = [[] for _ in range(plan["streams"] if 0 in stages else 0)]
        if self.jobs:
            __import__("flock.jobs")  # now, so that the board's free memory counts it
        self.window: Any = None  # the latest
        for index, stage in stages.items():
            if index - 1 not in stages:
                stage.preceding = None
            if index + 1 not in stages:
                stage.following = None
        self.head = stages.get(len(self.owners) - 1)
        self.chunk = chunk = stage.chunk
        self.tokens, self.stride, self.body = chunk.pool, chunk.stride, chunk.x
        self.message = chunk.message  # the one in hand
        self.sequencer = chunk.sequencer
        self.kind = self.slot = self.position = self.count = self.size = 0  # of that one, until it has left
        self.way, self.keep, self.last = FORWARD, False, 0  # as `run` of a chunk takes them
        self.asked: Any = None  # the job whose settings the head has
        self.index = 0  # of the stage where its run begins, and then of the one after that run
        self.tail = self.first_of(len(self.owners))  # the run that ends in the head, if this board has it

    def first_of(self, stage: int) -> int:
        """The first stage of the run that leads to that one."""
        while stage - 1 in self.stages:
            stage -= 1
        return stage

    def score(self, *settings: "Any") -> None:
        from flock.jobs import Window

        Window(self, *settings)

    def generate(self, *settings: "Any") -> None:
        from flock.jobs import Text

        Text(self, *settings)

    def stop(self, stream: int) -> None:
        for text in self.jobs[stream]:
            text.stop()
        self.node.answer(self.node.caller, messages.REPLY, None)

    def work(self) -> bool:
        """Moves one message on. False if there was nothing to do."""
        for queue in self.jobs:
            if queue:
                queue[0].feed()
        if not self.kind:
            if not self.inbox:
                return False
            self.take(message := self.inbox.pop(0))
            if message is not self.gradient:
                self.node.endpoint.recycle(message)
            if self.index >= self.tail and self.way == FORWARD:
                self.jobs[self.slot][0].ask()
            self.start()
        started = time.ticks_ms()
        while (passed := self.sequencer.resume()) is None:
            if time.ticks_diff(time.ticks_ms(), started) >= _SLICE_MS:
                return True  # so that heartbeats go on
        if passed is False:  # a divided stage waits for other boards
            return False
        self.index += passed
        if self.index == len(self.owners):
            self.jobs[self.slot][0].at_head()
        self.pass_on()
        return True

    def start(self) -> None:
        at, words = self.sequencer.start(self.chunk, "run"), self.sequencer.words
        words[at] = self.stages[self.index].at if self.index in self.stages else 0
        words[at + 1], words[at + 2], words[at + 3] = self.way, self.slot, self.position
        words[at + 4], words[at + 5], words[at + 6] = self.count, self.keep, self.last

    def take(self, message: "Any") -> None:
        self.message[: len(message)] = message
        self.kind, self.slot = message[0], message[1]
        self.index = messages.word(message, messages.STAGE)
        self.position = messages.word(message, messages.POSITION)
        self.count = (len(message) - BODY - 1) // self.stride + 1
        self.size = self.count * self.stride

    def pass_on(self) -> None:
        """The chunk has left this board's stages: past the head, or for another board."""
        node, index = self.node, self.index
        if self.way == FORWARD and (index == len(self.owners) or not self.jobs):
            node.tokens += self.count
        if index < len(self.owners):
            struct.pack_into("<H", self.message, messages.STAGE, index)
            node.endpoint.send(self.owners[index], self.message, BODY + self.size)
        self.kind = 0


Worker = PipelineWorker
