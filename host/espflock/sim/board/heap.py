"""A chip's memory inside the interpreter's one heap.

Ballast fills all but the chip's areas, so those limits are real. On a chip the first area is Python's heap,
which grows into the others (gc_try_add_heap in py/gc.c); `survey` works out how far it would have grown.
"""

import gc
import sys

from uctypes import addressof

from .outside import registers, settings

_WORD = 8 if sys.maxsize >> 32 else 4
_AREAS: "list[int]" = settings["heap_areas"]
_TOTAL = sum(_AREAS)
_RESERVE: int = settings["driver_reserve"]
_WIFI_PIECE = 2048
_SPARE_NAMES = 800  # with the stand-ins' own, enough to open the table of 1,280
_wifi: "list[bytearray | None]" = [None] * (settings["wifi_bytes"] // _WIFI_PIECE)
_lowest_free = list(_AREAS[1:])
_grown_to = _AREAS[0]
_ballast: object = None
_second_area = 0  # its address


def _fill() -> None:
    global _ballast
    for size in (4096, 256, 0):
        try:
            while True:
                _ballast = (_ballast, bytearray(size) if size else None)
        except MemoryError:
            pass


def lay_out() -> None:
    global _ballast, _second_area
    # Tables of names double in size (py/qstr.c), so the stand-ins' names would decide what a program's cost.
    # The next table is opened here instead, outside the areas. See NAME_BYTES in espflock.devices.firmware.
    for number in range(_SPARE_NAMES):
        hasattr(None, str(number))
    gc.collect()
    gc.disable()
    # A cleared list gives back all but its first block at once, and that block parts it from the area before.
    areas = [[None] * (size // _WORD + 4) for size in _AREAS[:1]]
    boundary = bytearray(_AREAS[0] + 64)  # too large for any gap before the first area
    _second_area = addressof(boundary)
    areas += [[None] * (size // _WORD + 4) for size in _AREAS[1:]]
    _ballast = (areas, boundary)
    gc.collect()
    _fill()
    for area in areas:
        area.clear()
    gc.enable()
    gc.collect()
    if registers.wifi_loaded:  # Wi-Fi survives a soft reset
        load_wifi()


def used() -> int:
    """Bytes in Python's heap, garbage included."""
    return max(0, _TOTAL - gc.mem_free() - _wifi_bytes())


def _wifi_bytes() -> int:
    return len(_wifi) * _WIFI_PIECE if _wifi[-1] else 0


def _grow(needed: int) -> "tuple[int, list[int]]":
    size, free = _AREAS[0], _AREAS[1:]
    free[0] -= _wifi_bytes()
    while size < needed and max(free):
        step = min(size, max(free))
        free[free.index(max(free))] -= step
        size += step
    return size, free


def survey() -> "tuple[int, list[int]]":
    """The bytes free in Python's heap, and in each area of the system's."""
    global _grown_to
    needed = used()
    if needed > _grown_to and gc.isenabled():  # a chip collects before it grows
        gc.collect()
        needed = used()
    _grown_to, free = _grow(needed)
    return max(0, _grown_to - needed), free


def system_areas() -> "list[tuple[int, int, int, int]]":
    """Total, free, largest free block and lowest free so far."""
    free = survey()[1]
    for i, size in enumerate(free):
        _lowest_free[i] = min(_lowest_free[i], size)
    return list(zip(_AREAS[1:], free, free, _lowest_free))


def load_wifi() -> bool:
    """Takes the driver's memory from the system's heap, if it is there."""
    if sum(survey()[1]) < len(_wifi) * _WIFI_PIECE + _RESERVE:
        return False
    gc.collect()
    pieces = []
    taken = 0
    try:
        while taken < len(_wifi):
            piece = bytearray(_WIFI_PIECE - 4 * _WORD)  # and one block for the object
            if addressof(piece) > _second_area:
                _wifi[taken] = piece
                taken += 1
            else:
                pieces.append(piece)
    except MemoryError:
        for i in range(taken):
            _wifi[i] = None
    pieces.clear()
    gc.collect()
    return bool(_wifi[-1])


def starves_radio() -> bool:
    if gc.mem_free() < _RESERVE:
        gc.collect()
        return gc.mem_free() < _RESERVE
    return False
