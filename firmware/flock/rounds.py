"""`flock.sensor.Model`, for a board that also takes part in federated rounds.

    from flock.rounds import Model  # before Wi-Fi starts

Its `poll` also gives the node a turn, so it reads the console and ESP-NOW. The node answers only the calls
of a round: none restarts the board, loads another model, or reads a row.

For flock.modes, `node.about["deployed"]` has the base's hash as `model`, the adapter's `rank`, and the
`rows` of each class. `node.learner` is the `Learner` over those rows. Its network holds the owner's adapter
between turns, and `node.learner.adopt(masters)` replaces that for good. `node.learner.start()` gives the
masters that its own tuning starts from.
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
from flock.memory import free_bytes
from flock.stages import projection
from flockcore import const, messages

if False:
    from typing import Any

    from flockcore.formats import Buffer

_SLICE_MS = const(4)

# These serve language models, and an ESP32-C3 needs their heap.
calls.Calls.load = calls.Calls.adapter = calls.Calls.run_other = None  # type: ignore[assignment, method-assign]
projection.norm_backward = projection.Learner.__init__ = None  # type: ignore[assignment, method-assign]


class Calls(calls.Calls):
    CALLS = ("describe", "release", "load", "statistics", "neighbours", "seek")

    def run_other(self, name: str, arguments: "list[Any]") -> None:
        if name != "probe":  # which finds the speed of wires
            raise ValueError("no such call", name)
        node = self.node
        node.answer(node.caller, messages.REPLY, borrow("flock.checkup").probe(node, *arguments))

    def seek(self, *channels: int) -> int:
        link = self.node.link
        return int(link.held_on) if is_owned(link.station) else super().seek(*channels)

    def describe(self) -> "dict[str, Any]":
        node = self.node
        gc.collect()
        node.about["capacity"] = free_bytes()
        node.about["deployed"]["rows"] = node.learner.rows.counts
        return node.about

    def load(self, *plan: "Any") -> None:
        held, owners, _, in_flight, streams, _, fast, *mode = borrow("flock.loading").positional(*plan)
        if held or mode[:1] != ["federated"]:
            raise ValueError("a deployed board only takes part in rounds")
        self.release()
        shard = borrow("flock.modes.federated").Worker
        self.node.learner.interrupt()
        serving = shard(self.node, {}, owners, in_flight, streams, *mode[1:])
        borrow("flock.loading").serve(self.node, serving, fast)


class Model(sensor.Model):
    if False:
        _node: Any

    def __init__(self) -> None:
        super().__init__()
        self._guest: Any = None
        densely(borrow("flock.opening").join, self, sensor.KERNELS, Calls)
        self._node.learner.start = self._start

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
        for stage in self._network.stages:
            stage.terms = 0

    def _start(self) -> "list[memoryview]":
        """They lie in the spare adapter, so they hold only until the next `poll`."""
        self._interrupt()
        self._read(self._spare, 1)
        return [memoryview(blob)[8:-4] for blob in self._spare]

    def _adopt(self, masters: "list[Buffer]") -> None:
        """For each stage, its blob without the header and the checksum. The board tunes on from them."""
        for spare, live, values in zip(self._spare, self._blobs, masters):
            spare[:] = live
            memoryview(spare)[8:-4] = values
        self._begin_with_spare(0)


def stand_by() -> None:
    """For a deployed board whose main.py is still espflock's."""
    model = Model()
    while True:
        if not model.poll():
            machine.idle()
