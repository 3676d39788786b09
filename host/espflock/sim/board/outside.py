"""What a board has from its pool: settings, shared memory and the C library."""

import json
import os
import sys

import ffi
import uctypes

if False:
    from typing import Any, Callable

settings = json.loads(str(os.getenv("ESPFLOCK_BOARD")))
quirks = settings["quirks"]

# These calls take and return small integers, so they make no garbage.
_libc = ffi.open(None)
read = _libc.func("i", "read", "ipL")
write = _libc.func("i", "write", "iPL")
open_file = _libc.func("i", "open", "si")
_signal = _libc.func("v", "signal", "iC")
block_signals = _libc.func("i", "sigsetmask", "i")
processor_us = _libc.func("i", "clock", "")
_exit = _libc.func("v", "_exit", "i")
_mmap = _libc.func("p", "mmap", "pLiiil")

if sys.platform == "linux":
    _libc.func("i", "prctl", "iL")(1, 9)  # PR_SET_PDEATHSIG, SIGKILL: die with a killed pool


def shared(descriptor: int, size: int) -> int:
    """The address of a file mapped for reading and writing."""
    return int(_mmap(None, size, 3, 1, descriptor, 0))


_descriptor, _size, _fields = settings.pop("registers")  # see espflock.sim.registers
_address = shared(_descriptor, _size)
registers: "Any" = uctypes.struct(
    _address, {name: uctypes.INT32 | offset for name, (offset, length, _) in _fields.items() if not length}
)


def register_array(name: str) -> "Any":
    """Stand-ins map these once, so that their use makes no garbage."""
    offset, length, size = _fields[name]
    if length == size:
        return uctypes.bytearray_at(_address + offset, size)
    return uctypes.struct(_address + offset, {"value": (uctypes.ARRAY, uctypes.INT32 | length)}).value


severed = register_array("severed")
BOOTING, AT_PROMPT, RUNNING = range(3)


def reset(cause: str) -> None:
    registers.phase = BOOTING
    _exit(settings["exit_codes"][cause])


def on_signal(number: int, handler: "Callable[[int], None]", lock: bool = False) -> object:
    """The caller keeps the result, or the collector frees the handler."""
    callback = ffi.callback("v", handler, "i", lock=lock)
    _signal(number, callback)
    return callback


def discard(descriptor: int, scratch: bytearray) -> None:
    while read(descriptor, scratch, len(scratch)) > 0:
        pass
