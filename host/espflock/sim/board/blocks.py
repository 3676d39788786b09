"""One long stretch of the interpreter's heap, seen through the collector's own table (py/gc.c).

The table has two bits a block: free, the head of an object, or its tail. Marking blocks there makes an object
without touching its memory. Unless it is `held`, the next collection frees it. Positions count blocks.
"""

import gc
import sys
from array import array

import micropython
import uctypes
from micropython import const

HALVES = 2 if sys.maxsize >> 32 else 1  # 32-bit halves in a word
BYTES = 16 * HALVES  # in a block
_TAILS = const(0xAA)  # four of them
_MOST_HELD = const(64)

table = bytearray()
_memory = bytearray()
_held = array("I", [0] * HALVES * _MOST_HELD)  # the collector takes these for pointers


@micropython.viper
def _tails_below(start: ptr8, wanted: int) -> int:
    """How far below `start` the first run of so many bytes of tails begins."""
    at = 0
    run = 0
    while run < wanted or start[at - 1] == _TAILS:
        at -= 1
        run += 1
        if start[at] != _TAILS:
            run = 0
    return 0 - at


def take(count: int) -> bytearray:
    """Sets the stretch aside, from a whole byte of the table on. The result keeps the blocks before it."""
    global table, _memory
    whole = bytearray(BYTES * (count + 8))
    start = uctypes.addressof(whole)
    tails = start - _tails_below(whole, count // 4)
    before = uctypes.bytearray_at(tails - 1, 1)[0]
    skipped = 1
    while before >> 8 - 2 * skipped & 3 != 1:  # the head, and the tails that share its byte
        skipped += 1
    table = uctypes.bytearray_at(tails, count // 4 + 1)
    # One byte in, since a pointer to a block would keep what lies there alive.
    _memory = uctypes.bytearray_at(start + BYTES * skipped + 1, 1)
    # The blocks after the stretch become an object of their own.
    _mark(table, count, count + 1, 1, 2)
    _point(_held, HALVES * (_MOST_HELD - 1), _memory, BYTES * count - 1, HALVES)
    return whole


def open_up(count: int) -> None:
    _mark(table, 0, count, 0, 0)
    gc.collect()  # or the allocator would not look there


@micropython.viper
def _mark(table: ptr8, start: int, end: int, kind: int, rest: int):
    """The first block gets that `kind`: 0 for free, 1 for a head and 2 for a tail."""
    words = ptr32(table)
    sixteen = rest * 0x5555 * 0x10001
    while start < end:
        if start & 15 == 0 and start + 16 <= end and kind == rest:
            words[start >> 4] = sixteen
            start += 16
        else:
            shift = (start & 3) << 1
            table[start >> 2] = table[start >> 2] & (255 ^ 3 << shift) | kind << shift
            kind = rest
            start += 1


@micropython.viper
def _skip(table: ptr8, start: int, end: int, kind: int) -> int:
    """The first block that is not of that kind."""
    words = ptr32(table)
    sixteen = kind * 0x5555 * 0x10001
    while start < end:
        if start & 15 == 0 and start + 16 <= end and words[start >> 4] == sixteen:
            start += 16
        elif table[start >> 2] >> ((start & 3) << 1) & 3 == kind:
            start += 1
        else:
            return start
    return end


@micropython.viper
def _survey(table: ptr8, start: int, end: int, longest: bool) -> int:
    words = ptr32(table)
    free = 0
    run = 0
    best = 0
    while start < end:
        step = 1
        kind = table[start >> 2] >> ((start & 3) << 1) & 3
        if start & 15 == 0 and start + 16 <= end and words[start >> 4] == kind * 0x5555 * 0x10001:
            step = 16
        start += step
        run += step
        if kind:
            run = 0
        else:
            free += step
        if run > best:
            best = run
    if longest:
        return best
    return free


@micropython.viper
def _point(held: ptr32, at: int, memory: ptr8, offset: int, halves: int):
    address = int(memory) + offset
    held[at] = address
    if halves == 2:
        held[at + 1] = address >> 16 >> 16


@micropython.viper
def _clear(memory: ptr8, start: int, end: int):
    while start < end:
        memory[start] = 0
        start += 1


def free(start: int, end: int) -> int:
    return _survey(table, start, end, False)


def longest_free(start: int, end: int) -> int:
    return _survey(table, start, end, True)


def next_used(start: int, end: int) -> int:
    return _skip(table, start, end, 0)


def past_tails(start: int, end: int) -> int:
    return _skip(table, start, end, 2)


def cover(start: int, untouched: int, end: int) -> None:
    """Fills what is free with garbage.

    Objects have lain below `untouched`. Each block there is one, so that a stale pointer keeps little.
    """
    while start < end:
        used = next_used(start, end)
        middle = min(max(start, untouched), used)
        _mark(table, start, middle, 1, 1)
        _mark(table, middle, used, 1, 2)
        start = past_tails(used + 1, end)


def last_used(start: int, end: int) -> int:
    """Where the last object ends, or `start`."""
    while (used := next_used(start, end)) < end:
        start = past_tails(used + 1, end)
    return start


def hold(slot: int, start: int, end: int) -> None:
    """Keeps those blocks from the program, if all are free. Each `slot` keeps one run."""
    if start < end and next_used(start, end) == end:
        _clear(_memory, BYTES * start - 1, BYTES * end - 1)  # old pointers would keep garbage alive
        _mark(table, start, end, 1, 2)
        _point(_held, HALVES * slot, _memory, BYTES * start - 1, HALVES)


def let_go(slot: int, start: int, end: int) -> None:
    if _held[HALVES * slot]:
        _held[HALVES * slot] = 0
        _mark(table, start, end, 0, 0)
