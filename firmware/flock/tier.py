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
_COMMON = const("flock.kernels")
_LANGUAGE = const("flock.kernels.language")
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


def _check(last: str) -> "list[str]":
    __import__(last)
    failed: list[str] = flock.borrow("flock.selftest").failures(last == _LANGUAGE)
    return failed


def _objection(marker: str) -> "str | None":
    if marker.strip(_UNFINISHED):
        return marker
    # A power cut or the reset button may have ended the check, so those earn another try.
    crashed = machine.reset_cause() in (machine.HARD_RESET, machine.WDT_RESET, machine.SOFT_RESET)
    if len(marker) >= (1 if crashed else _TRIES):
        return "the board stopped while it checked the native kernels"
    return None


def _import_native(package: "Any", marker: str, last: str) -> None:
    """Restarts the board unless they pass."""
    home = package.__path__
    _write(marker + _UNFINISHED)
    try:
        package.__path__ = home + _NATIVE
        __import__(_COMMON)  # whose own path then leads to the rest of its tier
        package.__path__ = home
        failed = _check(last)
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


def choose(with_language: bool = True) -> "dict[str, Any]":
    """What the board tells of its kernels. A later call may add the language model's, in the same tier."""
    try:
        return _choose(_LANGUAGE if with_language else _COMMON)
    except MemoryError:
        cure = "import flock before Wi-Fi starts, and press RESET"
        raise MemoryError("no room for the kernels: " + cure) from None


def _choose(last: str) -> "dict[str, Any]":
    package: Any = flock
    note = None
    if _COMMON in sys.modules:  # as after Ctrl-C, when `flock.serve()` finds those of its first start
        is_native = _NATIVE in package.kernels.__path__
    else:
        # The S2 loads the same files as the ESP32 and the S3, but has neither MAC16 nor loops.
        is_native = "S2" not in os.uname().machine.split()[-1] and _has_native(package)
        note = _objection(_read()) if is_native else None
        is_native = is_native and not note
    if is_native and last not in sys.modules:
        _import_native(package, _read(), last)
        failed = []
    else:
        failed = _check(last)
    return {"tier": "native" if is_native else "viper", "tier_note": note, "failed_kernels": failed}
