"""Stands in for `esp`."""

from ..outside import settings as _settings

LOG_NONE, LOG_ERROR, LOG_WARNING, LOG_INFO, LOG_DEBUG, LOG_VERBOSE = range(6)


def osdebug(uart: "int | None", level: int = LOG_ERROR) -> None:
    """A virtual board's system logs nothing after its boot text."""


def flash_size() -> int:
    return 0x200000 + int(_settings["filesystem"])
