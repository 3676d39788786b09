"""Stands in for `os`: a chip's `uname`, and nothing that reaches the PC."""

from collections import namedtuple as _namedtuple
from os import *  # noqa: F403

from ..outside import settings as _settings

for _name in ("errno", "getenv", "putenv", "system", "unsetenv"):
    globals().pop(_name, None)

_Uname = _namedtuple("", ("sysname", "nodename", "release", "version", "machine"))  # type: ignore[name-match]
_uname = _Uname("esp32", "esp32", _settings["release"], _settings["version"], _settings["machine"])


def uname() -> object:  # type: ignore[no-redef]
    return _uname


def sync() -> None:  # type: ignore[no-redef]
    """Every write has already reached the image."""
