"""A board's pins, and what is connected to them."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from espflock.sim.registers import MOTION_BYTES, PINS, PIXEL_BYTES, Registers
from espflock.sim.timeline import Alarm, Clock

_OUTPUT = _PULL_UP = 2  # a bit of a pin's mode, and of its pull
_SENSOR = -1  # in place of a pin, as what a recording is played to
_SENSOR_AT_POWER_ON = {0x6B: 0x40, 0x75: 0x68}  # asleep, and its identity


@dataclass(frozen=True)
class Output:
    level: int
    changes: int  # of the level or the pixels, since the cluster started
    pixels: bytes = b""  # as sent to NeoPixels, which take green, red and blue


@dataclass(frozen=True)
class Recording:
    """espflock.sim.recordings makes them."""

    data: bytes  # the samples, as the registers hold them
    samples: int
    rate: float  # samples a second
    notes: tuple[str, ...] = ()  # what its reader left out

    @property
    def is_motion(self) -> bool:
        return len(self.data) == self.samples * MOTION_BYTES


class Peripherals:
    def __init__(self, registers: Registers, boot_button: int, clock: Clock) -> None:
        self.on_edge: Callable[[int, int], None] = lambda pin, level: None
        self.registers, self._clock, self._boot_button = registers, clock, boot_button
        self._next_samples: dict[int, Alarm] = defaultdict(lambda: Alarm(clock))
        for register, value in _SENSOR_AT_POWER_ON.items():
            registers.sensor_defaults[register] = value
        self.drive(self._boot_button, None)

    def power_on(self) -> None:
        self.registers.rtc_length = self.registers.sensor_pointer = 0
        self.registers.sensor_registers = self.registers.sensor_defaults

    def outputs(self) -> dict[int, Output]:
        registers = self.registers
        return {
            pin: Output(
                registers.outputs[pin],
                registers.changes[pin],
                bytes(registers.pixels)[pin * PIXEL_BYTES :][: registers.pixel_lengths[pin]],
            )
            for pin in range(PINS)
            if registers.modes[pin] & _OUTPUT
        }

    def level(self, pin: int) -> int:
        """Of an input."""
        driven: int = self.registers.driven[pin]
        return driven - 1 if driven else int(bool(self.registers.pulls[pin] & _PULL_UP))

    def drive(self, pin: int, level: int | None) -> None:
        if level is None and pin == self._boot_button:
            level = 1  # the board has a resistor there
        before = self.level(pin)
        self.registers.driven[pin] = 0 if level is None else 1 + level
        if self.level(pin) != before:
            self.on_edge(pin, 1 - before)

    def play(self, recording: Recording, pin: int | None) -> None:
        """Over and over, to a pin's ADC or else to the sensor."""
        target = _SENSOR if pin is None else pin
        self._next_samples[target].cancel()
        self._show(recording, target, self._clock.time())

    def _show(self, recording: Recording, target: int, started: float) -> None:
        now = self._clock.time()
        number = int((now - started) * recording.rate + 1e-3)  # a timer can be a hair early
        size = len(recording.data) // recording.samples
        start = number % recording.samples * size
        sample, registers = recording.data[start : start + size], self.registers
        if target == _SENSOR:
            spare = MOTION_BYTES * (not registers.motion_at)
            registers.motion[spare : spare + size] = sample
            registers.motion_at = spare
        else:
            registers.microvolts[target] = int.from_bytes(sample, sys.byteorder)
        if recording.samples > 1:
            delay = started + (number + 1) / recording.rate - now
            self._next_samples[target].set(delay, self._show, recording, target, started)
