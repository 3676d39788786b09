"""A board's pins and what is connected to them, in a page of memory that it shares with its pool."""

import asyncio
import ctypes
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from espflock.sim.courier import Clock
from espflock.sim.timeline import Event

PINS = 64
_PIXEL_BYTES = 48  # the start of what a pin last sent to LEDs
_MOTION_BYTES = 48  # six counts of 16 bits in each of the sensor's four ranges
_OUTPUT = _PULL_UP = 2  # a bit of a pin's mode, and of its pull
_SENSOR = -1  # in place of a pin, as what a recording is played to
_SENSOR_AT_POWER_ON = {0x6B: 0x40, 0x75: 0x68}  # asleep, and its identity
_BOOT_BUTTONS = {"ESP32-C3": 9, "ESP32-C6": 9, "ESP32-P4": 35}

_LOST_AT_RESET = (
    ("modes", ctypes.c_uint8 * PINS),
    ("pulls", ctypes.c_uint8 * PINS),
    ("outputs", ctypes.c_uint8 * PINS),
    ("pixel_lengths", ctypes.c_uint8 * PINS),
)
_LOST_WITH_POWER = (
    ("rtc_length", ctypes.c_int32),
    ("rtc_memory", ctypes.c_uint8 * 2048),
    ("sensor_pointer", ctypes.c_int32),
)


class Page(ctypes.Structure):
    """board/page.py maps the same fields."""

    _fields_ = (
        ("changes", ctypes.c_int32 * PINS),
        ("driven", ctypes.c_uint8 * PINS),  # from outside: 0 not at all, or else 1 + the level
        ("microvolts", ctypes.c_int32 * PINS),
        ("pixels", ctypes.c_uint8 * (PINS * _PIXEL_BYTES)),
        ("triggers", ctypes.c_uint8 * PINS),  # of Pin.irq
        ("interrupts_taken", ctypes.c_int32),
        ("feeds", ctypes.c_int32),  # of the watchdog
        ("wake_reason", ctypes.c_int32),
        ("sensor_registers", ctypes.c_uint8 * 128),
        ("sensor_defaults", ctypes.c_uint8 * 128),
        ("motion", ctypes.c_uint8 * (2 * _MOTION_BYTES)),  # two samples, so that none is read half written
        ("motion_at", ctypes.c_int32),  # where the newer one starts; -1 without a sensor
        *_LOST_AT_RESET,
        *_LOST_WITH_POWER,
    )


@dataclass(frozen=True)
class Output:
    level: int
    changes: int  # of the level or the pixels, since the cluster started
    pixels: bytes = b""  # as sent to NeoPixels, which take green, red and blue


@dataclass(frozen=True)
class Recording:
    """espflock.sim.recordings makes them."""

    data: bytes  # the samples, as the page holds them
    samples: int
    rate: float  # samples a second
    notes: tuple[str, ...] = ()  # what its reader left out

    @property
    def is_motion(self) -> bool:
        return len(self.data) == self.samples * _MOTION_BYTES


def boot_button(chip: str) -> int:
    return _BOOT_BUTTONS.get(chip, 0)


class Peripherals:
    def __init__(self, path: Path, chip: str, clock: Clock) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.descriptor, ctypes.sizeof(Page))
        self._memory = mmap.mmap(self.descriptor, ctypes.sizeof(Page))
        self.page = Page.from_buffer(self._memory)
        self.on_edge: Callable[[int, int], None] = lambda pin, level: None
        self._clock, self._boot_button = clock, boot_button(chip)
        self._next_samples: dict[int, asyncio.TimerHandle | Event] = {}
        self.page.motion_at = -1
        for register, value in _SENSOR_AT_POWER_ON.items():
            self.page.sensor_defaults[register] = value
        self.drive(self._boot_button, None)

    def settings(self) -> dict[str, object]:
        fields = {
            name: (getattr(Page, name).offset, getattr(kind, "_length_", 0), ctypes.sizeof(kind))
            for name, kind, *_ in Page._fields_
        }
        return {"page": (self.descriptor, ctypes.sizeof(Page), fields)}

    def reset(self) -> None:
        for name, kind in _LOST_AT_RESET:
            setattr(self.page, name, kind())

    def power_on(self) -> None:
        for name, kind in _LOST_WITH_POWER:
            setattr(self.page, name, kind())
        self.page.sensor_registers = self.page.sensor_defaults

    def outputs(self) -> dict[int, Output]:
        page = self.page
        return {
            pin: Output(
                page.outputs[pin],
                page.changes[pin],
                bytes(page.pixels[pin * _PIXEL_BYTES : pin * _PIXEL_BYTES + page.pixel_lengths[pin]]),
            )
            for pin in range(PINS)
            if page.modes[pin] & _OUTPUT
        }

    def level(self, pin: int) -> int:
        """Of an input."""
        driven: int = self.page.driven[pin]
        return driven - 1 if driven else int(bool(self.page.pulls[pin] & _PULL_UP))

    def drive(self, pin: int, level: int | None) -> None:
        if level is None and pin == self._boot_button:
            level = 1  # the board has a resistor there
        before = self.level(pin)
        self.page.driven[pin] = 0 if level is None else 1 + level
        if self.level(pin) != before:
            self.on_edge(pin, 1 - before)

    def play(self, recording: Recording, pin: int | None) -> None:
        """Over and over, to a pin's ADC or else to the sensor."""
        target = _SENSOR if pin is None else pin
        if target in self._next_samples:
            self._next_samples.pop(target).cancel()
        self._show(recording, target, self._clock.time())

    def _show(self, recording: Recording, target: int, started: float) -> None:
        now = self._clock.time()
        number = int((now - started) * recording.rate + 1e-3)  # a timer can be a hair early
        size = len(recording.data) // recording.samples
        start = number % recording.samples * size
        place = Page.microvolts.offset + 4 * target
        if target == _SENSOR:
            spare = _MOTION_BYTES * (not self.page.motion_at)
            place = Page.motion.offset + spare
        self._memory[place : place + size] = recording.data[start : start + size]
        if target == _SENSOR:
            self.page.motion_at = spare
        if recording.samples > 1:
            delay = started + (number + 1) / recording.rate - now
            self._next_samples[target] = self._clock.call_later(delay, self._show, recording, target, started)
