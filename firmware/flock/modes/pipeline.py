"""A board's part in a pipeline: run its stages on each chunk that arrives, and pass it on.

Activations climb from stage 0, the embedding, to the head. Gradients come back down, and an update
follows a batch's last gradient. Every queue and link keeps order, so timing changes no result.

Of a window, a board keeps only the inputs to each run of its stages. When a chunk's gradient arrives, the
run repeats its forward pass for that chunk, and then goes backward.
"""

import os
import struct

from flock.stages import BACKWARD, FORWARD, UPDATE, Chain, Chunk, empty
from flockcore import const, messages
from flockcore.adapters import UPDATE_LAYOUT, seal
from flockcore.messages import ACTIVATION, BODY, CHECKPOINT, GRADIENT

if False:
    from typing import Any

    from flock.node import Node

_CHECKPOINT = const("/espflock/checkpoint")
_KEPT_TOGETHER = const(16)  # tokens' inputs, since a heap has no long free stretch


class PipelineWorker:
    CALLS: "tuple[str, ...]" = ("score", "train", "generate", "adapter")
    empty = empty

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        self.node = node
        self.stages = stages
        self.owners: list[int] = plan["owners"]  # each stage's board
        self.length: int = plan["chunk"]
        self.in_flight: int = plan["in_flight"] // plan["streams"] * self.length  # tokens, for each stream
        self.training: bool = plan["training"]
        self.inbox: list[Any] = []
        self.unsaved: list[int] = []  # stages whose adapter is due on flash
        # A queue for each stream, on the board with the embedding and the head.
        self.jobs: list[list[Any]] = [[] for _ in range(plan["streams"] if 0 in stages else 0)]
        if self.jobs:
            __import__("flock.jobs")  # now, so that the board's free memory counts it
        self.window: Any = None  # the latest
        self.stride = stride = max(stage.out_bytes for stage in stages.values())  # between a chunk's vectors
        self.tokens = stages[min(stages)].scratch.tokens
        size = max(stride * self.length, struct.calcsize(UPDATE_LAYOUT))
        self.message = memoryview(bytearray(BODY + size))  # the one in hand, whose body is the chunk's
        self.kind = self.way = self.position = self.size = 0  # of that message, until it has left
        self.gradient: Any = None  # a message that waits for the forward pass
        self.chunk = Chunk(self.message[BODY:], self.tokens, False)
        for token in self.tokens:
            token.x = self.message[BODY + token.number * stride :]
        self.chain = Chain(stages)
        self.tail = self.first_of(len(self.owners))  # the run that ends in the head, if this board has it
        self.together = step = _KEPT_TOGETHER // self.length * self.length
        sizes = [min(step, plan["context"] - at) * stride for at in range(0, plan["context"], step)]
        self.inputs = {  # by a run's first stage, and then by slot. Those of the embedding are in the job.
            first: [[memoryview(bytearray(size)) for size in sizes] for _ in range(plan["streams"])]
            for first in stages
            if self.training and first and first - 1 not in stages
        }

    def first_of(self, stage: int) -> int:
        """The first stage of the run that leads to that one."""
        while stage - 1 in self.stages:
            stage -= 1
        return stage

    def train(self, *settings: "Any") -> None:
        from flock.jobs import Window

        Window(self, *settings)

    score = train

    def generate(self, *settings: "Any") -> None:
        from flock.jobs import Text

        Text(self, *settings)

    def adapter(self, stage: int, start: int, size: int, blob: "int | None") -> None:
        """Answers with a piece of one of the stage's blobs, or with None, of its checkpoint."""
        if blob is None:
            self.save()
            with open(self.path_of(stage), "rb") as file:
                file.seek(start)
                piece = file.read(size)
        else:
            piece = bytes(memoryview(seal(self.stages[stage].blobs[blob]))[start : start + size])
        self.node.answer(self.node.caller, messages.REPLY, piece)

    def path_of(self, stage: int) -> str:
        return _CHECKPOINT + str(sorted(self.stages).index(stage))

    def save(self) -> None:
        """A power cut leaves the old file or the new one."""
        while self.unsaved:
            stage = self.unsaved.pop()
            with open(_CHECKPOINT, "wb") as file:
                file.write(seal(self.stages[stage].blobs[0]))
            os.rename(_CHECKPOINT, self.path_of(stage))

    def work(self) -> bool:
        """Moves one message on. False if there was nothing to do."""
        if self.unsaved:  # the update has gone on by now, so all boards write at once
            self.save()
        for queue in self.jobs:
            if queue:
                queue[0].feed()
        if not self.kind:
            if not self.inbox:
                return False
            self.take(self.inbox.pop(0))
        while self.kind and self.chain.run(self.chunk, self.way):
            self.pass_on()
        return True

    def kept(self, first: int) -> "Any":
        """Where the inputs of the chunk in hand lie, for that run."""
        piece, at = divmod(self.position, self.together)
        return self.inputs[first][self.chunk.slot][piece][at * self.stride : at * self.stride + self.size]

    def take(self, message: "Any") -> None:
        chunk = self.chunk
        self.message[: len(message)] = message
        self.kind, chunk.slot, _, index, self.position = messages.header(message)
        self.way = FORWARD if self.kind == ACTIVATION else BACKWARD if self.kind == GRADIENT else UPDATE
        chunk.keep, chunk.last = self.training and self.way != FORWARD, None
        if self.way == UPDATE:
            chunk.settings = struct.unpack_from(UPDATE_LAYOUT, message, BODY)[2:]
        elif len(message) > BODY:
            count = (len(message) - BODY - 1) // self.stride + 1
            self.size, chunk.tokens = count * self.stride, self.tokens[:count]
            for token in chunk.tokens:
                token.position = self.position + token.number
            if self.way == BACKWARD:
                chunk.tokens.reverse()
                self.gradient, self.way, chunk.last = message, FORWARD, self.stages[index]
                index = self.first_of(index)
                job = not index and self.jobs[chunk.slot][0]
                body = (
                    job.body(job.tokens[self.position : self.position + count]) if job else self.kept(index)
                )
                chunk.x[: len(body)] = body
            elif index in self.inputs:
                self.kept(index)[:] = chunk.x[: self.size]
            if index == self.tail:
                self.jobs[chunk.slot][0].ask(chunk)
        self.chain.index = index

    def pass_on(self) -> None:
        """The chunk has left this board's stages: past the head, past the embedding, or for another board."""
        node, chunk, index = self.node, self.chunk, self.chain.index
        if index == len(self.owners):
            self.jobs[chunk.slot][0].at_head(chunk)
        if self.gradient:
            self.message[: len(self.gradient)] = self.gradient
            self.gradient, self.way, self.chain.index = None, BACKWARD, index - 1
            return
        kind, self.kind = self.kind, 0
        if kind == CHECKPOINT:
            for stage in range(index + 1, messages.word(self.message, messages.STAGE) + 1):
                if self.stages[stage].blobs:
                    self.unsaved.append(stage)
        if kind == ACTIVATION and (index == len(self.owners) or not self.jobs):
            node.tokens += len(chunk.tokens)
        if index < 0:
            self.jobs[chunk.slot][0].returned(self.position, self.way == UPDATE and chunk.x)
        elif index < len(self.owners):
            size = struct.calcsize(UPDATE_LAYOUT) if self.way == UPDATE else self.size
            # The embedding does not learn, so it is told only that the chunk is done.
            message = self.message[: BODY + (0 if kind == GRADIENT and not index else size)]
            struct.pack_into(messages.LAYOUT, message, 0, kind, chunk.slot, node.plan, index, self.position)
            node.endpoint.send(self.owners[index], message)


Worker = PipelineWorker
