"""A classifier that learns from rows on flash. espflock.models.classifier.reference gives the same bits.

    network = Network(stages.load([(stage_path, adapter_path), ...], 1, 1, 1, True))
    learner = Learner(network, RowsFile(rows_path), stand_ins_path_or_None)
    loss = learner.step(seed, number, rate)

A loss is Q12 nats, summed over rows, and a rate is Q18. A damaged file raises ValueError.
"""

import struct
from array import array
from hashlib import sha256

from flock.kernels.products import mix
from flock.kernels.vectors import copy, descend, pack
from flockcore import const
from flockcore.ways import BACKWARD, FORWARD, UPDATE

if False:
    from collections.abc import Iterator
    from typing import Any, Protocol

    from flockcore.formats import Buffer

    class Rows(Protocol):
        counts: list[int]  # by class

        def read(self, label: int, index: int, into: Buffer) -> None: ...


_BATCH = const(16)
_CLIP = const(16)
_ROW_EXPONENT = const(-8)
_DIRECTIONS = const(16)  # in which a class's stand-in rows vary
_ENOUGH = const(8)  # rows of a class, for it to need no stand-ins
_SHIFTED = const(64)  # stand-ins in 256
_FIRST_BATCHES = const(4)
# Q14, for each row that a class is short of enough.
_SHRINK_UNRECOGNISED = const(256)
_SHRINK_TO_BASE = const(768)
_SHRINK_TO_ADAPTER = const(1408)
_HEADER = const(8)
_MEAN_WEIGHT = const(128)
_STAND_IN_EXPONENT = const(-15)  # Q8 rows, and Q7 weights


class Network:
    """Takes `row` through a classifier's stages."""

    def __init__(self, stages: "list[Any]") -> None:
        self.stages = stages
        self.chunk = chunk = stages[0].chunk
        self.token = token = chunk.pool[0]
        chunk.clip = _CLIP
        self.features: int = stages[0].dim
        self.classes: int = stages[-1].inner
        self.row = array("h", bytes(stages[0].in_bytes))  # packed
        self.probabilities = token.out  # Q29
        self.top = 0

    def run(self, way: int):
        sequencer = self.chunk.sequencer
        at = sequencer.start(self.chunk, "run")
        struct.pack_into(
            "7i", sequencer.words, 4 * at, self.stages[0 if way == FORWARD else -1].at, way, 0, 0, 1, True, 0
        )
        while sequencer.resume() is None:
            pass

    def score(self, label: int) -> int:
        """The loss of `row`. Also sets `probabilities`, and the likeliest class as `top`."""
        row = self.token
        copy(len(self.row), self.row, row.x)
        row.target = label
        self.run(FORWARD)
        self.top = row.top
        return int(row.loss)

    def backward(self) -> None:
        """Adds the gradient of the last `score` to the sums."""
        self.run(BACKWARD)

    def update(self, rate: int):
        self.chunk.rate = rate
        self.run(UPDATE)

    def discard(self) -> None:
        """Drops the gradients summed since the last update."""
        for stage in self.stages:
            for factor in stage.factors:
                factor.terms = 0


class RowsFile:
    """Rows as `encode_rows` writes them on the PC. They stay on flash."""

    def __init__(self, path: str) -> None:
        self.file = file = open(path, "rb")  # noqa: SIM115
        header = file.read(_HEADER)
        if len(header) != _HEADER or header[:5] != b"FLKR\x01":
            raise ValueError("damaged or foreign rows")
        classes, features = struct.unpack_from("<BH", header, 5)
        self.counts = list(array("I", file.read(4 * classes)))
        self.size = 2 * features
        self.start = _HEADER + 4 * classes
        if file.seek(0, 2) != self.start + self.size * sum(self.counts):
            raise ValueError("damaged or foreign rows")

    def read(self, label: int, index: int, into: "Buffer") -> None:
        self.file.seek(self.start + self.size * (sum(self.counts[:label]) + index))
        self.file.readinto(into)


def _place(sizes: "list[int]", index: int) -> "tuple[int, int]":
    """Among classes that lie end to end: the class, and the index within it."""
    label = 0
    while index >= sizes[label]:
        index -= sizes[label]
        label += 1
    return label, index


