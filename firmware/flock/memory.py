"""How much a board can still allocate."""

import gc

import esp32

from flockcore import const

_DRIVER_RESERVE = const(20000)  # with less than this, Wi-Fi stops receiving and says nothing


def free_bytes() -> int:
    areas: list[tuple[int, ...]] = esp32.idf_heap_info(esp32.HEAP_DATA)
    spare = sum(area[1] for area in areas) - _DRIVER_RESERVE
    if spare < 0:  # what is free inside Python's heap is of no use to the radio
        return spare
    blocks = [area[2] for area in areas]
    free = gc.mem_free() - max(blocks)  # mem_free counts the system's largest block too
    used = gc.mem_alloc()
    # The heap doubles, or else takes a whole block (py/gc.c). A step that would eat the reserve is no room.
    while True:
        blocks.sort()
        step = min(blocks[-1], used + free)
        if not 0 < step <= spare:
            return free
        blocks[-1] -= step
        spare -= step
        free += step
