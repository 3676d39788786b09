"""A pipeline whose embedding and head are divided by rows, as in tensor mode, among a group of boards.

The lead is an ordinary worker of the plan's `leading` mode. For each chunk that reaches its two stages, it
sends the group an order, and all then take the same steps. The others hold nothing else.
"""

import struct

from flock.modes.tensor_exchanges import Exchanges, bytes_of, call_steps
from flock.modes.tensor_head import Rows
from flockcore import const
from flockcore.ways import BACKWARD, FORWARD

if False:
    from typing import Any

    from flock.modes.tensor_exchanges import Task
    from flock.node import Node

_EMBED = const(0)
_FORWARD = const(1)
_BACKWARD = const(2)
_NEXT_BEST = const(3)
_CHUNK_WORDS = const(4)  # of an order: what to do, and the chunk's position, count and `keep`
_SETTINGS = const(("unscored", "draws", "temperature", "seed", "number", "top_k", "top_p", "penalty"))


class Member(Exchanges):
    CALLS = ()

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        super().__init__(node, plan)
        half = len(self.steps) // 2  # of a star round the lead
        self.inward, self.outward = self.steps[:half], self.steps[half:]
        self.stages, self.head = stages, stages[max(stages)]
        self.chunk = self.head.chunk
        self.tokens = self.chunk.pool
        self.rows = Rows(self, plan["first_token"], stages[0], self.head)
        self.layout = "<%di" % (_CHUNK_WORDS + len(_SETTINGS) + len(self.tokens))  # with ids, or targets
        self.order = memoryview(bytearray(struct.calcsize(self.layout)))
        self.task = self.following(plan["context"])

    def receive(self, data: "Any", size: int) -> "Task":
        """From the lead, which calls it too."""
        return self.exchange(data, 0, size, False, self.outward)

    def following(self, context: int) -> "Task":
        head, history = self.head, None
        while True:
            yield from self.receive(self.order, len(self.order))
            what, position, count, keep, *rest = struct.unpack(self.layout, self.order)
            if what == _FORWARD:
                for name in _SETTINGS:
                    setattr(head, name, rest.pop(0))
                for token, target in zip(self.tokens, rest):
                    token.target = target
                if head.draws and head.penalty and not history:
                    from flock.repetition import History

                    history = History(context + 1)
                    history.lend(head)
            yield from self.carry_out(what, position, count, keep, rest[-len(self.tokens) :])

    def carry_out(self, what: int, position: int, count: int, keep: bool, ids: "list[int]") -> "Task":
        head, chunk, rows = self.head, self.chunk, self.rows
        if what == _EMBED:
            for at in range(count):
                yield from rows.embed(self.tokens[at], ids[at])
        elif what == _FORWARD:
            call_steps(chunk, "run", None, FORWARD, 0, position, count, keep, None)
            first = max(head.unscored, 0) * chunk.stride
            yield from self.receive(chunk.x[first:], count * chunk.stride - first)
            if head.draws and head.penalty:
                yield from self.receive(bytes_of(head.history, position + count), 4 * (position + count))
            yield from rows.forward()
            self.node.tokens += count * bool(self.place)
        elif what == _BACKWARD:
            yield from rows.backward()
            call_steps(head, "finish_backward", chunk)
        else:
            token, row = self.tokens[position], rows.row_of(ids[0])
            if row >= 0:
                token.out[row] = -0x80000000
            return (yield from rows.likeliest((token,)))[0]


class Lead(Member):
    """It takes the place of its worker's sequencer."""

    def command(self, what: int, position: int, count: int, keep: bool, ids: "list[int]") -> "Task":
        settings = [getattr(self.head, name) for name in _SETTINGS]
        ids += [0] * (len(self.tokens) - len(ids))
        struct.pack_into(self.layout, self.order, 0, what, position, count, keep, *(settings + ids))
        yield from self.receive(self.order, len(self.order))
        return (yield from self.carry_out(what, position, count, keep, ids))

    def running(self, worker: "Any") -> "Task":
        """As `run` of a chunk, for the one stage that is next."""
        head, tokens = self.head, self.tokens[: worker.count]
        chunk = worker.position, worker.count, worker.keep
        if worker.index not in self.stages:
            return 0
        if not worker.index:
            if worker.way == FORWARD:
                yield from self.command(_EMBED, *chunk, [struct.unpack_from("<i", t.x)[0] for t in tokens])
        elif head.unscored >= worker.count:  # no token needs the logits
            call_steps(self.chunk, "run", head, worker.way, 0, *chunk, None)
        elif worker.way == FORWARD:
            yield from self.command(_FORWARD, *chunk, [token.target for token in tokens])
            job = worker.jobs[worker.slot][0]
            if hasattr(job, "choosing"):
                yield from job.choosing(tokens[-1], self.next_best)
        elif worker.way == BACKWARD:
            yield from self.command(_BACKWARD, *chunk, [])
        return 1 if worker.way == FORWARD else -1

    def next_best(self, token: "Any", spoiled: int) -> "Task":
        """Sets the token's `top` to the likeliest id without that one, and gives its logit."""
        return self.command(_NEXT_BEST, token.number, 0, False, [spoiled])

    def resume(self) -> "Any":
        try:
            return None if next(self.task) else False  # type: ignore[arg-type]
        except StopIteration as end:
            return end.value


def Worker(node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> "Any":
    if plan["place"]:
        return Member(node, stages, plan)
    lead = Lead(node, stages, plan)

    class Leading(__import__("flock.modes." + plan["leading"], None, None, ("Worker",)).Worker):  # type: ignore[misc]
        def start(self) -> None:
            lead.task = lead.running(self)

    worker = Leading(node, stages, plan)
    worker.sequencer, lead.inbox = lead, worker.inbox
    return worker
