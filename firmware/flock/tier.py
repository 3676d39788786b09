"""Imports the kernels of the fastest tier that the chip can run, and checks them.

Machine code is freed only by a reset, so a boot never imports two tiers. The marker on flash has a line for
each of `_TIERS`: a dot for each check in a row that never ended, or the reason why one failed. A third line
says that the kernel of narrow weights must come before Wi-Fi. `espflock flash` removes the marker.
"""

import os
import sys

import machine

import flock
from flockcore import const

if False:
    from typing import Any

_MARKER = const("/espflock/tier")
_TIERS = ("native", "vector")  # below this package, each is a folder with another package `kernels`
_COMMON = const("flock.kernels")
_LANGUAGE = const("flock.kernels.language")
_NARROW = const("flock.kernels.narrow_weights")
_UNFINISHED = const(".")
_TRIES = const(3)


def _read() -> "list[str]":
    try:
        with open(_MARKER) as file:
            return (str(file.read()) + "\n\n").split("\n")[:3]
    except OSError:
        return ["", "", ""]


def _write(tier: str, marker: str) -> None:
    lines = _read()
    lines[_TIERS.index(tier) if tier else -1] = marker
    if any(lines):
        with open(_MARKER, "w") as file:  # littlefs keeps the old contents until the close
            file.write("\n".join(lines if lines[-1] else lines[:-1]))
    else:
        os.remove(_MARKER)


def _check(last: str) -> "list[str]":
    __import__(last)
    failed: list[str] = flock.borrow("flock.selftest").failures(last != _COMMON)
    return failed


def _objection(tier: str) -> "str | None":
    marker = _read()[_TIERS.index(tier)]
    if marker.strip(_UNFINISHED):
        return marker
    # A power cut or the reset button may have ended the check, so those earn another try.
    crashed = machine.reset_cause() in (machine.HARD_RESET, machine.WDT_RESET, machine.SOFT_RESET)
    if len(marker) >= (1 if crashed else _TRIES):
        return "the board stopped while it checked the %s kernels" % tier
    return None


def _import_native(package: "Any", tier: str, last: str) -> None:
    """Restarts the board unless they pass."""
    home, marker = package.__path__, _read()[_TIERS.index(tier)]
    _write(tier, marker + _UNFINISHED)
    try:
        package.__path__ = home + "/" + tier
        __import__(_COMMON)  # whose own path then leads to the rest of its tier
        package.__path__ = home
        failed = _check(last)
        marker = tier + " kernels gave wrong answers: " + ", ".join(failed) if failed else ""
    except (MemoryError, ImportError):  # an import turns Ctrl-C during its search into the second
        raise  # no fault of theirs, and viper's are larger
    except Exception as error:
        marker = "the %s kernels raised %r" % (tier, error)
    finally:  # also after Ctrl-C
        package.__path__ = home
        _write(tier, marker)
    if marker:
        machine.reset()


def _has_native(package: "Any", tier: str) -> bool:
    """Xtensa chips share their files. The S2 has neither MAC16 nor loops, and only the S3 has vectors."""
    chip = os.uname().machine.split()[-1]
    try:
        return (
            "S2" not in chip
            and ("S3" in chip or tier != "vector")
            and bool(os.stat(package.__path__ + "/" + tier))
        )
    except OSError:
        return False


def choose(with_language: bool = True, with_narrow: bool = False) -> "dict[str, Any]":
    """What the board tells of its kernels. A later call may add more of them, in the same tier."""
    is_early = with_language and _read()[-1]
    try:
        about = _choose(_LANGUAGE if with_language else _COMMON)
        return _choose(_NARROW) if with_narrow or is_early else about
    except MemoryError:
        if with_narrow and not is_early:  # Wi-Fi has taken all the memory that can hold machine code
            _write("", _NARROW)
            machine.reset()
        cure = "import flock before Wi-Fi starts, and press RESET"
        raise MemoryError("no room for the kernels: " + cure) from None


def _choose(last: str) -> "dict[str, Any]":
    package: Any = flock
    notes = []
    for tier in reversed(_TIERS):
        if _COMMON in sys.modules:  # as after Ctrl-C, when `flock.serve()` finds those of its first start
            if "/" + tier in package.kernels.__path__:
                break
        elif _has_native(package, tier):
            note = _objection(tier)
            if not note:
                break
            notes.append(note)
    else:
        tier = "viper"
    if tier != "viper" and last not in sys.modules:
        _import_native(package, tier, last)
        failed = []
    else:
        failed = _check(last)
    return {"tier": tier, "tier_note": ", and ".join(notes) or None, "failed_kernels": failed}
