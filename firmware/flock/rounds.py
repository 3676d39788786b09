"""`flock.sensor.Model`, for a board that also takes part in federated rounds.

    from flock.rounds import Model  # before Wi-Fi starts

Its `poll` also gives the node a turn, so it reads the console and ESP-NOW. Where the model leaves no room
for a node, it works as that of `flock.sensor` does, and tells a host so.
"""

import gc
import json
import select
import sys
import time

import machine

from flock import borrow, densely, sensor
from flockcore import const

if False:
    from typing import Any

with open("/espflock/settings.json") as file:
    if json.load(file)["installed"]["link"] != "uart":
        import network

        from flock.links import cipher  # noqa: F401  # its kernels must come before Wi-Fi too

        # The driver takes its memory now, before the heap grows into it. This starts no radio.
        network.WLAN(network.STA_IF)
del file

_SLICE_MS = const(4)
_NODE_BYTES = const(36000)  # on 32 bits, with its link, and room for its calls and for tuning


class Model(sensor.Model):
    def __init__(self) -> None:
        super().__init__()
        self._node: Any = None
        from flock.memory import free_bytes  # only now, as the heap is fullest while the model loads

        gc.collect()
        self._lacks = _NODE_BYTES - free_bytes()
        if self._lacks > 0:
            self._console = select.poll()
            self._console.register(sys.stdin, select.POLLIN)
            self._decline()
        else:
            densely(__import__, "flock.deployed.node")
            self._node, self._guest = densely(borrow("flock.deployed.join").join, self)

    def poll(self) -> bool:
        """Call it at least every 200 ms. True while there is more to do at once."""
        node = self._node
        if not node:
            while self._console.poll(0):
                if sys.stdin.buffer.read(1) == b"\n":  # the end of a host's greeting
                    self._decline()
            return self._tune(_SLICE_MS)
        if self._guest:
            self._guest.poll()
        # A round's batches use the same sums, so they may come only between two of its own.
        busy = self._tune(-1 if node.shard else _SLICE_MS)
        started = time.ticks_ms()
        try:
            while node.turn():
                if time.ticks_diff(time.ticks_ms(), started) >= _SLICE_MS:
                    return True
        except Exception as error:
            node.fail(error)
            return True
        return busy

    def _decline(self) -> None:
        """`espflock.cluster.discovery` reads this line."""
        print("flock.rounds: this board lacks", self._lacks, "bytes to take part")

    def _interrupt(self) -> None:
        self._tuning = None
        self._learner.network.discard()


def stand_by() -> None:
    """For a deployed board whose main.py is still espflock's."""
    model = Model()
    while True:
        if not model.poll():
            machine.idle()
