"""machine's Timer, WDT, sleeps and RTC memory, after ports/esp32. The pool keeps their time."""

from . import events, interrupts, pins
from .outside import BOOTING, register_array, registers, settings

if False:
    from typing import Any

SLEEP, DEEPSLEEP = 2, 4
_HARDWARE_TIMERS = 2 if settings["chip"] in ("ESP32-C3", "ESP32-C6") else 4
_FIRST_VIRTUAL = interrupts.FIRST_TIMER + _HARDWARE_TIMERS
_memory = register_array("rtc_memory")


class Timer:
    ONE_SHOT, PERIODIC = 0, 1
    _source = 0  # of its interrupt; a virtual timer has one only while it is set

    def __new__(cls, number: int = -1, **_: object) -> "Timer":
        if number >= _HARDWARE_TIMERS:
            raise ValueError(
                f"Timer({number}) doesn't exist, there are only {_HARDWARE_TIMERS} hardware timers"
            )
        if number < 0:
            return object.__new__(cls)
        source = interrupts.FIRST_TIMER + number
        timer: Timer = interrupts.arguments[source] or object.__new__(cls)
        timer._source, interrupts.arguments[source] = source, timer
        return timer

    def __init__(self, number: int = -1, **options: "Any") -> None:
        if options:
            self.init(**options)

    def init(
        self,
        *,
        mode: int = 1,
        callback: object = None,
        period: int = 0xFFFFFFFF,
        tick_hz: int = 1000,
        freq: "float | None" = None,
        hard: bool = False,
    ) -> None:
        self.deinit()
        if hard:
            raise ValueError("hard Timers are not implemented")
        seconds = period / tick_hz if freq is None else 1 / freq
        if seconds <= 0:
            raise ValueError("Timer period is too short for this timer")
        if not self._source:
            if None not in interrupts.arguments[_FIRST_VIRTUAL:]:
                raise OSError("a virtual board has no more timers; deinit one")
            self._source = interrupts.arguments.index(None, _FIRST_VIRTUAL)
        interrupts.callbacks[self._source], interrupts.arguments[self._source] = callback, self
        interrupts.request(interrupts.PERIODIC if mode else interrupts.ONE_SHOT, self._source, seconds)

    def deinit(self) -> None:
        if self._source:
            interrupts.callbacks[self._source] = None
            interrupts.request(interrupts.ONE_SHOT, self._source, 0)
        if self._source >= _FIRST_VIRTUAL:
            interrupts.arguments[self._source] = None
            self._source = 0


class WDT:
    def __init__(self, id: int = 0, timeout: int = 5000) -> None:
        if id != 0:
            raise ValueError
        if timeout <= 0:
            raise ValueError("WDT timeout too short")
        interrupts.request(interrupts.WATCHDOG, 0, timeout / 1000)

    def feed(self) -> None:
        registers.feeds = registers.feeds + 1 & 0xFFFFFFF


def wake_reason() -> int:
    return int(registers.wake_reason)


def _sleep(depth: int, kind: int, milliseconds: "int | None") -> None:
    phase, registers.phase = registers.phase, BOOTING  # input waits, and Ctrl-C wakes no chip
    registers.wake_reason = 0
    wake = pins.wake_on if pins.wake_from & kind else -1
    try:
        interrupts.request(depth, wake, -1 if milliseconds is None else milliseconds / 1000)
        while kind == DEEPSLEEP or not wake_reason():
            events.wait(1000)
    finally:
        registers.phase = phase


def lightsleep(milliseconds: "int | None" = None) -> None:
    _sleep(interrupts.LIGHT_SLEEP, SLEEP, milliseconds)


def deepsleep(milliseconds: "int | None" = None) -> None:
    _sleep(interrupts.DEEP_SLEEP, DEEPSLEEP, milliseconds)


class RTC:
    def memory(self, data: "bytes | str | None" = None) -> "bytes | None":
        if data is None:
            return bytes(memoryview(_memory)[: registers.rtc_length])
        data = data.encode() if isinstance(data, str) else bytes(data)
        if len(data) > len(_memory):
            raise ValueError("buffer too long")
        _memory[: len(data)] = data
        registers.rtc_length = len(data)
        return None
