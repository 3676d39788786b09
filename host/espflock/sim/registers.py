"""The page of memory that a board shares with its pool. It outlasts the board's resets."""

import ctypes
import enum
import mmap
import os
from dataclasses import dataclass, fields
from pathlib import Path

RING_BYTES = 259  # of input that a chip's ring holds
RING_SIZE = 8192  # of ours, which also keeps what native USB holds back; one byte stays empty
PINS = 64
PIXEL_BYTES = 48  # the start of what a pin last sent to LEDs
MOTION_BYTES = 48  # six counts of 16 bits in each of the sensor's four ranges
_TARGETS = 2048  # wires by descriptor from the start, and stations from the end


class Phase(enum.IntEnum):
    BOOTING = 0
    AT_PROMPT = 1
    RUNNING = 2


@dataclass(frozen=True)
class Statistics:
    """What a virtual board has done since its cluster started. Each integer is a register."""

    console_bytes_in: int  # from the host
    console_bytes_out: int
    console_bytes_dropped: int  # input that met a full ring
    radio_frames_sent: int
    radio_bytes_sent: int
    radio_frames_received: int
    radio_frames_dropped: int  # a full ring, a frame too long for this board, or no memory for the driver
    wire_writes: int
    wire_bytes_sent: int
    wire_bytes_dropped: int  # a full receive buffer
    frames_lost: int  # to injected faults
    frames_damaged: int
    wire_interrupts: int  # that received bytes would raise on a chip
    flash_lookups: int  # of a path
    flash_reads: int  # by the filesystem
    flash_bytes_read: int
    collections: int  # of garbage, asked for or not
    heap_walks: int  # calls of gc.collect, gc.mem_free and gc.mem_alloc
    resets: tuple[str, ...]  # the cause of each
    tx_power_dbm: float
    radio_rate: int  # one of espnow's RATE_ constants


COUNTERS = [field.name for field in fields(Statistics) if field.type is int]
_AFTER_RESET = {
    "phase": Phase.BOOTING,
    "raw_repl": 0,
    "ring_head": 0,  # the pool moves it
    "ring_tail": 0,  # the board moves it
    "reading": 0,  # the board is blocked in a read of the console
    "interrupt": 0,  # a Ctrl-C waits to be raised
    "interrupt_char": 3,
    "clock_mhz": 160,
    "wifi_loaded": 0,
    "wifi_interfaces": 0,  # a bit for each active one
    "wifi_named": 0,  # the station has been given a network's name
    "wifi_wanted": 0,  # and is to be connected
    "wifi_connected": 0,
    "channel": 1,
    "tx_power": 80,  # quarters of a dBm
    "power_saving": 1,
    "radio_rate": 0,
    "wifi_protocols": 0,  # a bit for each that the program has chosen, or 0
    "held": 0,  # the board waits while the pool counts its token
}
_PINS_LOST_AT_RESET = ("modes", "pulls", "outputs", "pixel_lengths")
_NUMBERS = (
    *_AFTER_RESET,
    *(name for name in COUNTERS if name not in _AFTER_RESET),
    "boots",
    *("turn_ms", "turn_us", "turn_steps", "horizon"),  # of a paced board; see board/clock.py
    *("counting", "slowness", "cut_after"),  # the last in bytes written to flash; see mishaps.py
    "cut_at_write",  # writes and erases until the power goes
    "access_point",  # its channel, or 0
    "interrupts_taken",
    "feeds",  # of the watchdog
    "wake_reason",
    "rtc_length",
    "sensor_pointer",
    "motion_at",  # where the newer sample starts; -1 without a sensor
)
_BYTES = {
    **dict.fromkeys(_PINS_LOST_AT_RESET, PINS),
    "driven": PINS,  # from outside: 0 not at all, or else 1 + the level
    "triggers": PINS,  # of Pin.irq
    "pixels": PINS * PIXEL_BYTES,
    "rtc_memory": 2048,
    "sensor_registers": 128,
    "sensor_defaults": 128,
    "motion": 2 * MOTION_BYTES,  # two samples, so that none is read half written
    "ring": RING_SIZE,
    "severed": _TARGETS,  # by a partition
}


class Registers(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in _NUMBERS),
        *((name, ctypes.c_int32 * PINS) for name in ("changes", "microvolts")),
        *((name, ctypes.c_uint8 * length) for name, length in _BYTES.items()),
    )

    def reset(self) -> None:
        for name, value in _AFTER_RESET.items():
            setattr(self, name, value)
        for name in _PINS_LOST_AT_RESET:
            getattr(self, name)[:] = bytes(PINS)


SIZE = ctypes.sizeof(Registers)
LAYOUT = {  # for board/outside.py: each field's offset, its length if it is an array, and its size
    name: (getattr(Registers, name).offset, getattr(kind, "_length_", 0), ctypes.sizeof(kind))
    for name, kind, *_ in Registers._fields_
}


def create_registers(path: Path) -> tuple[Registers, int]:
    """Also gives the descriptor that the board maps."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    os.ftruncate(descriptor, SIZE)
    registers = Registers.from_buffer(mmap.mmap(descriptor, SIZE))
    registers.slowness, registers.motion_at = 1, -1
    return registers, descriptor
