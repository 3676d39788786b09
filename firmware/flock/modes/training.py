"""A pipeline that learns. Gradients come back down from the head, and an update follows a batch's last.

Of a window, a small board keeps only the inputs to each run of its stages. When a chunk's gradient arrives,
the run repeats its forward pass for that chunk, and then goes backward. If the plan says that the board
`keeps`, its stages have saved all that they need, and only the head goes forward then.
"""

import os
import struct

from flock.modes.pipeline import PipelineWorker
from flockcore import const, messages
from flockcore.adapters import UPDATE_LAYOUT, seal
from flockcore.messages import ACTIVATION, BODY, CHECKPOINT, GRADIENT
from flockcore.ways import BACKWARD, FORWARD, UPDATE

if False:
    from typing import Any

    from flock.node import Node

_CHECKPOINT = const("/espflock/checkpoint")
_KEPT_TOGETHER = const(16)  # tokens' inputs, since a heap has no long free stretch


class TrainingWorker(PipelineWorker):
    CALLS = PipelineWorker.CALLS + ("train", "adapter")
    train = PipelineWorker.score

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        super().__init__(node, stages, plan)
        self.unsaved: list[int] = []  # stages whose adapter is due on flash
        self.together = step = _KEPT_TOGETHER // self.length * self.length
        sizes = [min(step, plan["context"] - at) * self.stride for at in range(0, plan["context"], step)]
        self.inputs = {  # by a run's first stage, and then by slot. Those of the embedding are in the job.
            first: [[memoryview(bytearray(size)) for size in sizes] for _ in range(plan["streams"])]
            for first in stages
            if first and first - 1 not in stages and not self.chunk.kept
        }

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
        if self.unsaved:  # the update has gone on by now, so all boards write at once
            self.save()
        inbox = self.inbox
        for at in range(0 if self.kind else len(inbox)):
            # The next window overtakes the gradients, so that it is ready to turn when they have all left.
            if inbox[at][0] == ACTIVATION:
                inbox.insert(0, inbox.pop(at))
                break
        return PipelineWorker.work(self)

    def kept(self, first: int) -> "Any":
        """Where the inputs of the chunk in hand lie, for that run."""
        piece, at = divmod(self.position, self.together)
        return self.inputs[first][self.slot][piece][at * self.stride : at * self.stride + self.size]

    def take(self, message: "Any") -> None:
        PipelineWorker.take(self, message)
        chunk, index = self.chunk, self.index
        self.way, self.keep, self.last = FORWARD, self.kind != ACTIVATION, 0
        if self.kind == ACTIVATION:
            if index in self.inputs:
                self.kept(index)[:] = self.body[: self.size]
        elif self.kind != GRADIENT:
            self.way, self.size = UPDATE, len(message) - BODY
            settings = struct.unpack_from(UPDATE_LAYOUT, message, BODY)
            _, _, chunk.rate, chunk.decay, chunk.pull, chunk.clip, chunk.measures = settings
            self.count = 0
        elif index and not chunk.kept:
            self.gradient, self.last = message, self.stages[index].at
            self.index = first = self.first_of(index)
            body = self.kept(first) if first else self.jobs[self.slot][0].body(self.position, self.count)
            self.body[: len(body)] = body
        elif self.stages[index] is self.head:
            self.gradient = message
        else:
            self.way = BACKWARD

    def pass_on(self) -> None:
        index = self.index
        if self.gradient:
            self.message[: len(self.gradient)] = self.gradient
            self.node.endpoint.recycle(self.gradient)
            self.gradient, self.way, self.index = None, BACKWARD, index - 1
            self.start()
            return
        if self.kind == CHECKPOINT:
            for stage in range(index + 1, messages.word(self.message, messages.STAGE) + 1):
                if self.stages[stage].blobs:
                    self.unsaved.append(stage)
        if index < 0:
            self.kind = 0
            self.jobs[self.slot][0].returned(self.position, self.way == UPDATE and self.body)
            return
        if self.way == BACKWARD and not index:
            self.size = 0  # the embedding does not learn, so it is told only that the chunk is done
        PipelineWorker.pass_on(self)


Worker = TrainingWorker
