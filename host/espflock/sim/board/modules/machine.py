"""Stands in for `machine`."""

from .. import clock as _clock
from .. import events as _events
from .. import outside as _outside
from .. import radio as _radio
from .. import taps as _taps
from ..i2c import I2C, SoftI2C  # noqa: F401
from ..interrupts import disable_irq, enable_irq  # noqa: F401
from ..pins import ADC, Pin, bitstream  # noqa: F401
from ..timers import DEEPSLEEP, RTC, SLEEP, WDT, Timer, deepsleep, lightsleep, wake_reason  # noqa: F401
from ..uart import UART  # noqa: F401

PWRON_RESET, HARD_RESET, WDT_RESET, DEEPSLEEP_RESET, SOFT_RESET = range(1, 6)
PIN_WAKE, EXT0_WAKE, EXT1_WAKE, TIMER_WAKE = 2, 2, 3, 4

# Only the registers that tell the first ESP32's revision.
_LATER = not _outside.quirks["early_revision"]
mem32 = {0x3FF5A00C: 1 << 15, 0x3FF5A014: _LATER << 20, 0x3FF6607C: -_LATER << 31}

_IDLE_MS = 5 if _clock.costs else 15  # waking is most of what an idle board costs the PC


def unique_id() -> bytes:
    return _radio.mac


def freq(hertz: "int | None" = None) -> "int | None":
    fastest, now = _outside.settings["clock_mhz"], _outside.registers.clock_mhz
    is_p4 = _outside.settings["chip"] == "ESP32-P4"  # starts at its top speed, which MicroPython cannot set
    if hertz is None:
        return int(fastest if is_p4 and now > 40 else now) * 1_000_000
    if hertz // 1_000_000 not in (20, 40, 80, 160, min(fastest, 240)):
        choices = "80Mhz, 160MHz or 240MHz" if fastest >= 240 else "80Mhz or 160MHz"
        raise ValueError("frequency must be 20MHz, 40MHz, " + choices)
    if is_p4 and hertz // 1_000_000 > 40:
        raise ValueError  # no divider gives it
    _outside.registers.clock_mhz = hertz // 1_000_000
    return None


def reset() -> None:
    _outside.reset("hard")


def soft_reset() -> None:
    raise SystemExit


def reset_cause() -> int:
    return int(_outside.settings["reset_cause"])


def idle() -> None:
    """A chip only yields here. Sleeping until input comes keeps idle boards cheap."""
    _taps.attach()
    _events.wait(_IDLE_MS)
