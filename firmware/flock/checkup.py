"""What `espflock doctor` measures on a board."""

import time

from flock import borrow
from flock.kernels.products import prepare, product
from flockcore import const, frames

if False:
    from flock.node import Node

CALLS = ("kernels", "probe")
_BATCHES = const(8)
_CALL_MS = const(400)  # a call holds up the heartbeats and the console


def kernels(node: "Node", rows: int, columns: int, calls: int) -> "list[object]":
    """The kernels that give wrong answers, and the least microseconds for `calls` matrix products."""
    weights, scales = bytearray(rows * columns), bytearray(rows)
    ratios, out = bytearray(4 * columns + 8), bytearray(4 * rows)
    prepare(columns, 14, ratios, 0, ratios)  # a product stops at the first ratio that is zero
    times = []
    for _ in range(_BATCHES):
        started = time.ticks_us()
        for _ in range(calls):
            product(weights, ratios, out, scales, 0, rows, columns)
        times.append(time.ticks_diff(time.ticks_us(), started))
    node.about["failed_kernels"] = borrow("flock.selftest").failures()
    return [node.about["failed_kernels"], min(times)]


def probe(node: "Node", peer: int, count: int, size: int, timeout_ms: int) -> "list[int | None]":
    """Sends up to `count` frames, once each. Lists each one's round trip in microseconds, or None.

    They are fragments of no connection, which every board counts and refuses at once.
    """
    link = node.link
    frame = frames.build(frames.FIRST, node.address, peer, bytes(size))
    times: list[int | None] = []
    link.set_busy(True)
    first = time.ticks_ms()
    while len(times) < count and time.ticks_diff(time.ticks_ms(), first) < _CALL_MS:
        connection = node.endpoint.random_id()
        started = time.ticks_us()
        link.send(frames.stamp(frame, connection, 0))
        times.append(None)
        while time.ticks_diff(time.ticks_us(), started) < 1000 * timeout_ms:
            answer = link.receive()  # any other frame is as good as lost, and is sent again
            if answer and frames.field(answer, frames.CONNECTION) == connection:
                times[-1] = time.ticks_diff(time.ticks_us(), started)
                break
    link.set_busy(False)
    return times
