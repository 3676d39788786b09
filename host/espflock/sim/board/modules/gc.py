"""Stands in for `gc`, with a heap that grows as a chip's does."""

import gc as _gc
from gc import disable, enable, isenabled, threshold  # noqa: F401

from .. import heap as _heap

mem_alloc = _heap.used


def collect() -> None:
    _gc.collect()


def mem_free() -> int:
    """As in py/modgc.c, this counts the system's largest free block too."""
    free, system = _heap.survey()
    return free + max(system)
