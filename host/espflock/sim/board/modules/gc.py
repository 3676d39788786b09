"""Stands in for `gc`, with a heap that grows as a chip's does."""

from gc import disable, enable, isenabled, threshold  # noqa: F401

from .. import heap as _heap
from ..heap import collect  # noqa: F401


def mem_alloc() -> int:
    return _heap.walk(False)


def mem_free() -> int:
    """As in py/modgc.c, this counts the system's largest free block too."""
    return _heap.walk(True) + _heap.largest_block()
