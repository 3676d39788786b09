"""Imports the kernels of one tier, native if the chip can run it, and checks them.

Machine code is freed only by a reset, so a boot never imports both tiers. The marker on flash holds a dot
for each native check in a row that never ended, or the reason why one failed. `espflock flash` removes it.
"""

import os
import sys

import machine

import flock
from flockcore import const

if False:
    from typing import Any

_MARKER = const("/espflock/tier")
_NATIVE = const("/native")  # below this package, it holds another package `kernels`
_UNFINISHED = const(".")
_TRIES = const(3)


def _read() -> str:
    try:
        with open(_MARKER) as file:
            return str(file.read())
    except OSError:
        return ""


def _write(marker: str) -> None:
    if marker:
        with open(_MARKER, "w") as file:  # littlefs keeps the old contents until the close
            file.write(marker)
    else:
        os.remove(_MARKER)


def _check() -> "list[str]":
    failed: list[str] = flock.borrow("flock.selftest").failures()
    return failed


def _objection(marker: str) -> "str | None":
    if marker.strip(_UNFINISHED):
        return marker
    # A power cut or the reset button may have ended the check, so those earn another try.
    crashed = machine.reset_cause() in (machine.HARD_RESET, machine.WDT_RESET, machine.SOFT_RESET)
    if len(marker) >= (1 if crashed else _TRIES):
        return "the board stopped while it checked the native kernels"
    return None


def _import_native(package: "Any", marker: str) -> None:
    """Restarts the board unless they pass."""
    home = package.__path__
    _write(marker + _UNFINISHED)
    try:
        package.__path__ = home + _NATIVE
        __import__("flock.kernels")
        package.__path__ = home
        failed = _check()
        marker = "native kernels gave wrong answers: " + ", ".join(failed) if failed else ""
    except (MemoryError, ImportError):  # an import turns Ctrl-C during its search into the second
        raise  # no fault of theirs, and viper's are larger
    except Exception as error:
        marker = "the native kernels raised " + repr(error)
    finally:  # also after Ctrl-C
        package.__path__ = home
        _write(marker)
    if marker:
        machine.reset()


def _has_native(package: "Any") -> bool:
    try:
        return bool(os.stat(package.__path__ + _NATIVE))
    except OSError:
        return False


def choose() -> "dict[str, Any]":
    """What the board tells of its kernels."""
    try:
        return _choose()
    except MemoryError:
        cure = "import flock before Wi-Fi starts, and press RESET"
        raise MemoryError("no room for the kernels: " + cure) from None


def _choose() -> "dict[str, Any]":
    package: Any = flock
    note = None
    # The S2 loads the same files as the ESP32 and the S3, but has neither MAC16 nor loops.
    capable = "S2" not in os.uname().machine.split()[-1] and _has_native(package)
    if capable and "flock.kernels" not in sys.modules:
        marker = _read()
        note = _objection(marker)
        if not note:
            _import_native(package, marker)
            return {"tier": "native", "tier_note": None, "failed_kernels": []}
    __import__("flock.kernels")
    # After Ctrl-C, `flock.serve()` finds the kernels of its first start.
    tier = "native" if _NATIVE in package.kernels.__path__ else "viper"
    return {"tier": tier, "tier_note": note, "failed_kernels": _check()}
