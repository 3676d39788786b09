"""A whole language model on one board, which draws its batches from a file of windows."""

import os
import struct
from array import array
from binascii import crc32

from flock.jobs import Window
from flock.modes.training import TrainingWorker
from flock.stages import path_of
from flockcore import const
from flockcore.adapters import masters_of

if False:
    from collections.abc import Generator
    from typing import Any

    from flock.node import Node

_MAGIC = const(b"FLKW\x01")  # with the version
_FULL_WINDOW = const(64)


class _Window(Window):
    def finish(self, result: object) -> None:
        self.queue.pop(0)


class Trainee:
    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        alone = dict(plan, owners=[node.address] * len(stages), in_flight=1)
        self.pipeline = TrainingWorker(node, stages, alone)
        self.masters = [masters_of(stages[at].blobs[0]) for at in range(len(stages)) if stages[at].blobs]
        self.batch: int = plan["batch"]
        self.decay = plan["decay"]  # Q8, and multiplied by the rate
        self.clip = plan["clip"]
        self.path = ""
        self.count = 0

    def open(self, key: str) -> None:
        self.path = path_of(key)
        with open(self.path, "rb") as file:
            magic, self.count = struct.unpack("<5sI", file.read(9))
        if magic != _MAGIC:
            raise ValueError("damaged or foreign windows")

    def entry(self, index: int) -> "tuple[int, ...]":
        """Where the window's ids lie, their number and CRC-32, the unscored predictions, and its weight."""
        with open(self.path, "rb") as file:
            file.seek(9 + 14 * index)
            return struct.unpack("<IHIHH", file.read(14))

    def run(self, entry: "tuple[int, ...]", *training: "Any") -> "Generator[bool, None, Window]":
        tokens: Any = array("H", range(entry[1]))
        with open(self.path, "rb") as file:
            file.seek(entry[0])
            file.readinto(tokens)
        if crc32(tokens) != entry[2]:
            os.remove(self.path)  # once it is gone, the host sends it again
            raise ValueError("damaged or foreign windows")
        job = _Window(self.pipeline, tokens, entry[3], *training)
        while job.queue:
            yield self.pipeline.work()
        return job

    def drawn(self, seed: int, place: int) -> int:
        """Each pass takes every window once, by a stride that has no factor in common with their number."""
        epoch, place = divmod(place, self.count)
        offset, stride = divmod(crc32(struct.pack("<II", seed, epoch)), 65536)
        while True:
            stride += 1
            a, b = stride, self.count
            while b:
                a, b = b, a % b
            if a == 1:
                return int(offset + place * stride) % self.count

    def step(self, seed: int, number: int, rate: int) -> "Generator[bool, None, tuple[int, int]]":
        entries = [self.entry(self.drawn(seed, number * self.batch + i)) for i in range(self.batch)]
        targets = sum(each[1] - 1 - each[3] for each in entries)
        quality = sum((each[1] - 1 - each[3]) * each[4] for each in entries) // targets
        heaviest = max(each[4] for each in entries)
        # An update has the same size whatever is behind it, so few or poor tokens must step less far.
        root = 256
        while root * root > 65536 // _FULL_WINDOW * targets:
            root -= 1
        rate = (rate * root >> 8) * quality >> 8
        update = [rate, min(rate * self.decay >> 6, 65535), 0, self.clip, 0]
        loss = 0
        while entries:
            entry = entries.pop(0)
            job = yield from self.run(entry, max(entry[4] * 256 // heaviest, 1), None if entries else update)
            loss += job.loss
        return loss, targets

    def score(self) -> "Generator[bool, None, list[Any]]":
        """The summed loss, the pairs whose every target ranked first, the targets, no classes, the pairs."""
        loss = right = count = pairs = 0
        for index in range(self.count):
            job = yield from self.run(self.entry(index))
            loss += job.loss
            if job.unscored:
                right += job.tops == list(job.tokens[job.unscored + 1 :])
                pairs += 1
            count += len(job.tops)
        return [loss, right, count, (), (), (), pairs]
