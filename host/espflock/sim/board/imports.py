"""What an import costs on a chip (py/builtinimport.c)."""

import builtins
import os
import sys

import vfs

from .outside import quirks, registers, settings

if False:
    from typing import Any

_EXTENSIBLE = ("machine", "os", "select", "time")  # a file may replace these, so each import looks for one
_stand_ins: "dict[str, object]" = {}
_inner: "Any" = None
_espnow: "Any" = None
_LATE_MODULE, _LATE_BYTES = settings["late_code"]
_late_code: "list[bytearray | None]" = [None]  # as much of the heap as that module's machine code takes


class _ScarceExecutableRam:
    """A filesystem whose native .mpy files can be imported once each, and only before Wi-Fi starts."""

    def __init__(self, filesystem: "Any") -> None:
        self._filesystem = filesystem
        self._source = ""
        self._imported: "set[str]" = set()

    def __getattr__(self, name: str) -> object:
        return getattr(self._filesystem, name)

    def stat(self, path: str) -> object:
        if path.endswith(".py"):
            self._source = path  # an import looks for x.py before it opens x.mpy
        return self._filesystem.stat(path)

    def open(self, path: str, mode: str) -> object:
        importing, self._source = path == self._source[:-2] + "mpy", ""
        if importing and self._is_native(path):
            if registers.wifi_loaded or path in self._imported:
                raise MemoryError("memory allocation failed")
            self._imported.add(path)
        return self._filesystem.open(path, mode)

    def _is_native(self, path: str) -> bool:
        with self._filesystem.open(path, "rb") as file:
            return bool(file.read(3)[2] >> 2)  # the architecture


def mount(filesystem: "Any" = None, place: str = "", **options: bool) -> object:
    if not place:
        return vfs.mount()  # which lists them
    scarce = quirks["scarce_executable_ram"]
    return vfs.mount(_ScarceExecutableRam(filesystem) if scarce else filesystem, place, **options)


def _is_on_flash(name: str) -> bool:
    for folder in sys.path:
        for ending in () if folder == ".frozen" else ("", ".py", ".mpy"):
            try:
                os.stat((folder and folder + "/") + name + ending)
                return True
            except OSError:
                pass
    return False


def _import(name: str, *rest: "Any") -> object:
    if name == "espnow" and settings["radio"] and name not in sys.modules:
        sys.modules[name] = _espnow  # a frozen module, which takes its buffer now
        _espnow.ESPNow._data = [None, bytearray(_espnow.MAX_DATA_LEN)]
    if name in _stand_ins and name not in sys.modules and not _is_on_flash(name):
        return _stand_ins[name]
    imported = _inner(name, *rest)
    if _LATE_BYTES and not _late_code[0] and _LATE_MODULE in sys.modules:
        _late_code[0] = bytearray(_LATE_BYTES)
    return imported


def install() -> None:
    """Once the stand-ins are listed as modules."""
    global _inner, _espnow
    _espnow = sys.modules.pop("espnow")
    for name in _EXTENSIBLE:
        _stand_ins[name] = sys.modules.pop(name)
    _inner, builtins.__import__ = __import__, _import  # type: ignore[assignment]
