"""A board's part in rounds: train on its clients' data in turn, then average the adapters with the others.

For an average, boards form a chain. Each adds its weighted masters to a sum that passes along it, a piece
at a time. The last board rounds the sum, and the mean goes back the same way. So no board holds more than
a few pieces, however many take part.
"""

import struct
import time
from binascii import a2b_base64

from flock import densely
from flock.kernels.products import mix
from flock.kernels.vectors import descend, narrow, scale
from flock.stages import empty
from flockcore import const, messages
from flockcore.messages import BODY, MEAN, SUM

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.node import Node
    from flockcore.frames import Buffer

    Task = Generator[bool, None, Any]  # yields False while it waits; the call's answer is its result

_PIECE = const(212)  # bytes of masters: a mean fills one frame, and a sum two


class FederatedWorker:
    CALLS = ("train", "halt", "score", "average", "adapter", "put", "adopt", "own")
    empty = empty
    follows_beacons = True

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        kind = plan["trainee"]
        module = densely(__import__, "flock.modes.federated_" + kind, None, None, ("Trainee",))
        self.node: Any = node  # on a deployed board, that of `flock.rounds`
        self.inbox: list[bytearray] = []
        self.trainee = module.Trainee(node, stages, plan)
        self.masters: list[memoryview] = self.trainee.masters
        self.spills = plan["spills"]
        self.kind = kind
        # A classifier's collections are quick, and its garbage would split the last stretch.
        self.collects_early = kind != "text"
        self.ahead = 4 if kind == "text" else 1  # pieces under way; a classifier's board may have little heap
        self.earlier: Any = None  # with several turns
        self.limit_ms = -1
        self.tasks: list[tuple[Any, Task]] = []

    def work(self) -> bool:
        if not self.tasks:
            return False
        try:
            return next(self.tasks[0][1])
        except StopIteration as ended:
            self.node.answer(self.tasks.pop(0)[0], messages.REPLY, ended.value)
            return True

    def reply(self, result: object = None) -> None:
        self.node.answer(self.node.caller, messages.REPLY, result)

    def train(self, turns: "list[list[Any]]", rate: int, falls: bool) -> None:
        """A turn is a data file's key, a seed, the first batch's number, and a count."""
        self.limit_ms = -1
        self.tasks.append((self.node.caller, self.training(turns, rate, falls)))

    def halt(self, after_ms: int) -> None:
        """By the board's own clock, so that a slow link cuts no work short."""
        self.limit_ms = after_ms
        self.reply()

    def score(self, keys: "list[str]") -> None:
        self.tasks.append((self.node.caller, self.scoring(keys)))

    def average(self, weights: "list[int]", before: int, after: int) -> None:
        """A Q14 weight for each turn, and the neighbours in the chain, or -1."""
        self.tasks.append((self.node.caller, self.averaging(weights, before, after)))

    def adapter(self, turn: int, first: int, count: int) -> None:
        """Some pieces of that turn's masters; with -1, of those in place."""
        self.reply(b"".join(bytes(self.piece(index, turn)) for index in range(first, first + count)))

    def put(self, index: int, text: str) -> None:
        self.piece(index)[:] = a2b_base64(text)
        self.reply()

    def adopt(self) -> None:
        """A deployed board makes the masters its own."""
        self.reply(self.node.adopt(self.masters))

    def own(self, start: bool) -> None:
        """The masters become those that a deployed board predicts with, or that its tuning starts from."""
        for masters, own in zip(self.masters, self.node.starts() if start else self.trainee.live):
            masters[:] = own
        self.reply()

    def training(self, turns: "list[list[Any]]", rate: int, falls: bool) -> "Task":
        """For each turn: the batches done, their summed loss, their tokens or rows, and the milliseconds."""
        started = time.ticks_ms()
        if self.earlier:
            self.earlier.file.close()
        self.earlier = None
        if len(turns) > 1:
            from flock.modes.federated_turns import Earlier

            self.earlier = Earlier(self.masters, len(turns), self.spills)
        results: list[list[int]] = []
        for key, seed, first, count in turns:
            if self.earlier:
                self.earlier.begin(len(results))
            self.trainee.open(key)
            starts = [memoryview(bytes(view)) for view in self.masters if falls and self.kind != "text"]
            since = time.ticks_ms()
            done = loss = units = 0
            while done < count and not 0 <= self.limit_ms < time.ticks_diff(time.ticks_ms(), started):
                now = rate * (count - done) // count if falls else rate
                summed, scored = yield from self.trainee.step(seed, first + done, now)
                done += 1
                loss += summed
                units += scored
            for masters, start in zip(self.masters, starts):
                self.trainee.learner.shrink(masters, start)
            results.append([done, loss, units, time.ticks_diff(time.ticks_ms(), since)])
        return results

    def scoring(self, keys: "list[str]") -> "Task":
        results = []
        for key in keys:
            self.trainee.open(key)
            results.append((yield from self.trainee.score()))
        return results

    def piece(self, index: int, turn: int = -1) -> "Any":
        """Empty past the last."""
        offset = 0
        for view in self.masters:
            if index * _PIECE < len(view):
                view = view[index * _PIECE : (index + 1) * _PIECE]
                return self.earlier.piece(turn, offset + index * _PIECE, view) if self.earlier else view
            index -= (len(view) + _PIECE - 1) // _PIECE
            offset += len(view)
        return b""

    def averaging(self, weights: "list[int]", before: int, after: int) -> "Task":
        """For each turn, the squared distance of its masters from the mean, over 2**11."""
        distances = [0] * len(weights)
        node = self.node
        begun = done = 0
        while len(self.piece(done)):
            if self.inbox:
                message = self.inbox.pop(0)
            elif before < 0 and begun < done + self.ahead and len(self.piece(begun)):
                message = bytearray(BODY + 2 * len(self.piece(begun)))
                message[:BODY] = messages.pack(SUM, node.plan, begun)
                begun += 1
            else:
                yield False
                continue
            index = messages.word(message, messages.POSITION)
            body = memoryview(message)[BODY:]
            if message[0] == SUM:
                for turn in range(len(weights)):
                    _add(self.piece(index, turn), -weights[turn], body)
                if after >= 0:
                    node.endpoint.send(after, message)
                    yield True
                    continue
                # Masters of zero, less the negated sum.
                message = bytearray(messages.pack(MEAN, node.plan, index, b"\0\x80" * (len(body) // 4)))
                descend(len(body) // 4, 0, memoryview(message)[BODY:], body)
                body = memoryview(message)[BODY:]
            if before >= 0:
                node.endpoint.send(before, message)
            for turn in range(len(weights)):
                distances[turn] += _distance(self.piece(index, turn), body)
            self.piece(index)[:] = body
            done += 1
            yield True
        return distances


def _add(masters: "Buffer", weight: int, total: "Buffer") -> None:
    mix(masters, total, 0, struct.pack("<i", weight), 1, len(masters) // 2, 1, True)


def _distance(masters: "Buffer", mean: "Buffer") -> int:
    count = len(mean) // 2
    gaps, squares = bytearray(4 * count), bytearray(4)
    _add(masters, 1, gaps)
    _add(mean, -1, gaps)
    narrow(count, 2, gaps, 0, gaps, 30, 60)  # to 15 bits, so that a square fits
    scale(count, 0, gaps, 0, 7, squares)
    return int.from_bytes(squares, "little")


Worker = FederatedWorker
