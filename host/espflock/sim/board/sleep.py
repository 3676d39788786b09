"""machine.lightsleep, machine.deepsleep and the RTC's memory, after ports/esp32."""

from . import events, interrupts, page, pins
from .outside import BOOTING, registers

SLEEP, DEEPSLEEP = 2, 4
_memory = page.array("rtc_memory")


def wake_reason() -> int:
    return int(page.numbers.wake_reason)


def _sleep(depth: int, kind: int, milliseconds: "int | None") -> None:
    phase, registers.phase = registers.phase, BOOTING  # input waits, and Ctrl-C wakes no chip
    page.numbers.wake_reason = 0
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
            return bytes(memoryview(_memory)[: page.numbers.rtc_length])
        data = data.encode() if isinstance(data, str) else bytes(data)
        if len(data) > len(_memory):
            raise ValueError("buffer too long")
        _memory[: len(data)] = data
        page.numbers.rtc_length = len(data)
        return None
