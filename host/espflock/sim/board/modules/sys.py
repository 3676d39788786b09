"""Stands in for `sys`: a chip's names and console. `_mpy` and `maxsize` stay the interpreter's."""

import sys as _sys
from collections import namedtuple as _namedtuple
from sys import argv, byteorder, exit, maxsize, modules, path, version_info  # noqa: F401

from .. import console as _console
from ..outside import settings as _settings

platform = "esp32"
version = "3.4.0; MicroPython " + _settings["version"]
implementation = _namedtuple("", ("name", "version", "_machine", "_mpy", "_build"))(  # type: ignore[call-arg]
    "micropython",
    tuple(int(part) for part in _settings["release"].split(".")) + ("",),
    _settings["machine"],
    _sys.implementation._mpy,
    _settings["build"],
)
stdin = stdout = stderr = _console.text
print_exception = _console.print_exception
