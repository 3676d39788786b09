"""How boards that divide a stage exchange words. docs/internals/protocol.md has the steps."""

import struct
import time

import uctypes

from flock.kernels.products import outer
from flock.stages import empty
from flockcore import const, messages
from flockcore.messages import BODY

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.node import Node
    from flockcore.formats import Buffer

    Task = Generator[bool, None, Any]  # yields False while it waits

_SEND = const(0)
_MERGE = const(1)  # otherwise a step takes the other board's words in place of its own
_UNIT = const(b"\x01\0\0\0")
_SLICE_MS = const(20)  # of computing, before the links get a turn


def _start(record: "Any", name: str, arguments: "tuple[Any, ...]") -> "Any":
    sequencer = record.sequencer
    for at, argument in enumerate(arguments, sequencer.start(record, name)):
        sequencer.words[at] = sequencer.word(argument)
    return sequencer


def call_steps(record: "Any", name: str, *arguments: "Any") -> None:
    """Runs a short compiled method, which takes numbers and records."""
    sequencer = _start(record, name, arguments)
    while sequencer.resume() is None:
        pass


def slowly_call_steps(record: "Any", name: str, *arguments: "Any") -> "Task":
    """Likewise, one that passes over a matrix."""
    sequencer, started = _start(record, name, arguments), time.ticks_ms()
    while sequencer.resume() is None:
        if time.ticks_diff(time.ticks_ms(), started) >= _SLICE_MS:
            yield True
            started = time.ticks_ms()


def word_of(record: "Any", name: str) -> int:
    """The place of that field among the sequencer's words."""
    return int(record.at + (record.sequencer.names[name] >> 2 & 255))


def bytes_of(words: "Buffer", count: int) -> memoryview:
    """The first so many of an array, as an exchange takes them."""
    return memoryview(uctypes.bytearray_at(uctypes.addressof(words), 4 * count))


class Exchanges:
    """The plan gives the addresses of the `group`, this board's `place` there, and its `steps`.

    Each step of an exchange says what to do, and with which place.
    """

    empty = empty

    def __init__(self, node: "Node", plan: "dict[str, Any]") -> None:
        self.node = node
        self.boards: list[int] = plan["group"]
        self.place: int = plan["place"]
        self.steps = self.inward = plan["steps"]  # the second serve where only a lead may need the result
        self.inbox: list[Any] = []
        self.task: Task | None = None

    def work(self) -> bool:
        return bool(self.task and next(self.task))

    def exchange(self, data: "Any", first: int, end: int, adds: bool = False, steps: "Any" = None) -> "Task":
        """Each board brings its run of the bytes, and the runs follow the boards' order. All end with all.

        If it `adds`, every board brings the whole, and they end with the sums of its words.
        """
        node, inbox = self.node, self.inbox
        for action, other in steps or self.steps:
            if action == _SEND:
                own = messages.pack(messages.WORDS, node.plan, first, data[first:end], self.place)
                node.endpoint.send(self.boards[other], own)
                yield True
                continue
            at = 0
            while at == len(inbox) or (
                inbox[at][0] != messages.WORDS or messages.word(inbox[at], messages.STAGE) != other
            ):
                if at == len(inbox):
                    yield False
                else:
                    at += 1
            message = inbox.pop(at)
            start, size = messages.word(message, messages.POSITION), len(message) - BODY
            if adds and action == _MERGE:
                outer(data, memoryview(message)[BODY:], _UNIT, 1, size >> 2)
            else:
                data[start : start + size] = memoryview(message)[BODY:]
                first, end = min(first, start), max(end, start + size)

    def compare(self, *own: int) -> "Task":
        """Gives, for each of these numbers, every board's."""
        size, count = len(own), len(self.boards)
        words = bytearray(4 * size * count)
        struct.pack_into("<%di" % size, words, 4 * size * self.place, *own)
        yield from self.exchange(memoryview(words), 4 * size * self.place, 4 * size * (self.place + 1))
        everyones = list(struct.unpack("<%di" % (size * count), words))
        return [[everyones[at] for at in range(first, size * count, size)] for first in range(size)]
