"""Stands in for `time`: ticks that wrap at 2**30 soon after power-on, and sleeps that Ctrl-C can end."""

import time as _time
from time import gmtime, localtime, mktime, time_ns  # noqa: F401
from time import ticks_add as _add

from micropython import const

from .. import events as _events
from ..clock import ticks_ms as _ms
from ..clock import ticks_us as _us
from ..outside import settings as _settings

_MASK = const(0x3FFFFFFF)
_HALF = const(0x20000000)


def ticks_diff(later: int, earlier: int) -> int:
    difference = (later - earlier) & _MASK
    return difference if difference < _HALF else difference - _MASK - 1


def ticks_add(ticks: int, delta: int) -> int:
    if not -_HALF < delta < _HALF:
        raise OverflowError("ticks interval overflow")
    return _add(ticks, delta) & _MASK


_ms_offset = ticks_diff(_settings["ticks_ms"], _ms())
_us_offset = ticks_diff(_settings["ticks_ms"] * 1000, _us())


def ticks_ms() -> int:
    return _add(_ms(), _ms_offset) & _MASK


def ticks_us() -> int:
    return _add(_us(), _us_offset) & _MASK


ticks_cpu = ticks_us
sleep_ms = _events.sleep


def sleep(seconds: float) -> None:
    _events.sleep(int(seconds * 1000))


def sleep_us(microseconds: int) -> None:
    _events.sleep(microseconds // 1000)
    start = ticks_us()
    while ticks_diff(ticks_us(), start) < microseconds % 1000:
        pass


def time() -> int:
    return int(_time.time())