class Learner:
    """With the path of `stand_ins`, classes that have few rows or none get rows drawn from their spread."""

    def __init__(self, network: Network, rows: "Rows", stand_ins: "str | None" = None) -> None:
        self.network = network
        self.rows = rows
        self.values = memoryview(network.row)[:-1]
        self.stand_ins = stand_ins and RowsFile(stand_ins)
        self.sums = network.token.input  # of `mix`
        self.weight = array("i", (0,))
        self.shrinkage = self.if_recognised = _SHRINK_UNRECOGNISED

    def read(self, rows: "Rows", label: int, index: int):
        rows.read(label, index, self.values)
        self.network.row[-1] = _ROW_EXPONENT

    def mix(self, values: "Buffer", weight: int, count: int, add: int):
        self.weight[0] = weight
        mix(values, self.sums, 0, self.weight, 1, count, 1, add)

    def draw(self, spreads: RowsFile, label: int, random_bits: bytes):
        """Each class has its mean, and then the directions, as rows for `mix`."""
        n, counts = self.network, self.rows.counts
        for index in range(_DIRECTIONS + 1):
            spreads.read(label, index, self.values)
            self.mix(n.row, 2 * random_bits[index + 3] - 255 if index else _MEAN_WEIGHT, n.features, index)
        if random_bits[3] < _SHIFTED:  # by as much as a stored row lies from the mean of its class
            label, index = _place(
                counts, (random_bits[20] | random_bits[21] << 8 | random_bits[22] << 16) % sum(counts)
            )
            spreads.read(label, 0, self.values)
            self.mix(n.row, -_MEAN_WEIGHT, n.features, True)
            self.read(self.rows, label, index)
        pack(n.features, _STAND_IN_EXPONENT, self.sums, n.row, random_bits[3] < _SHIFTED)

    def batch(self, seed: int, number: int) -> "Iterator[int]":
        """Puts each row of a batch in the network's `row`, and yields its class.

        The classes lie end to end, each with its rows and its stand-ins, and each slot draws from its own
        sixteenth of them.
        """
        counts = self.rows.counts
        level = sum(counts) // max(len(counts) - counts.count(0), 1) if self.stand_ins else 0
        lacking = max(_ENOUGH - min(counts), 0)
        sizes = [
            n + (level * max(2 * (_ENOUGH - n), lacking) + 2 * _ENOUGH - 1) // (2 * _ENOUGH) for n in counts
        ]
        total = sum(sizes)
        if not number:
            b = self.network.stages[-1].factors[1].masters
            is_base = b[:2] == b"\0\x80" and b[2:] == b[:-2]  # views, since a copy would need a long stretch
            self.if_recognised = _SHRINK_TO_BASE if is_base else _SHRINK_TO_ADAPTER
            self.shrinkage = _SHRINK_UNRECOGNISED
        for slot in range(_BATCH if total else 0):
            random_bits = sha256(struct.pack("<IIB", seed, number, slot)).digest()
            index = (
                slot * total + (random_bits[0] | random_bits[1] << 8 | random_bits[2] << 16) % total
            ) // _BATCH
            label, index = _place(sizes, index)
            if index < counts[label]:
                self.read(self.rows, label, index)
                if number < _FIRST_BATCHES and self.shrinkage != self.if_recognised:
                    self.network.score(label)
                    if self.network.top == label:
                        self.shrinkage = self.if_recognised
            elif self.stand_ins:
                self.draw(self.stand_ins, label, random_bits)
            yield label

    def step(self, seed: int, number: int, rate: int) -> int:
        """One batch and one update. Returns the batch's loss from before it. With no rows, nothing moves."""
        network, loss = self.network, 0
        for label in self.batch(seed, number):
            loss += network.score(label)
            network.backward()
        if sum(self.rows.counts):
            network.update(rate)
        return loss

    def shrink(self, masters: memoryview, start: memoryview):
        """Ends a tuning. A stage's masters go back towards their start, as the reference explains."""
        weight = max(_ENOUGH - min(self.rows.counts), 0) * self.shrinkage
        steps = self.sums
        for index in range(0, len(masters), len(steps) // 2):
            count = min(len(masters) - index, len(steps) // 2) // 2
            self.mix(masters[index:], weight, count, False)
            self.mix(start[index:], -weight, count, True)
            descend(count, 0, masters[index:], steps)
