"""What the board with the embedding and the head does for the host: one window, or one text."""

import struct
import time

from flockcore import const, messages
from flockcore.adapters import UPDATE_LAYOUT

if False:
    from typing import Any

    from flock.stages import Chunk

_MAX_UNREAD = const(16)  # frames
_BATCH_MS = const(200)  # a frame for each token of several streams would fill the console


class Job:
    """A pipeline calls `feed` at each turn, `ask` as each chunk arrives, and `at_head` once it has passed."""

    if False:
        ready: Any  # gives how many tokens may have entered

    def __init__(self, worker: "Any", stream: int, tokens: "list[int]") -> None:
        self.worker = worker
        self.stream = stream
        self.queue = worker.jobs[stream]
        self.queue.append(self)
        self.caller = worker.node.caller
        self.tokens = tokens
        self.fed = 0  # tokens that have entered the pipeline
        self.done = 0  # and left it

    def post(self, kind: int, stage: int, position: int, body: bytes) -> None:
        """Queues a new message on this board."""
        header = struct.pack(messages.LAYOUT, kind, self.stream, self.worker.node.plan, stage, position)
        self.worker.inbox.append(header + body)

    def enter(self, token: int) -> None:
        self.post(messages.ACTIVATION, 0, self.fed, bytes((token & 255, token >> 8)))
        self.fed += 1

    def feed(self) -> None:
        if self.fed - self.done < self.worker.in_flight and self.fed < self.ready():
            self.enter(self.tokens[self.fed])

    def finish(self, result: object) -> None:
        self.queue.pop(0)
        self.worker.node.answer(self.caller, messages.REPLY, result)


class Window(Job):
    """Answers with the summed loss, then with each top id, or after an `update` with its first two fields.

    The first predictions are `unscored`. With a `weight`, the others' gradients join the stages' sums.
    """

    def __init__(
        self,
        worker: "Any",
        tokens: "list[int]",
        unscored: int,
        weight: int = 0,
        update: "list[int] | None" = None,
        save: int = 0,
    ) -> None:
        super().__init__(worker, 0, tokens)
        self.unscored = unscored
        self.weight = weight
        self.update = update
        self.update_kind = messages.CHECKPOINT if save else messages.UPDATE
        self.loss = 0
        self.tops: list[int] = []

    def ready(self) -> int:
        return len(self.tokens) - 1

    def ask(self, chunk: "Chunk") -> None:
        position = chunk.positions[0]
        chunk.target = self.tokens[position + 1] if position >= self.unscored else None
        chunk.weight, chunk.sampling = self.weight, None

    def at_head(self, chunk: "Chunk") -> bool:
        """True if the chunk is to go backward."""
        if chunk.target is not None:
            self.loss += chunk.loss
            if self.weight:
                if self.update and chunk.positions[0] + 1 == self.ready():
                    body = struct.pack(UPDATE_LAYOUT, 0, -32768, *self.update)
                    self.post(self.update_kind, len(self.worker.owners) - 2, 0, body)
                return True
            self.tops.append(chunk.top)
        self.returned(chunk, False)
        return False

    def returned(self, chunk: "Chunk", is_update: bool) -> None:
        """A token, or the update behind the last, has left the pipeline."""
        self.done += 1
        if is_update:
            self.finish([self.loss, struct.unpack_from(UPDATE_LAYOUT, chunk.x)[:2]])
        elif self.done == self.ready() and not self.update:
            self.finish([self.loss, self.tops])


class Text(Job):
    """Writes up to `count` tokens, or until one of `ends`. `number` gives it random bits of its own."""

    limit: "Any" = None

    def __init__(
        self, worker: "Any", stream: int, number: int, prompt: "list[int]", count: int, *sampling: "Any"
    ) -> None:
        super().__init__(worker, stream, prompt)
        self.number = number
        self.sent = len(prompt)
        self.sent_at = time.ticks_ms()
        self.length = len(prompt) + count
        self.temperature, self.seed, self.top_k, self.top_p, self.ends = sampling

    def ready(self) -> int:
        # A slow console must not fill the heap with tokens.
        waiting = self.worker.node.endpoint.backlog(self.caller[0])
        return len(self.tokens) if waiting < _MAX_UNREAD else 0

    def ask(self, chunk: "Chunk") -> None:
        chunk.target, chunk.sampling = None, self if chunk.positions[0] + 1 == len(self.tokens) else None
        if (self.top_k or self.top_p) and not self.limit:  # the head cannot import with the heap locked
            from flock.stages.sampling import limit

            self.limit = limit

    def at_head(self, chunk: "Chunk") -> bool:
        self.done += 1
        tokens, token = self.tokens, chunk.top
        if self.done == len(tokens):
            if token not in self.ends:
                tokens.append(token)
            if token in self.ends or len(tokens) == self.length:
                self.finish(tokens[self.sent :])
            elif time.ticks_diff(time.ticks_ms(), self.sent_at) >= _BATCH_MS:
                self.worker.node.answer(self.caller, messages.TOKENS, tokens[self.sent :])
                self.sent = len(tokens)
                self.sent_at = time.ticks_ms()
        return False
