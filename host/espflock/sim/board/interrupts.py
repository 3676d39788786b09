"""The board's end of espflock.sim.interrupts: asks for timers and sleep, and runs the program's callbacks."""

import struct

from micropython import RingIO, const, schedule

from . import events
from .outside import on_signal, read, registers, settings, write

if False:
    from typing import Any

ONE_SHOT, PERIODIC, WATCHDOG, LIGHT_SLEEP, DEEP_SLEEP = range(5)
FIRST_TIMER = const(64)  # as a source; pins come before
_REQUEST_RECORD = const(7)

callbacks: "list[Any]" = [None] * 96  # by source
arguments: "list[Any]" = [None] * 96
_line = settings["interrupt_line"]
_arrivals, _source = bytearray(16), bytearray(1)
_waiting: "Any" = RingIO(32)
_masked = _scheduled = _in_flash = False


def request(what: int, number: int, seconds: float) -> None:
    write(1, struct.pack("<BBHiid", 255, _REQUEST_RECORD, 16, what, number, seconds), 20)


def disable_irq() -> bool:
    global _masked
    state, _masked = _masked, True
    return state


def enable_irq(state: bool) -> None:
    global _masked
    _masked = state
    _schedule()


def _collect() -> None:
    """With no branch, since `_run_next` could come between."""
    _waiting.write(_arrivals, max(read(_line, _arrivals, len(_arrivals)), 0))


def _run_next(_: object) -> None:
    """Scheduled, as a chip's callbacks are. What it has to leave, the pool signals again."""
    global _scheduled
    _scheduled = False
    if _masked or _in_flash:
        return
    _collect()
    if _waiting.readinto(_source):
        registers.interrupts_taken += 1
        if _waiting.any():
            _schedule()
        source = _source[0]
        if source < len(callbacks) and callbacks[source]:
            callbacks[source](arguments[source])


def _schedule(_signal: int = 0) -> None:
    global _scheduled
    if not _scheduled:
        try:
            _scheduled = True
            schedule(_run_next, None)
        except RuntimeError:  # the queue is full
            _scheduled = False


def _arrived() -> None:
    _collect()
    _schedule()


def _uninterrupted(method: "Any") -> "Any":
    def call(device: object, first: int, second: object, third: int = 0) -> object:
        global _in_flash
        _in_flash = True
        try:
            return method(device, first, second, third) if third else method(device, first, second)
        finally:
            _in_flash = False

    return call


def keep_out_of(block_device: type) -> None:
    """A chip's flash driver is C. A callback that wrote a file from inside ours would damage littlefs."""
    for name in ("readblocks", "writeblocks", "ioctl"):
        setattr(block_device, name, _uninterrupted(getattr(block_device, name)))


events.watch(_line, _arrived)
_handler = on_signal(settings["interrupt_signal"], _schedule, lock=True)
