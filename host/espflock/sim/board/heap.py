"""A chip's memory inside the interpreter's one heap: Python's areas, and the system's regions.

Ballast fills the rest of that heap for good. Garbage covers what is free in the system's regions, so an
allocation can land there only after a collection has found no room in the areas. That is when a chip adds an
area (gc_try_add_heap in py/gc.c). `settle` then does so, and covers the regions again. Sizes count blocks.
"""

import gc
import sys

from micropython import const

from . import blocks, clock
from .blocks import BYTES
from .outside import registers, settings

_NAMES_WANTED = const(1000)  # in one table, which has a pointer and three bytes for each
_MOST_AREAS = const(24)
_WITNESS = const(4)  # blocks at the very end, whose garbage shows whether there has been a collection
_LEAST_SLACK = 2048 // BYTES  # in an area, beside the allocation that it was added for
_SIZES = [size // BYTES for size in settings["heap_areas"]]
# On 64 bits, modules and garbage take up to this much more. It is in the first area, and is not reported.
_HIDDEN = 11_600 // BYTES * (blocks.HALVES - 1)
_FOR_STAGES: int = settings["heap_for_stages"] // BYTES  # likewise, but reported once their code is in
_SIZES[0] += _HIDDEN + _FOR_STAGES
_END = sum(_SIZES) + len(_SIZES) + 3 & -4
_WITNESS_AT = _END // 4  # in the table


class _Region:
    """Areas take it from the bottom, and Wi-Fi from the top."""

    def __init__(self, index: int) -> None:
        self.low = sum(_SIZES[:index]) + index  # one block parts it from the last
        self.size = self.lowest_free = _SIZES[index]
        self.high = self.low + self.size
        self.untouched = self.low  # by the program, from there on
        self.is_internal = index > 1 or not settings["psram"]

    def stray(self) -> int:
        """The first block of the program's that lies in no area, or `high`."""
        return blocks.next_used(self.low, self.high)


class _Area:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.start = self.end = 0  # of its objects
        self.tables_end = 0
        self.region: "_Region | None" = None


_regions = [_Region(index) for index in range(1, len(_SIZES))]
_areas = [_Area(slot) for slot in range(_MOST_AREAS)]  # made now, so that growing makes no garbage
_areas[0].end = _areas[0].tables_end = _SIZES[0]
_ballast: object = None
queued = 0  # bytes of the system's, in frames that the radio has yet to send
_witness = -1
_strays = 0  # blocks outside the areas, which a chip would have put inside after one more collection


def _fill() -> None:
    global _ballast
    for size in (4096, 256, 0):
        try:
            while True:
                _ballast = (_ballast, bytearray(size) if size else None)
        except MemoryError:
            pass


def lay_out() -> None:
    global _ballast
    # Tables of names double in size (py/qstr.c), so the stand-ins' names would decide what a program's cost.
    # The next table is opened here instead, outside the areas. See NAME_BYTES in espflock.devices.firmware.
    for first in range(0, 5000, 100):
        names = [str(number) for number in range(first, first + 100)]
        before = gc.mem_alloc()
        for name in names:
            hasattr(None, name)
        if gc.mem_alloc() - before > _NAMES_WANTED * (4 * blocks.HALVES + 3):
            break
    del names
    gc.collect()
    gc.disable()
    _ballast = blocks.take(_END + _WITNESS)
    gc.collect()
    _fill()
    blocks.open_up(_END + _WITNESS)
    gc.enable()
    for index in range(len(_SIZES)):
        end = _regions[index].low if index < len(_regions) else _END
        blocks.hold(_MOST_AREAS + index, _regions[index - 1].high if index else _SIZES[0], end)
    if registers.wifi_loaded:  # Wi-Fi survives a soft reset
        _take_for_wifi()
    _cover()


def _hidden() -> int:
    return _HIDDEN + _FOR_STAGES * ("flock.stages.records" not in sys.modules)


def size() -> int:
    total = -_HIDDEN - _FOR_STAGES
    for area in _areas:
        total += area.end - area.start
    return total


def _free() -> int:
    free = 0
    for area in _areas:
        if area.end:
            free += blocks.free(area.start, area.end)
    return free


def _longest_free() -> int:
    longest = 0
    for area in _areas:
        longest = max(longest, blocks.longest_free(area.start, area.end))
    return longest


def _count_strays() -> int:
    count = 0
    for region in _regions:
        count += region.high - region.low - blocks.free(region.low, region.high)
    return count


def _longest_stray() -> int:
    longest = 0
    for region in _regions:
        start = region.stray()
        while start < region.high:
            end = blocks.past_tails(start + 1, region.high)
            longest = max(longest, end - start)
            start = blocks.next_used(end, region.high)
    return longest


def _add_area(region: _Region) -> None:
    """As large as all the others, or as its first object needs, or else the whole free block."""
    start = region.stray()
    needed = blocks.past_tails(start + 1, region.high) - start
    needed += max(_LEAST_SLACK, needed * 13 // 512)
    taken = min(max(size() * 128 // 125, needed), region.high - region.low)
    for area in _areas:
        if not area.end:
            break
    area.region, area.start = region, region.low
    area.end = blocks.past_tails(region.low + taken - taken * 3 // 128, region.high)
    area.tables_end = max(region.low + taken, area.end)
    if blocks.next_used(area.end, area.tables_end) < area.tables_end:
        area.tables_end = area.end  # the program has run on past it
    blocks.hold(area.slot, area.end, area.tables_end)
    region.low = area.tables_end
    region.lowest_free = min(region.lowest_free, region.high - region.low)


def _drop_empty_areas() -> None:
    """A chip also frees one in which only the first block is used, and what lies there is then lost."""
    for slot in range(_MOST_AREAS - 1, 0, -1):
        area = _areas[slot]
        region = area.region
        if (
            region
            and region.low == area.tables_end
            and blocks.next_used(area.start + 1, area.end) == area.end
        ):
            blocks.let_go(slot, area.end, area.tables_end)
            region.low = area.start
            area.region = None
            area.start = area.end = 0


def _cover() -> None:
    global _witness, _strays
    _strays = _count_strays()
    for region in _regions:
        region.untouched = max(region.untouched, blocks.last_used(region.low, region.high))
        blocks.cover(region.low, region.untouched, region.high)
    blocks.cover(_END, _END, _END + _WITNESS)
    _witness = blocks.table[_WITNESS_AT]


def _grow() -> None:
    """Until the strays would fit the areas."""
    while (strays := _count_strays()) and (strays > _free() or _longest_stray() > _longest_free()):
        for region in _regions:
            if region.stray() < region.high:
                _add_area(region)
                break
        else:
            return  # the only stray was the frame of the call that counted them


def _after_collecting() -> None:
    _drop_empty_areas()
    _grow()
    _cover()
    registers.collections += 1
    if clock.costs:
        clock.charge("collected kB", (size() + _HIDDEN + _FOR_STAGES - _free()) * BYTES >> 10)


def collect() -> None:
    settle()
    registers.heap_walks += 1
    gc.collect()
    _after_collecting()


def _is_locked() -> bool:
    """As it is while a collection closes a file. Another collection inside that would free every object."""
    try:
        return not [None]
    except MemoryError:
        return True


def settle() -> None:
    """Each stand-in that a busy program meets calls this, and it is quick unless there was a collection."""
    if _witness >= 0 and blocks.table[_WITNESS_AT] != _witness and not _is_locked():
        for region in _regions:
            region.untouched = max(region.untouched, blocks.last_used(region.low, region.high))
        if _count_strays() or clock.costs:  # the program has gone on since, and left garbage
            gc.collect()
        _after_collecting()


def walk(counts_free: bool) -> int:
    """The bytes that are free in Python's heap, or else those in use, garbage included."""
    settle()
    registers.heap_walks += 1
    if clock.costs:
        clock.charge("walked kB", size() * BYTES >> 10)
    free = max(_free() - _strays - _hidden(), 0)
    return (free if counts_free else size() - free) * BYTES


def regions() -> "list[tuple[int, int, int, int]]":
    """Total, free, largest free block and lowest free so far, in bytes."""
    settle()
    found, owed = [], queued
    for each in _regions:
        longest = (each.high - each.low) * BYTES
        taken = min(owed, longest) * each.is_internal
        owed -= taken
        found.append((each.size * BYTES, longest - taken, longest - taken, each.lowest_free * BYTES))
    return found


def largest_block() -> int:
    largest = 0
    for region in _regions:
        largest = max(largest, region.high - region.low)
    return largest * BYTES


def left_for_wifi() -> int:
    """In bytes. The driver cannot use PSRAM."""
    settle()
    free = 0
    for region in _regions:
        free += (region.high - region.low) * region.is_internal
    return free * BYTES


def _take_for_wifi() -> None:
    """The small regions first, as on a chip."""
    wanted = settings["wifi_bytes"] // BYTES
    for index in range(len(_regions) - 1, -1, -1):
        region = _regions[index]
        taken = min(wanted, region.high - region.low)
        blocks.hold(_MOST_AREAS + len(_SIZES) + index, region.high - taken, region.high)
        region.high -= taken
        region.lowest_free = min(region.lowest_free, region.high - region.low)
        wanted -= taken


def load_wifi() -> bool:
    """Takes the driver's memory from the system's regions, if it is there."""
    if left_for_wifi() < settings["wifi_bytes"] + settings["driver_reserve"]:
        return False
    gc.collect()
    _take_for_wifi()
    _cover()
    return True
