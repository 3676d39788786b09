"""A board's part in a pipeline: run its stages on each chunk that arrives, and pass it on.

Activations climb from stage 0, the embedding, to the head. Gradients come back down, and an update
follows a batch's last gradient. Every queue and link keeps order, so timing changes no result.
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


class PipelineWorker:
    CALLS: "tuple[str, ...]" = ("score", "train", "generate", "adapter")
    empty = empty

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        self.node = node
        self.stages = stages
        self.owners: list[int] = plan["owners"]  # each stage's board
        self.in_flight: int = plan["in_flight"] // plan["streams"]  # for each stream
        self.inbox: list[Any] = []
        self.unsaved: list[int] = []  # stages whose adapter is due on flash
        # A queue for each stream, on the board with the embedding and the head.
        self.jobs: list[list[Any]] = [[] for _ in range(plan["streams"] if 0 in stages else 0)]
        if self.jobs:
            __import__("flock.jobs")  # now, so that the board's free memory counts it
        size = struct.calcsize(UPDATE_LAYOUT)
        for stage in stages.values():
            size = max(size, stage.in_bytes, stage.out_bytes)
        self.message = memoryview(bytearray(BODY + size))  # the one in hand, whose body is the chunk's
        self.kind = self.way = 0  # of that message, until it has left
        self.chunk = Chunk(self.message[BODY:], plan["training"])
        self.chain = Chain(stages)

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

    def take(self, message: "Any") -> None:
        chunk = self.chunk
        self.message[: len(message)] = message
        self.kind, chunk.slots[0], _, self.chain.index, chunk.positions[0] = messages.header(message)
        self.way = FORWARD if self.kind == ACTIVATION else BACKWARD if self.kind == GRADIENT else UPDATE
        if self.way == UPDATE:
            chunk.settings = struct.unpack_from(UPDATE_LAYOUT, message, BODY)[2:]
        elif self.way == FORWARD and self.jobs and self.jobs[chunk.slots[0]]:
            self.jobs[chunk.slots[0]][0].ask(chunk)

    def pass_on(self) -> None:
        """The chunk has left this board's stages: past the head, past the embedding, or for another board."""
        node, chunk, index = self.node, self.chunk, self.chain.index
        kind, self.kind = self.kind, 0
        if kind == CHECKPOINT:
            for stage in range(index + 1, messages.word(self.message, messages.STAGE) + 1):
                if self.stages[stage].blobs:
                    self.unsaved.append(stage)
        if index < 0:
            self.jobs[0][0].returned(chunk, self.way == UPDATE)
        elif index == len(self.owners):
            node.tokens += chunk.count
            if self.jobs[chunk.slots[0]][0].at_head(chunk):
                self.kind, self.way, self.chain.index = GRADIENT, BACKWARD, index - 1
        else:
            size = struct.calcsize(UPDATE_LAYOUT)
            if kind == ACTIVATION:
                size = self.stages[index - 1].out_bytes
                node.tokens += 0 if self.jobs else chunk.count
            elif kind == GRADIENT:  # the embedding does not learn, so it is told only that the token is done
                size = index and self.stages[index + 1].in_bytes
            message, slot = self.message[: BODY + size], chunk.slots[0]
            struct.pack_into(messages.LAYOUT, message, 0, kind, slot, node.plan, index, chunk.positions[0])
            node.endpoint.send(self.owners[index], message)


Worker = PipelineWorker
