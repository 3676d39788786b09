"""A board's time: the PC's, or, when it is paced, the sum of what its work would take on a chip.

A paced board runs only in its turn, which espflock.sim.pacing gives it. It may compute far ahead of the
others, but waits for them before it looks at a link or sends on one. Times are in steps of 10 ns since
the turn began, so that they stay small integers.
"""

import struct
import time

from micropython import const

from .outside import read, registers, settings, write

CONSOLE = const(0)
RADIO = const(1)
WIRE = const(2)
_BUSY = const(3)
_IDLE = const(4)
_PAUSE_RECORD = const(4)
_DELIVERY_RECORD = const(5)
_STEPS_A_US = const(100)

costs = settings["costs"]  # None unless paced
by_courier = bool(costs) or settings["faults"]["disturbs_timing"]  # frames go through `deliver`
_turns = settings["turns_fd"]
_record = bytearray(32)
_spent = 0


def spend(steps: int) -> None:
    global _spent
    _spent += steps * registers.slowness


def charge(what: str, count: int = 1) -> None:
    if costs:
        spend(costs[what] * count)


def _await_turn() -> None:
    global _spent
    while read(_turns, _record, 1) != 1:
        pass
    _spent = 0


def _pause(reason: int, amount: int = 0, rate: int = 0, room: int = 0, line: int = 0) -> None:
    struct.pack_into("<BBHI", _record, 0, 255, _PAUSE_RECORD, 24, _spent)
    struct.pack_into("<5i", _record, 8, reason, amount, rate, room, line)
    write(1, _record, 28)
    _await_turn()


def catch_up() -> None:
    """Afterwards, all that should have reached the board by now has done so."""
    if costs and _spent >= registers.horizon:
        _pause(_BUSY)


def idle(milliseconds: int) -> None:
    """Ends early when something arrives."""
    _pause(_IDLE, milliseconds)


def occupy(link: int, length: int, rate: int, room: int, line: int = 0) -> None:
    """Takes a link for `length` bytes. Returns once at most `room` bytes wait for it; at once if -1."""
    if costs:
        _pause(link, length, rate, room, line)


def deliver(target: int, data: bytearray, length: int) -> None:
    """`data` arrives when the link last occupied has carried it. `target` is a wire, or -1 - a station."""
    struct.pack_into("<BBHi", _record, 0, 255, _DELIVERY_RECORD, 4 + length, target)
    write(1, _record, 8)
    write(1, data, length)


def _microseconds() -> int:
    """Since the millisecond in which the turn began. Reading takes time, or a loop on it would never end."""
    spend(_STEPS_A_US)
    return int((registers.turn_steps + _spent) // _STEPS_A_US)


def _paced_ms() -> int:
    return time.ticks_add(registers.turn_ms, _microseconds() // 1000)


def _paced_us() -> int:
    return time.ticks_add(registers.turn_us, _microseconds())


ticks_ms = _paced_ms if costs else time.ticks_ms
ticks_us = _paced_us if costs else time.ticks_us

if costs:
    _await_turn()
