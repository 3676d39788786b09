"""machine.ADC, after ports/esp32/machine_adc.c. It is linear and has no noise."""

from . import pins
from .outside import register_array, settings

if False:
    from typing import Any

_CHANNELS = {
    "ESP32": pins.ESP32_RTC_PINS,
    "ESP32-C3": range(6),
    "ESP32-C6": range(7),
    "ESP32-P4": (16, 17, 18, 19, 20, 21, 22, 23, 49, 50, 51, 52, 53, 54),
}.get(settings["chip"], range(1, 21))
_BITS = 13 if settings["chip"] == "ESP32-S2" else 12
_FULL_SCALE_MV = (1100, 1500, 2200, 3300)  # by attenuation
_microvolts = register_array("microvolts")


class ADC:
    ATTN_0DB, ATTN_2_5DB, ATTN_6DB, ATTN_11DB = range(4)
    WIDTH_12BIT = 12

    def __init__(self, pin: "Any", *, atten: int = 3) -> None:
        self._number = pins.find(pin)._number
        if self._number not in _CHANNELS:
            raise ValueError("invalid pin")
        self._bits = _BITS
        self.atten(atten)

    def atten(self, atten: int) -> None:
        if not 0 <= atten <= 3:
            raise ValueError("invalid attenuation")
        self._full_scale = _FULL_SCALE_MV[atten]

    def width(self, bits: int) -> None:
        if not (9 if settings["chip"] == "ESP32" else 12) <= bits <= _BITS:
            raise ValueError("invalid bit-width")
        self._bits = bits

    def read_uv(self) -> int:
        return int(min(_microvolts[self._number] // 1000, self._full_scale) * 1000)

    def read(self) -> int:
        return self.read_uv() // 1000 * ((1 << self._bits) - 1) // self._full_scale

    def read_u16(self) -> int:
        raw = self.read()
        return raw << 16 - self._bits | raw >> 2 * self._bits - 16
