"""Stands in for `esp32`."""

from .. import heap as _heap

HEAP_EXEC = 1
HEAP_DATA = 4


def idf_heap_info(capabilities: int) -> "list[tuple[int, int, int, int]]":
    return _heap.regions()
