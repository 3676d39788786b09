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
    # The heap grows into the system's areas, and mem_free counts the largest block of those already.
    return spare + gc.mem_free() - max(area[2] for area in areas)
