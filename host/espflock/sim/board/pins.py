"""machine.Pin, machine.bitstream and machine.ADC, after machine_pin.c and machine_adc.c in ports/esp32."""

from micropython import const

from . import interrupts
from .outside import register_array, settings

if False:
    from typing import Any

_INPUT = const(1)
_OUTPUT = const(2)
_OPEN_DRAIN = const(4)
_PULL_UP = const(2)

_FIRST_INPUT_ONLY = {"ESP32": 34, "ESP32-S2": 46}.get(settings["chip"], 64)
_ESP32_RTC_PINS = (0, 2, 4, 12, 13, 14, 15, 25, 26, 27, 32, 33, 34, 35, 36, 37, 38, 39)
_CAN_WAKE = _ESP32_RTC_PINS if settings["chip"] == "ESP32" else range(22)
_WAKES_BY_IRQ = settings["chip"] in ("ESP32", "ESP32-S2", "ESP32-S3")  # the others have no EXT0
_ADC_PINS = {
    "ESP32": _ESP32_RTC_PINS,
    "ESP32-C3": range(6),
    "ESP32-C6": range(7),
    "ESP32-P4": (16, 17, 18, 19, 20, 21, 22, 23, 49, 50, 51, 52, 53, 54),
}.get(settings["chip"], range(1, 21))
_ADC_BITS = 13 if settings["chip"] == "ESP32-S2" else 12
_FULL_SCALE_MV = (1100, 1500, 2200, 3300)  # by attenuation
_modes, _pulls, _outputs = register_array("modes"), register_array("pulls"), register_array("outputs")
_driven, _changes = register_array("driven"), register_array("changes")
_pixels, _pixel_lengths = register_array("pixels"), register_array("pixel_lengths")
_triggers, _microvolts = register_array("triggers"), register_array("microvolts")

wake_on = -1  # twice a pin's number, and its level
wake_from = 0  # the kinds of sleep that it ends


def pulled_up(number: int) -> bool:
    """Whether a Pin has set this pull-up since the last hard reset."""
    return bool(_pulls[number] & _PULL_UP)


def _level(number: int) -> int:
    mode = _modes[number]
    if mode & _OUTPUT and not (mode & _OPEN_DRAIN and _outputs[number]):
        return int(_outputs[number])
    return int(_driven[number] - 1 if _driven[number] else pulled_up(number))


def find(pin: "Any") -> "Pin":
    found = pin if isinstance(pin, Pin) else _pins.get(pin) if isinstance(pin, int) else None
    if found is None:
        raise ValueError("invalid pin")
    return found


class Pin:
    IN, OUT, OPEN_DRAIN = 1, 3, 7
    PULL_DOWN, PULL_UP = 1, 2
    IRQ_RISING, IRQ_FALLING, WAKE_LOW, WAKE_HIGH = 1, 2, 4, 5
    DRIVE_0, DRIVE_1, DRIVE_2, DRIVE_3 = range(4)
    _number: int

    def __new__(cls, pin: "Any", *_: object, **__: object) -> "Pin":
        return find(pin) if cls is Pin else object.__new__(cls)

    def __init__(self, pin: "Any", *mode: "Any", **options: "Any") -> None:
        self._number = find(pin)._number
        self.init(*mode, **options)

    def init(
        self,
        mode: "int | None" = None,
        pull: "int | None" = -1,
        *,
        value: object = ...,
        drive: object = None,
        hold: object = None,
    ) -> None:
        number = self._number
        if value is not ...:
            self.value(value)
        if mode is not None:
            if mode & _OUTPUT and number >= _FIRST_INPUT_ONLY:
                raise ValueError("pin can only be input")
            _modes[number] = mode
        if pull != -1 and (number < 34 or settings["chip"] != "ESP32"):  # those have no resistors
            _pulls[number] = pull or 0

    def value(self, level: object = ...) -> "int | None":
        number = self._number
        if level is ...:
            return _level(number)
        if _outputs[number] != bool(level):
            _outputs[number] ^= 1
            if _modes[number] & _OUTPUT:
                _changes[number] += 1
        return None

    __call__ = value

    def on(self) -> None:
        self.value(1)

    def off(self) -> None:
        self.value(0)

    def toggle(self) -> None:
        self.value(not _outputs[self._number])

    def irq(self, handler: object = None, trigger: int = 3, wake: "int | None" = None) -> None:
        global wake_on, wake_from
        number = self._number
        if trigger in (Pin.WAKE_LOW, Pin.WAKE_HIGH) and wake is not None:
            if not 2 <= wake <= 7:
                raise ValueError("bad wake value")
            if number not in _CAN_WAKE:
                raise ValueError("invalid pin for wake")
            if wake_on >> 1 not in (-1, number):
                raise ValueError("no resources")
            if _WAKES_BY_IRQ:
                wake_on, wake_from = 2 * number + (trigger == Pin.WAKE_HIGH), wake
            return
        if wake_on >> 1 == number:
            wake_on = -1
        interrupts.callbacks[number], interrupts.arguments[number] = handler, _pins[number]
        edges = {Pin.WAKE_LOW: Pin.IRQ_FALLING, Pin.WAKE_HIGH: Pin.IRQ_RISING}.get(trigger, trigger)
        _triggers[number] = edges if handler else 0

    def __repr__(self) -> str:
        mode = "OUT" if _modes[self._number] & _OUTPUT else "IN"
        pull = ("", ", pull=Pin.PULL_DOWN", ", pull=Pin.PULL_UP")[min(_pulls[self._number], 2)]
        return f"Pin({self._number}, mode=Pin.{mode}{pull})"


def bitstream(pin: "Any", encoding: int, timing: "tuple[int, ...]", data: "bytes | bytearray") -> None:
    number = find(pin)._number
    if encoding:
        raise ValueError("encoding")
    if len(timing) != 4:
        raise ValueError(f"requested length 4 but object has length {len(timing)}")
    room = len(_pixels) // len(_modes)
    length = min(len(data), room)
    changed = length != _pixel_lengths[number]
    for i in range(length):
        changed |= _pixels[number * room + i] != data[i]
        _pixels[number * room + i] = data[i]
    _pixel_lengths[number] = length
    _changes[number] += changed


class ADC:
    """It is linear and has no noise."""

    ATTN_0DB, ATTN_2_5DB, ATTN_6DB, ATTN_11DB = range(4)
    WIDTH_12BIT = 12

    def __init__(self, pin: "Any", *, atten: int = 3) -> None:
        self._number = find(pin)._number
        if self._number not in _ADC_PINS:
            raise ValueError("invalid pin")
        self._bits = _ADC_BITS
        self.atten(atten)

    def atten(self, atten: int) -> None:
        if not 0 <= atten <= 3:
            raise ValueError("invalid attenuation")
        self._full_scale = _FULL_SCALE_MV[atten]

    def width(self, bits: int) -> None:
        if not (9 if settings["chip"] == "ESP32" else 12) <= bits <= _ADC_BITS:
            raise ValueError("invalid bit-width")
        self._bits = bits

    def read_uv(self) -> int:
        return int(min(_microvolts[self._number] // 1000, self._full_scale) * 1000)

    def read(self) -> int:
        return self.read_uv() // 1000 * ((1 << self._bits) - 1) // self._full_scale

    def read_u16(self) -> int:
        raw = self.read()
        return raw << 16 - self._bits | raw >> 2 * self._bits - 16


# A chip's pins are in its ROM, so these are made before the heap is laid out.
_pins = {number: object.__new__(Pin) for number in settings["pins"]}
for _number, _pin in _pins.items():
    _pin._number = _number
