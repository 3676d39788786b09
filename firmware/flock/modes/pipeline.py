"""A board's part in a pipeline: run its stages on each vector that arrives, and pass it on.

Activations climb from stage 0, the embedding, to the head. Gradients come back down, and an update
follows a batch's last gradient. Every queue and link keeps order, so timing changes no result.
"""

import os
import struct
import time

from micropython import heap_lock, heap_unlock

from flockcore import const, messages
from flockcore.messages import ACTIVATION, BODY, GRADIENT

if False:
    from typing import Any

    from flock.node import Node

_CHECKPOINT = const("/espflock/checkpoint")
_SLICE_MS = const(20)  # of computing, before the links get a turn


class PipelineWorker:
    CALLS: "tuple[str, ...]" = ("score", "train", "generate", "adapter")

    def __init__(
        self, node: "Node", stages: "dict[int, Any]", owners: "list[int]", in_flight: int, streams: int
    ) -> None:
        self.node = node
        self.stages = stages
        self.owners = owners  # each stage's board
        self.in_flight = in_flight // streams  # for each stream
        self.inbox: list[bytearray] = []
        self.unsaved: list[int] = []  # stages whose adapter is due on flash
        # A queue for each stream, on the board with the embedding and the head.
        self.jobs: list[list[Any]] = [[] for _ in range(streams if 0 in stages else 0)]
        if self.jobs:  # only the lead needs them
            from flock import jobs

            self.job_kinds = jobs

    def train(self, *settings: "Any") -> None:
        self.job_kinds.Window(self, *settings)

    score = train

    def generate(self, *settings: "Any") -> None:
        self.job_kinds.Text(self, *settings)

    def adapter(self, stage: int, start: int, size: int, blob: "int | None") -> None:
        """Answers with a piece of one of the stage's blobs, or with None, of its checkpoint."""
        if blob is None:
            self.save()
            with open(self.path_of(stage), "rb") as file:
                file.seek(start)
                piece = file.read(size)
        else:
            piece = bytes(memoryview(self.stages[stage].sealed(blob))[start : start + size])
        self.node.answer(self.node.caller, messages.REPLY, piece)

    def post(self, kind: int, stream: int, stage: int, position: int, size: int) -> memoryview:
        """Queues a new message here, and returns its body."""
        message = bytearray(BODY + size)
        struct.pack_into(messages.LAYOUT, message, 0, kind, stream, self.node.plan, stage, position)
        self.inbox.append(message)
        return memoryview(message)[BODY:]

    def path_of(self, stage: int) -> str:
        return _CHECKPOINT + str(sorted(self.stages).index(stage))

    def save(self) -> None:
        """A power cut leaves the old file or the new one."""
        while self.unsaved:
            stage = self.unsaved.pop()
            with open(_CHECKPOINT, "wb") as file:
                file.write(self.stages[stage].sealed())
            os.rename(_CHECKPOINT, self.path_of(stage))

    def feed(self, stream: int) -> None:
        job = self.jobs[stream][0]
        if job.fed - job.done < self.in_flight and job.fed < job.ready():
            embedding = self.stages[0]
            x = self.post(ACTIVATION, stream, 1, job.fed, 2 * embedding.dim + 2)
            embedding.embed(x, job.tokens[job.fed])
            job.fed += 1

    def work(self) -> bool:
        """Moves one message on. False if there was nothing to do."""
        if self.unsaved:  # the update has gone on by now, so all boards write at once
            self.save()
        for stream in range(len(self.jobs)):
            if self.jobs[stream]:
                self.feed(stream)
        if not self.inbox:
            return False
        message = self.inbox.pop(0)
        kind, stream, plan, index, position = messages.header(message)
        x = memoryview(message)[BODY:]
        started = time.ticks_ms()
        while index in self.stages and time.ticks_diff(time.ticks_ms(), started) < _SLICE_MS:
            stage = self.stages[index]
            if index == 0:
                self.jobs[0][0].returned(kind, x)
                return True
            if index == len(self.owners) - 1:
                self.node.tokens += 1
                if not self.jobs[stream][0].at_head(stage, x, position):
                    return True
                kind = GRADIENT
            else:
                # A stage's frames then go on the stack. Finding each a place in the heap is slower
                # than the kernels, since the search passes over all the weights.
                heap_lock()
                try:
                    if kind == ACTIVATION:
                        stage.forward(x, position, stream)
                    elif kind == GRADIENT:
                        stage.backward(x, position)
                    else:
                        stage.update(x)
                finally:
                    heap_unlock()
                if stream and kind == messages.UPDATE and stage.blobs:
                    self.unsaved.append(index)
            index += 1 if kind == ACTIVATION else -1
        struct.pack_into(messages.LAYOUT, message, 0, kind, stream, plan, index, position)
        if index in self.stages:
            self.inbox.insert(0, message)
            return True
        if kind == ACTIVATION and 0 not in self.stages:
            self.node.tokens += 1
        # The embedding does not learn, so it is told only that the token is done.
        self.node.endpoint.send(self.owners[index], message if index or kind != GRADIENT else message[:BODY])
        return True


Worker = PipelineWorker
