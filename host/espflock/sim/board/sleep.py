"""machine.lightsleep, machine.deepsleep and the RTC's memory, after ports/esp32."""

from . import events, interrupts, pins
from .outside import BOOTING, register_array, registers

SLEEP, DEEPSLEEP = 2, 4
_memory = register_array("rtc_memory")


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
