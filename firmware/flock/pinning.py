"""Makes Python's heap grow at a time and by an amount of our choosing. flock.memory says why."""

import gc
import struct

import esp32

from flock.memory import spare
from flockcore import const

if False:
    from flock.node import Node

_SLACK = const(2000)  # left to Wi-Fi beyond its reserve
_MARGIN = const(20000)


def pin(size: int) -> "list[None] | None":
    """Adds an area of that size, or as large as all the others. It lasts as long as the result does."""
    gc.collect()
    size -= max(2048, size * 13 // 512) + 64  # which the collector adds for its tables
    try:
        items = [None] * (size // struct.calcsize("P"))
    except MemoryError:  # the system has taken some meanwhile
        return None
    if spare() < 0:
        return None
    # Each pop halves the list in place. Eight items span two blocks; with one, the area would count as empty.
    del items[8:]
    for _ in range(24):
        items.append(None)
        items.pop()
    return items


def sizes() -> "tuple[int, int, int]":
    """The system's largest block, and the bytes that are in use and free in Python's heap."""
    gc.collect()
    block = max(area[2] for area in esp32.idf_heap_info(esp32.HEAP_DATA))
    return block, gc.mem_alloc(), gc.mem_free() - block


def claim(node: "Node") -> None:
    """Takes all that Wi-Fi can spare. No plan may count on the `margin` of it.

    Where Wi-Fi's reserve is what is left of the largest block, one more growth would take all of it.
    """
    block, used, free = sizes()
    size = min(block, spare() - _SLACK)
    if node.roomy or size * 125 // 128 < used + free:  # PSRAM is taken before the memory that Wi-Fi needs
        return
    node.pin = pin(size)
    node.margin = _MARGIN if node.pin and size < block else 0


def make_room(node: "Node") -> None:
    """In PSRAM. Each collection reads all the weights, so garbage must have room in proportion to them."""
    block, used, free = sizes()
    node.pause()
    if free < used // 2 < block:
        node.pin = pin(min(block, used + free))
