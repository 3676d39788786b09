"""Sleeping until input arrives, and taking Ctrl-C."""

import select
from time import ticks_add, ticks_diff

from . import clock, heap
from .clock import ticks_ms
from .outside import RUNNING, block_signals, on_signal, read, registers, settings

if False:
    from typing import Callable

_poller = select.poll()
_handlers: "dict[int, Callable[[], object]]" = {}
_bell = settings["bell_fd"]
_rings = bytearray(256)


def take_interrupt() -> None:
    if registers.interrupt:
        registers.interrupt = 0
        raise KeyboardInterrupt


def _signalled(_: int) -> None:
    """Ctrl-C for a program that calls no stand-in. The pool signals until it is taken.

    The interpreter's own handler would also raise inside the collector, and leave the heap locked.
    """
    if registers.interrupt and registers.phase == RUNNING:
        try:
            object()
        except MemoryError:
            return
        block_signals(0)  # an exception leaves the handler without unblocking
        take_interrupt()


def watch(descriptor: int, handler: "Callable[[], object]") -> None:
    """`handler` must empty the descriptor."""
    _handlers[descriptor] = handler
    _poller.register(descriptor, select.POLLIN)


def unwatch(descriptor: int) -> None:
    _poller.unregister(descriptor)


def _handle(milliseconds: int) -> bool:
    found = False
    for descriptor, _ in _poller.ipoll(milliseconds):
        _handlers[descriptor]()
        found = True
    return found


def wait(milliseconds: int) -> None:
    """Returns early when anything new arrives on the console, the radio or a wire."""
    heap.settle()
    if not clock.costs:
        _handle(milliseconds)
    else:
        clock.catch_up()
        if not _handle(0):
            clock.idle(milliseconds)
            _handle(0)
    take_interrupt()


def wait_for(ready: "Callable[[], object]", milliseconds: int) -> bool:
    """A negative time means for ever."""
    start = ticks_ms()
    while not ready():
        left = milliseconds - ticks_diff(ticks_ms(), start) if milliseconds >= 0 else 1000
        if left <= 0:
            return False
        wait(left)
    return True


def sleep(milliseconds: int) -> None:
    end = ticks_add(ticks_ms(), milliseconds + 1)  # the present millisecond is partly gone
    while milliseconds > 0:
        wait(milliseconds)
        milliseconds = ticks_diff(end, ticks_ms())
    take_interrupt()


watch(_bell, lambda: read(_bell, _rings, len(_rings)))
_sigint_handler = on_signal(2, _signalled)
