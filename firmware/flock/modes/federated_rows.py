"""A classifier in rounds: one loaded for them, or a deployed one with the rows that `learn` gave it."""

from flock.learner import Learner, Network, RowsFile
from flock.stages import path_of
from flockcore import const
from flockcore.adapters import masters_of

if False:
    from collections.abc import Generator
    from typing import Any


_BATCH = const(16)


class _Part:
    """Of a deployed board's rows: for each class, the first one's place and their number."""

    def __init__(self, rows: "Any", firsts: "list[int]", counts: "list[int]") -> None:
        self.rows = rows
        self.firsts = firsts
        self.counts = [max(min(n, stored - at), 0) for at, n, stored in zip(firsts, counts, rows.counts)]

    def read(self, label: int, index: int, into: "Any") -> None:
        self.rows.read(label, self.firsts[label] + index, into)


class Trainee:
    """A deployed network has the round's masters only during a batch, so its owner never sees them."""

    def __init__(self, node: "Any", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        stand_ins = plan["stand_ins"]
        self.node = node
        self.deployed = not stages
        network = Network([stages[at] for at in sorted(stages)]) if stages else node.learner.network
        self.learner = Learner(network, None, stand_ins and path_of(stand_ins))  # type: ignore[arg-type]
        self.masters = self.live = [masters_of(stage.blobs[0]) for stage in network.stages if stage.blobs]
        if self.deployed:
            self.learner.stand_ins = node.learner.stand_ins
            self.masters = [memoryview(bytearray(view)) for view in self.live]

    def swap(self) -> None:
        for own, live, blob in zip(self.masters, self.live, self.node.model._aside) if self.deployed else ():
            aside = masters_of(blob)
            aside[:] = live
            live[:] = own
            own[:] = aside

    def open(self, key: "Any") -> None:
        if isinstance(self.learner.rows, RowsFile):
            self.learner.rows.file.close()
        if isinstance(key, list):
            self.learner.rows = _Part(self.node.learner.rows, *key)
        else:
            self.learner.rows = RowsFile(path_of(key))

    def step(self, seed: int, number: int, rate: int) -> "Generator[bool, None, tuple[int, int]]":
        self.swap()
        try:
            loss = self.learner.step(seed, number, rate)
        finally:
            self.swap()
        self.node.tokens += _BATCH
        yield True
        return loss, _BATCH

    def score(self) -> "Generator[bool, None, list[Any]]":
        """The summed loss, the rows right, and all rows. Then those two, and its answers, by class."""
        learner = self.learner
        counts = learner.rows.counts
        loss, right, answers = 0, [0] * len(counts), [0] * len(counts)
        for label, count in enumerate(counts):
            for first in range(0, count, _BATCH):
                self.swap()
                try:
                    for index in range(first, min(first + _BATCH, count)):
                        learner.read(learner.rows, label, index)
                        loss += learner.network.score(label)
                        right[label] += learner.network.top == label
                        answers[learner.network.top] += 1
                        self.node.tokens += 1
                finally:
                    self.swap()
                yield True
        return [loss, sum(right), sum(counts), right, counts, answers]
