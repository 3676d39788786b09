"""What `espflock doctor` measures on a board. Times are in microseconds.

A name stays in the heap for good, so these are names that other modules have too.
"""

import gc
import os
import time

from flashbdev import bdev

from flock.kernels import products
from flock.kernels.vectors import multiply
from flockcore import const, frames
from flockcore.delivery import ACK_EVERY, Endpoint

if False:
    from collections.abc import Callable

    from flock.node import Node

_BATCHES = const(8)
_TIMING_US = const(150_000)  # after which no batch begins
_CALL_MS = const(400)  # a call holds up the heartbeats and the console


def run(work: "Callable[[], object]", calls: int) -> int:
    """The time of the quickest batch, since interrupts and collections lengthen some."""
    times: list[int] = []
    usual = gc.threshold()
    gc.threshold(-1)  # or every batch would have a collection
    while len(times) < _BATCHES and sum(times) < _TIMING_US:
        started = time.ticks_us()
        for _ in range(calls):
            work()
        times.append(time.ticks_diff(time.ticks_us(), started))
    gc.threshold(usual)
    return min(times)


def product(node: "Node", rows: int, count: int, columns: int, calls: int) -> int:
    """For `calls` products with the first `count` of a matrix's rows."""
    weights, scales = [bytearray(rows * columns)], bytearray(rows)
    x, out = bytearray(4 * columns + 8), bytearray(4 * rows)
    products.prepare(columns, 14, x, 0, x)  # a product stops at the first ratio that is zero
    elapsed = run(lambda: products.product(weights[0], x, out, scales, 0, count, columns), calls)
    weights.clear()
    gc.collect()  # which gives back the PSRAM that a large matrix took
    return elapsed


class Probe:
    """Calls a kernel on one number as a stage would: from a method, with attributes as its arguments."""

    def __init__(self) -> None:
        self.dim, self.x, self.out = 1, bytearray(4), bytearray(4)

    def forward(self) -> None:
        multiply(self.dim, self.x, self.x, self.out)


def forward(node: "Node", calls: int) -> int:
    return run(Probe().forward, calls)


def send(node: "Node", peer: int, size: int) -> "list[int]":
    """For the link to take one frame, and for both ends to deliver ACK_EVERY and acknowledge them."""
    message = bytes(size)
    queue: list[bytearray] = []  # each is read before the endpoint uses it again
    endpoint = Endpoint(0, queue.append, os.urandom)

    def work() -> None:
        for _ in range(ACK_EVERY):
            endpoint.send(0, message, size)
            endpoint.poll(0)
            while queue:
                endpoint.recycle(endpoint.receive(queue.pop(0), 0) or b"")

    frame = frames.build(frames.CAST, node.address, peer, message)  # which `peer` ignores
    node.link.set_busy(True)
    elapsed = run(lambda: node.link.send(frame), 1)
    node.link.set_busy(False)
    return [elapsed, run(work, 1)]


def read(node: "Node", size: int, calls: int) -> int:
    """For reading so many bytes of the flash `calls` times, as a store of weights does."""
    piece = bytearray(size)
    return run(lambda: bdev.readblocks(0, piece), calls)


def probe(
    node: "Node", peer: int, count: int, size: int, timeout_ms: int, in_flight: int = 1
) -> "list[int | None]":
    """Sends up to `count` bursts of `in_flight` frames. Lists the time until each is answered, or None.

    They are fragments of no connection, which every board counts and refuses at once.
    """
    link = node.link
    frame = frames.build(frames.FIRST, node.address, peer, bytes(size))
    times: list[int | None] = []
    link.set_busy(True)
    first = time.ticks_ms()
    while len(times) < count:
        connection = node.endpoint.random_id()
        started = time.ticks_us()
        for _ in range(in_flight):
            link.send(frames.stamp(frame, connection, 0))
        owed = in_flight
        while owed and time.ticks_diff(time.ticks_us(), started) < 1000 * timeout_ms:
            answer = link.receive()  # any other frame is as good as lost, and is sent again
            if answer and frames.field(answer, frames.CONNECTION) == connection:
                owed -= 1
        times.append(None if owed else time.ticks_diff(time.ticks_us(), started))
        if time.ticks_diff(time.ticks_ms(), first) + timeout_ms > _CALL_MS:
            break
    link.set_busy(False)
    return times
