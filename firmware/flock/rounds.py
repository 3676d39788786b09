"""`flock.sensor.Model`, for a board that also takes part in federated rounds.

    from flock.rounds import Model  # before Wi-Fi starts

Its `poll` also gives the node a turn, so it reads the console and ESP-NOW. The node answers only the calls
of a round: none restarts the board, loads another model, or reads a row.
"""

# ruff: noqa: E402
import gc
import json
import time

import machine

from flock import borrow, densely, sensor

with open("/espflock/settings.json") as file:
    if json.load(file)["installed"]["link"] != "uart":
        import network

        from flock.links import cipher  # noqa: F401  # its kernels must come before Wi-Fi too

        # The driver takes its memory now, before the heap grows into it. This starts no radio.
        network.WLAN(network.STA_IF)
        from flock.links.guest import is_owned
del file

from flock import calls
from flock.links.console import Console
from flock.memory import free_bytes
from flock.node import Node
from flockcore import const
from flockcore.adapters import RANK, masters_of

if False:
    from typing import Any

_SLICE_MS = const(4)


class _Node(Node):
    """A round's trainee works with its `learner`, whose network holds the owner's adapter between turns.

    `about["deployed"]` has the base's hash as `model`, the adapter's `rank`, and the `rows` of each class.
    """

    def __init__(self, model: "Any", about: "dict[str, Any]", mac: bytes, link: "Any") -> None:
        allowed = {name: calls.CALLS[name] for name in ("release", "statistics", "neighbours", "probe")}
        allowed.update(describe=_Node.describe, seek=_Node.seek, load=_Node.load_round)
        super().__init__(about, mac, Console(), link, allowed)
        self.model = model
        self.learner = model._learner

    def describe(self) -> "dict[str, Any]":
        gc.collect()
        self.about["capacity"] = free_bytes()
        self.about["deployed"]["rows"] = self.learner.rows.counts
        return self.about

    def seek(self, *channels: int) -> int:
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
        sensor._history().read_start(model._learned, model._spare)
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


class Model(sensor.Model):
    def __init__(self) -> None:
        super().__init__()
        join = borrow("flock.deployed.join").join
        self._node, self._guest = densely(join, lambda *rest: _Node(self, *rest), self._blobs[0][RANK])

    def poll(self) -> bool:
        """Call it at least every 200 ms. True while there is more to do at once."""
        node = self._node
        if self._guest:
            self._guest.poll()
        # A round's batches use the same sums, so they may come only between two of its own.
        busy = self._tune(-1 if node.shard else _SLICE_MS)
        started = time.ticks_ms()
        while node.safe_turn():
            if time.ticks_diff(time.ticks_ms(), started) >= _SLICE_MS:
                return True
        return busy

    def _interrupt(self) -> None:
        self._tuning = None
        self._learner.network.discard()


def stand_by() -> None:
    """For a deployed board whose main.py is still espflock's."""
    model = Model()
    while True:
        if not model.poll():
            machine.idle()
