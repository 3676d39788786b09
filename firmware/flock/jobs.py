"""What the board with the embedding and the head does for the host: one window, or one text."""

from flockcore import const, messages

if False:
    from typing import Any

    from flock.pipeline import Shard

_MAX_UNREAD_TOKENS = const(8)


class Job:
    def __init__(self, shard: "Shard", tokens: "list[int]") -> None:
        self.shard = shard
        self.caller = shard.node.caller
        self.tokens = tokens
        self.fed = 0  # tokens that have entered the pipeline
        self.done = 0  # and left it

    def finish(self, result: object) -> None:
        self.shard.jobs.pop(0)
        self.shard.node.answer(self.caller, messages.REPLY, result)


class Window(Job):
    """Answers with the summed loss. Without a rate it only scores, and also lists each top id."""

    def __init__(self, shard: "Shard", tokens: "list[int]", rate: "int | None") -> None:
        super().__init__(shard, tokens)
        self.rate = rate
        self.loss = 0
        self.tops: list[int] = []

    def ready(self) -> int:
        return len(self.tokens) - 1

    def at_head(self, head: "Any", x: memoryview, position: int) -> bool:
        """True if `x` now holds a gradient."""
        rate = self.rate
        self.loss += head.score(x, self.tokens[position + 1], rate is not None)
        is_last = position + 1 == self.ready()
        if rate is not None:
            if is_last:
                self.shard.post(messages.UPDATE, len(self.shard.owners) - 2, rate, 0)
            return True
        self.done += 1
        self.tops.append(head.top)
        if is_last:
            self.finish([self.loss, self.tops])
        return False

    def returned(self, kind: int) -> None:
        """A gradient, or the update that ends the window, is back at the embedding."""
        self.done += 1
        if kind == messages.UPDATE:
            self.finish(self.loss)


class Text(Job):
    """Sends the host each new token, up to `count` or the first of `ends`."""

    def __init__(
        self, shard: "Shard", prompt: "list[int]", count: int, temperature: int, seed: int, ends: "list[int]"
    ) -> None:
        super().__init__(shard, prompt)
        self.length = len(prompt) + count
        self.temperature = temperature
        self.seed = seed
        self.ends = ends

    def ready(self) -> int:
        # A slow console must not fill the heap with tokens.
        waiting = self.shard.node.endpoint.backlog(self.caller[0])
        return len(self.tokens) if waiting < _MAX_UNREAD_TOKENS else 0

    def at_head(self, head: "Any", x: memoryview, position: int) -> bool:
        self.done += 1
        if self.done == len(self.tokens):
            token = head.sample(x, self.temperature, self.seed, 0, position)
            if token not in self.ends:
                self.tokens.append(token)
                self.shard.node.answer(self.caller, messages.TOKEN, token)
            if token in self.ends or len(self.tokens) == self.length:
                self.finish(None)
        return False
