"""A board's part in a pipeline: run its stages on each chunk that arrives, and pass it on.

Activations climb from stage 0, the embedding, to the head. Every queue and link keeps order, so timing
changes no result.
"""

import struct

from flock.stages import FORWARD, Chain, Chunk, empty
from flockcore import const, messages
from flockcore.messages import BODY

if False:
    from typing import Any

    from flock.node import Node

_LEAST_BODY = const(12)  # an update's


class PipelineWorker:
    CALLS: "tuple[str, ...]" = ("score", "generate")
    empty = empty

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
        self.stride = stride = max(stage.out_bytes for stage in stages.values())  # between a chunk's vectors
        self.tokens = stages[min(stages)].scratch.tokens
        # The one in hand, whose body is the chunk's.
        self.message = memoryview(bytearray(BODY + max(stride * self.length, _LEAST_BODY)))
        self.kind = self.position = self.size = 0  # of that message, until it has left
        self.way = FORWARD
        self.chunk = Chunk(self.message[BODY:], self.tokens, False)
        for token in self.tokens:
            token.x = self.message[BODY + token.number * stride :]
        self.chain = Chain(stages)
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

    def work(self) -> bool:
        """Moves one message on. False if there was nothing to do."""
        for queue in self.jobs:
            if queue:
                queue[0].feed()
        if not self.kind:
            if not self.inbox:
                return False
            self.take(self.inbox.pop(0))
            if self.chain.index == self.tail and self.way == FORWARD:
                self.jobs[self.chunk.slot][0].ask(self.chunk)
        if self.chain.run(self.chunk, self.way):  # one slice a turn, so that heartbeats go on
            if self.chain.index == len(self.owners):
                self.jobs[self.chunk.slot][0].at_head(self.chunk)
            self.pass_on()
        return True

    def take(self, message: "Any") -> None:
        chunk, count = self.chunk, (len(message) - BODY - 1) // self.stride + 1
        self.message[: len(message)] = message
        self.kind, chunk.slot, _, self.chain.index, self.position = messages.header(message)
        self.size, chunk.tokens = count * self.stride, self.tokens[:count]
        for token in chunk.tokens:
            token.position = self.position + token.number

    def pass_on(self) -> None:
        """The chunk has left this board's stages: past the head, or for another board."""
        node, index = self.node, self.chain.index
        if self.way == FORWARD and (index == len(self.owners) or not self.jobs):
            node.tokens += len(self.chunk.tokens)
        if index < len(self.owners):
            message = self.message[: BODY + self.size]
            struct.pack_into(
                messages.LAYOUT, message, 0, self.kind, self.chunk.slot, node.plan, index, self.position
            )
            node.endpoint.send(self.owners[index], message)
        self.kind = 0


Worker = PipelineWorker
