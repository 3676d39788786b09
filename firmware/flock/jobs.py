"""What the board with the embedding and the head does for the host: one window, or one text."""

import struct
import time

from flockcore import const, messages
from flockcore.adapters import UPDATE_LAYOUT

if False:
    from typing import Any

    from flock.stages.token import Token
    from flockcore.formats import Buffer

_MAX_UNREAD = const(16)  # frames
_BATCH_MS = const(200)  # a frame for each token of several streams would fill the console


class Job:
    """A pipeline calls `feed` at each turn, `ask` as a chunk nears the head, and `at_head` after it."""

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
        self.done = 0  # and reached the head

    def post(self, kind: int, stage: int, position: int, body: "Buffer") -> None:
        """Queues a new message on this board."""
        header = struct.pack(messages.LAYOUT, kind, self.stream, self.worker.node.plan, stage, position)
        self.worker.inbox.append(header + body)

    def body(self, first: int, count: int) -> bytearray:
        """For the embedding. Each id lies where its vector will."""
        stride = self.worker.stride
        body = bytearray((count - 1) * stride + 4)
        for at in range(count):
            struct.pack_into("<I", body, at * stride, self.tokens[first + at])
        return body

    def feed(self) -> None:
        """Chunks begin at multiples of their length, so that they go back as they came."""
        worker = self.worker
        end = min(self.fed - self.fed % worker.length + worker.length, self.ready())
        if self.fed < end <= self.done + worker.in_flight:
            self.post(messages.ACTIVATION, 0, self.fed, self.body(self.fed, end - self.fed))
            self.fed = end

    def finish(self, result: object) -> None:
        self.queue.pop(0)
        self.worker.asked = None  # or its tokens would stay in the heap
        self.worker.node.answer(self.caller, messages.REPLY, result)


class Window(Job):
    """Answers with the summed loss, then with each top id, or after an `update` with its first two fields.

    The first predictions are `unscored`. With a `weight`, the window then goes back, last chunk first, and
    its gradient joins the stages' sums. The head scores it only on that way. Meanwhile the next windows of
    its batch can go forward, each in a slot of its own.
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
        self.before, worker.window = worker.window, self
        super().__init__(worker, (self.before.stream + 1) % len(worker.jobs) if self.before else 0, tokens)
        self.unscored = unscored
        self.weight = weight
        self.update = update
        self.update_kind = messages.CHECKPOINT if save else messages.UPDATE
        self.unsent = self.unreturned = self.ready() if weight else 0  # tokens, on the way back
        self.loss = 0
        self.tops: list[int] = []

    def ready(self) -> int:
        return len(self.tokens) - 1

    def feed(self) -> None:
        worker, before = self.worker, self.before
        if before and before not in before.queue:
            before = self.before = None
        if self.done < self.ready():
            if not (before and (before.update or before.fed < before.ready())):
                super().feed()
        elif self.unsent and not (before and before.unsent):  # windows join the sums in their order
            first = (self.unsent - 1) // worker.length * worker.length
            # Chunks that have come back must not wait behind many for the head: they make room for more.
            if self.unreturned - first <= worker.in_flight and not worker.inbox:
                last = len(worker.owners) - 1
                self.post(messages.GRADIENT, last, first, self.body(first, self.unsent - first))
                self.unsent = first
                if self.update and not first:
                    self.post(
                        self.update_kind, last - 1, 0, struct.pack(UPDATE_LAYOUT, 0, -32768, *self.update)
                    )

    def first_scored(self) -> int:
        """Of the chunk in hand."""
        worker = self.worker
        return max(self.unscored - worker.position, 0) if worker.keep or not self.weight else worker.count

    def ask(self) -> None:
        worker = self.worker
        worker.head.unscored = first = self.first_scored()
        for at in range(first, worker.count):
            worker.tokens[at].target = self.tokens[worker.position + at + 1]
        if worker.asked is not self:
            worker.asked, worker.head.weight, worker.head.draws = self, self.weight, False

    def at_head(self) -> None:
        worker = self.worker
        for at in range(self.first_scored(), worker.count):
            self.loss += worker.tokens[at].loss
            if not self.weight:
                self.tops.append(worker.tokens[at].top)
        if not worker.keep:
            self.done += worker.count
            if self.done == self.ready() and not self.weight:
                self.finish([self.loss, self.tops])

    def returned(self, position: int, update: "Buffer") -> None:
        """The chunk at that position, or else the `update` behind the last, has left the pipeline."""
        self.unreturned = position
        if update or not (position or self.update):
            self.finish([self.loss, struct.unpack_from(UPDATE_LAYOUT, update)[:2] if update else []])


class Text(Job):
    """Writes up to `count` tokens, or until one of `ends`. `number` gives it random bits of its own.

    The last of the `sampling` is the number of the prompt's tokens whose keys and values the stream has kept.
    """

    is_stopped = False

    def __init__(
        self, worker: "Any", stream: int, number: int, prompt: "list[int]", count: int, *sampling: "Any"
    ) -> None:
        super().__init__(worker, stream, prompt)
        self.number = number
        self.sent = len(prompt)
        self.sent_at = time.ticks_ms()
        self.length = len(prompt) + count
        self.temperature, self.seed, self.top_k, self.top_p, self.penalty, self.ends, self.fed = sampling
        self.done = self.fed
        self.history: Any = None
        if self.penalty:
            from flock.repetition import History

            self.history = History(self.length)
            self.history.note(prompt, 0, self.fed)

    def stop(self) -> None:
        """It ends at the next draw, which in a prompt comes as soon as may be."""
        del self.tokens[self.fed + 1 :]
        self.is_stopped = True

    def body(self, first: int, count: int) -> bytearray:
        if self.history:
            self.history.note(self.tokens, first, count)
        return super().body(first, count)

    def ready(self) -> int:
        # A slow console must not fill the heap with tokens.
        waiting = self.worker.node.endpoint.backlog(self.caller[0])
        return len(self.tokens) if waiting < _MAX_UNREAD else 0

    def ask(self) -> None:
        head = self.worker.head
        head.unscored = len(self.tokens) - 1 - self.worker.position
        if self.worker.asked is not self:
            self.worker.asked, head.draws = self, True
            head.temperature, head.seed, head.number = self.temperature, self.seed, self.number
            head.top_k, head.top_p, head.penalty = self.top_k, self.top_p, self.penalty
            if self.history:
                self.history.lend(head)

    def at_head(self) -> None:
        self.done += self.worker.count
        if self.done == len(self.tokens):
            self.write(self.worker.tokens[self.worker.count - 1])

    def write(self, token: "Token") -> None:
        """Goes on with what the head has drawn after that token."""
        tokens, top = self.tokens, token.top
        ends = self.is_stopped or top in self.ends
        if not ends:
            tokens.append(top)
        if ends or len(tokens) == self.length:
            self.finish(tokens[self.sent :])
        elif time.ticks_diff(time.ticks_ms(), self.sent_at) >= _BATCH_MS:
            self.worker.node.answer(self.caller, messages.TOKENS, tokens[self.sent :])
            self.sent = len(tokens)
            self.sent_at = time.ticks_ms()
