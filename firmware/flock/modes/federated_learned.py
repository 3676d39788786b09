"""A deployed classifier in rounds, with the rows that `learn` gave it."""

from flock.modes import federated_rows
from flockcore.adapters import masters_of

if False:
    from typing import Any


class _Part:
    """Of a deployed board's rows: for each class, the first one's place and their number."""

    def __init__(self, rows: "Any", firsts: "list[int]", counts: "list[int]") -> None:
        self.rows = rows
        self.firsts = firsts
        self.counts = [max(min(n, stored - at), 0) for at, n, stored in zip(firsts, counts, rows.counts)]

    def read(self, label: int, index: int, into: "Any") -> None:
        self.rows.read(label, self.firsts[label] + index, into)


class Trainee(federated_rows.Trainee):
    """The network has the round's masters only during a batch, so its owner never sees them."""

    def __init__(self, node: "Any", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        super().__init__(node, stages, plan)
        self.learner.stand_ins = node.learner.stand_ins
        self.live = self.masters
        self.masters = [memoryview(bytearray(view)) for view in self.live]

    def swap(self) -> None:
        for own, live, blob in zip(self.masters, self.live, self.node.model._aside):
            aside = masters_of(blob)
            aside[:] = live
            live[:] = own
            own[:] = aside

    def read(self, key: "Any") -> "Any":
        return _Part(self.node.learner.rows, *key) if isinstance(key, list) else super().read(key)
