"""Charges a paced board for each kernel call, by wrapping the kernels as the firmware imports them."""

import builtins
import sys

from . import clock
from .outside import settings

if False:
    from typing import Any

_METERED = ("flock.kernels", "flock.modes.speculative")
_import = builtins.__import__
_sources = settings.pop("meters")
_kernels: "dict[str, Any]" = {name: None for name in _sources}
_state = {"cached": None, "decoded": None, "is_running": False, "is_fed": False}
_meters: "dict[str, Any]" = {"kernels": _kernels, "spend": clock.spend, "state": _state}


def _metered_import(name: str, *rest: "Any") -> object:
    imported = _import(name, *rest)
    if name.startswith(_METERED):
        for path, module in sys.modules.items():
            for kernel in _kernels if path.startswith(_METERED) else ():
                found = getattr(module, kernel, None)
                if callable(found) and found is not _meters[kernel]:
                    _kernels[kernel] = found
                    setattr(module, kernel, _meters[kernel])
    return imported


def install() -> None:
    """Before the heap is laid out, so that the meters take none of the board's."""
    while _sources:
        exec(_sources.popitem()[1], _meters)
    if clock.costs:
        builtins.__import__ = _metered_import  # type: ignore[assignment]
