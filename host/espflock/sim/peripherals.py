"""What a board's pins are doing, in a page of memory that it shares with its supervisor."""

import ctypes
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

_PINS = 64
_PIXEL_BYTES = 48  # the start of what a pin last sent to LEDs
_OUTPUT = 2  # a bit of a pin's mode

_OF_THE_CHIP = (  # a hard reset clears these
    ("modes", ctypes.c_uint8 * _PINS),
    ("pulls", ctypes.c_uint8 * _PINS),
    ("outputs", ctypes.c_uint8 * _PINS),
    ("pixel_lengths", ctypes.c_uint8 * _PINS),
)


class Page(ctypes.Structure):
    """board/page.py maps the same fields."""

    _fields_ = (
        ("changes", ctypes.c_int32 * _PINS),
        ("driven", ctypes.c_uint8 * _PINS),  # from outside: 0 not at all, or else 1 + the level
        ("pixels", ctypes.c_uint8 * (_PINS * _PIXEL_BYTES)),
        *_OF_THE_CHIP,
    )


@dataclass(frozen=True)
class Output:
    level: int
    changes: int  # of the level or the pixels, since the cluster started
    pixels: bytes = b""  # as sent to NeoPixels, which take green, red and blue


class Peripherals:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.descriptor, ctypes.sizeof(Page))
        self.page = Page.from_buffer(mmap.mmap(self.descriptor, ctypes.sizeof(Page)))

    def settings(self) -> dict[str, object]:
        fields = {
            name: (getattr(Page, name).offset, getattr(kind, "_length_", 0), ctypes.sizeof(kind))
            for name, kind, *_ in Page._fields_
        }
        return {"page": (self.descriptor, ctypes.sizeof(Page), fields)}

    def reset(self) -> None:
        for name, kind in _OF_THE_CHIP:
            setattr(self.page, name, kind())

    def outputs(self) -> dict[int, Output]:
        page = self.page
        return {
            pin: Output(
                page.outputs[pin],
                page.changes[pin],
                bytes(page.pixels[pin * _PIXEL_BYTES : pin * _PIXEL_BYTES + page.pixel_lengths[pin]]),
            )
            for pin in range(_PINS)
            if page.modes[pin] & _OUTPUT
        }
