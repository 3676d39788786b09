"""How much a board can still allocate.

When an allocation fails, Python's heap doubles, or else takes the system's largest free block (py/gc.c).
Nothing can forbid that, and Wi-Fi lives on what the system has left.
"""

import gc

import esp32

from flockcore import const

_IN_USE = const(8000)
PSRAM_BYTES = const(1_000_000)  # no chip has this much of its own

reserve = 20000  # with less than this, Wi-Fi stops receiving and says nothing


def without_wifi() -> None:
    global reserve
    reserve = 0


def spare() -> int:
    """What the system has beyond Wi-Fi's reserve, which must not be in PSRAM. It walks none of our heap."""
    total = -reserve
    for area in esp32.idf_heap_info(esp32.HEAP_DATA):
        total += area[1] if area[0] < PSRAM_BYTES else 0
    return total


def is_starved() -> bool:
    """Frames on their way take some of the reserve, and Python's heap takes far more when it grows."""
    return spare() < -_IN_USE


def free_bytes() -> int:
    left = spare()
    if left < -_IN_USE:  # what is free inside Python's heap is of no use to the radio
        return left
    areas: list[tuple[int, ...]] = esp32.idf_heap_info(esp32.HEAP_DATA)
    blocks = [area[2] for area in areas]
    free = gc.mem_free() - max(blocks)  # mem_free counts the system's largest block too
    used = gc.mem_alloc()
    if max(areas)[0] > PSRAM_BYTES:
        return free + max(areas)[2] // 128 * 125  # the collector's tables take the rest
    while True:
        blocks.sort()
        step = min(blocks[-1], (used + free) * 128 // 125)
        if not 0 < step <= left:  # a step that would eat the reserve is no room
            return free
        blocks[-1] -= step
        left -= step
        free += step * 125 // 128
