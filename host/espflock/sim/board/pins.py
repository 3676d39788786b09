"""machine.Pin and machine.bitstream, after ports/esp32/machine_pin.c."""

from micropython import const

from . import page
from .outside import settings

if False:
    from typing import Any

_INPUT = const(1)
_OUTPUT = const(2)
_OPEN_DRAIN = const(4)
_PULL_UP = const(2)

_FIRST_INPUT_ONLY = {"ESP32": 34, "ESP32-S2": 46}.get(settings["chip"], 64)
_modes, _pulls, _outputs = page.array("modes"), page.array("pulls"), page.array("outputs")
_driven, _changes = page.array("driven"), page.array("changes")
_pixels, _pixel_lengths = page.array("pixels"), page.array("pixel_lengths")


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


# A chip's pins are in its ROM, so these are made before the heap is laid out.
_pins = {number: object.__new__(Pin) for number in settings["pins"]}
for _number, _pin in _pins.items():
    _pin._number = _number
