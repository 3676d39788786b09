"""The node of `flock.rounds`. It answers only the calls of a round: none restarts the board, loads another
model, or reads a row."""

import gc

from flock import calls, sensor
from flock.links.console import Console
from flock.memory import free_bytes
from flock.node import Node
from flockcore.adapters import masters_of

if False:
    from typing import Any


class RoundsNode(Node):
    """A round's trainee works with its `learner`, whose network holds the owner's adapter between turns.

    `about["deployed"]` has the base's hash as `model`, the adapter's `rank`, and the `rows` of each class.
    """

    def __init__(self, model: "Any", about: "dict[str, Any]", mac: bytes, link: "Any") -> None:
        allowed = {name: calls.CALLS[name] for name in ("release", "statistics", "neighbours", "probe")}
        allowed.update(describe=RoundsNode.describe, seek=RoundsNode.seek, load=RoundsNode.load_round)
        super().__init__(about, mac, Console(), link, allowed)
        self.model = model
        self.learner = model._learner

    def describe(self) -> "dict[str, Any]":
        gc.collect()
        self.about["capacity"] = free_bytes()
        self.about["deployed"]["rows"] = self.learner.rows.counts
        return self.about

    def seek(self, *channels: int) -> int:
        from flock.links.guest import is_owned

        return int(self.link.held_on) if is_owned(self.link.station) else calls.seek(self, *channels)

    def load_round(self, plan: "dict[str, Any]") -> None:
        if plan["stages"] or plan["mode"] != "federated":
            raise ValueError("a deployed board only takes part in rounds")
        self.model._interrupt()
        calls.load(self, plan)

    def starts(self) -> "list[memoryview]":
        """The masters that the board's own tuning starts from. They hold only until the next `poll`."""
        model = self.model
        model._interrupt()
        list(sensor._history().starts(model._learned, model._spare))
        return [masters_of(blob) for blob in model._spare]

    def adopt(self, masters: "list[memoryview]") -> None:
        """Replaces the owner's adapter, as a change that `undo` takes back. The board tunes on from it."""
        model = self.model
        model._interrupt()
        for spare, live, values in zip(model._spare, model._blobs, masters):
            spare[:] = live
            masters_of(spare)[:] = values
        sensor._history().begin(model._learned)
        model._write(0, None)
