"""What the board with the embedding and the head does for the host: one window, or one text."""

import struct
import time

from flockcore import const, messages

if False:
    from typing import Any

    from flock.modes.pipeline import PipelineWorker

_MAX_UNREAD = const(16)  # frames
_BATCH_MS = const(200)  # a frame for each token of several streams would fill the console


class Job:
    def __init__(self, shard: "PipelineWorker", stream: int, tokens: "list[int]") -> None:
        self.shard = shard
        self.queue = shard.jobs[stream]
        self.queue.append(self)
        self.caller = shard.node.caller
        self.tokens = tokens
        self.fed = 0  # tokens that have entered the pipeline
        self.done = 0  # and left it

    def finish(self, result: object) -> None:
        self.queue.pop(0)
        self.shard.node.answer(self.caller, messages.REPLY, result)


class Window(Job):
    """Answers with the summed loss, then with each top id, or after an `update` with its first two fields.

    The first predictions are `unscored`. With a `weight`, the others' gradients join the stages' sums.
    """

    def __init__(
        self,
        shard: "PipelineWorker",
        tokens: "list[int]",
        unscored: int,
        weight: int = 0,
        update: "list[int] | None" = None,
        save: int = 0,
    ) -> None:
        super().__init__(shard, 0, tokens)
        self.unscored = unscored
        self.weight = weight
        self.update = update
        self.save = save
        self.loss = 0
        self.tops: list[int] = []

    def ready(self) -> int:
        return len(self.tokens) - 1

    def at_head(self, head: "Any", x: memoryview, position: int) -> bool:
        """True if `x` now holds a gradient."""
        if position >= self.unscored:
            self.loss += head.score(x, self.tokens[position + 1], self.weight)
            if self.weight:
                if self.update and position + 1 == self.ready():
                    body = struct.pack(messages.UPDATE_LAYOUT, 0, -32768, *self.update)
                    self.shard.post(messages.UPDATE, self.save, len(self.shard.owners) - 2, 0, len(body))[
                        :
                    ] = body
                return True
            self.tops.append(head.top)
        self.returned(messages.ACTIVATION, x)
        return False

    def returned(self, kind: int, body: memoryview) -> None:
        """A token, or the update behind the last, has left the pipeline."""
        self.done += 1
        if kind == messages.UPDATE:
            self.finish([self.loss, struct.unpack_from("<hh", body)])
        elif self.done == self.ready() and not self.update:
            self.finish([self.loss, self.tops])


class Text(Job):
    """Writes up to `count` tokens, or until one of `ends`. `number` gives it random bits of its own."""

    def __init__(
        self,
        shard: "PipelineWorker",
        stream: int,
        number: int,
        prompt: "list[int]",
        count: int,
        temperature: int,
        seed: int,
        top_k: int,
        top_p: int,
        ends: "list[int]",
    ) -> None:
        super().__init__(shard, stream, prompt)
        self.number = number
        self.sent = len(prompt)
        self.sent_at = time.ticks_ms()
        self.length = len(prompt) + count
        self.temperature = temperature
        self.seed = seed
        self.top_k = top_k
        self.top_p = top_p
        self.ends = ends

    def ready(self) -> int:
        # A slow console must not fill the heap with tokens.
        waiting = self.shard.node.endpoint.backlog(self.caller[0])
        return len(self.tokens) if waiting < _MAX_UNREAD else 0

    def at_head(self, head: "Any", x: memoryview, position: int) -> bool:
        self.done += 1
        tokens = self.tokens
        if self.done == len(tokens):
            token = head.sample(x, self.temperature, self.seed, self.number, position, self.top_k, self.top_p)
            if token not in self.ends:
                tokens.append(token)
            if token in self.ends or len(tokens) == self.length:
                self.finish(tokens[self.sent :])
            elif time.ticks_diff(time.ticks_ms(), self.sent_at) >= _BATCH_MS:
                self.shard.node.answer(self.caller, messages.TOKENS, tokens[self.sent :])
                self.sent = len(tokens)
                self.sent_at = time.ticks_ms()
        return False
