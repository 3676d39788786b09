"""A classifier that is loaded for rounds, with its clients' rows in files."""

from flock.learner import Learner, Network, RowsFile
from flock.stages import path_of
from flockcore import const
from flockcore.adapters import masters_of

if False:
    from collections.abc import Generator
    from typing import Any


_BATCH = const(16)


class Trainee:
    def __init__(self, node: "Any", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        stand_ins = plan["stand_ins"]
        self.node = node
        network = Network([stages[at] for at in sorted(stages)]) if stages else node.learner.network
        self.learner = Learner(network, None, stand_ins and path_of(stand_ins))  # type: ignore[arg-type]
        self.masters = [masters_of(stage.blobs[0]) for stage in network.stages if stage.blobs]

    def swap(self) -> None:
        """Before and after each batch, for a network that serves something else between them."""

    def open(self, key: "Any") -> None:
        if isinstance(self.learner.rows, RowsFile):
            self.learner.rows.file.close()
        self.learner.rows = self.read(key)

    def read(self, key: "Any") -> "Any":
        return RowsFile(path_of(key))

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
