"""The page of memory that a board shares with its pool. It outlasts the board's resets."""

import ctypes
import enum
import mmap
import os
from pathlib import Path

RING_SIZE = 260  # one byte stays empty
TARGETS = 2048  # wires by descriptor from the start, and stations from the end


class Phase(enum.IntEnum):
    BOOTING = 0
    AT_PROMPT = 1
    RUNNING = 2


POWER_ON = {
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
COUNTERS = (
    "radio_frames_sent",
    "radio_bytes_sent",
    "radio_frames_received",
    "radio_frames_dropped",
    "wire_writes",
    "wire_bytes_sent",
    "wire_bytes_dropped",
    "frames_lost",
    "frames_damaged",
    "wire_interrupts",
    "flash_lookups",
    "flash_reads",
    "flash_bytes_read",
    "collections",
    "heap_walks",
)
TURN = ("turn_ms", "turn_us", "turn_steps", "horizon")  # of a paced board; see board/clock.py
MISHAPS = ("counting", "slowness", "cut_after")  # the last in bytes written to flash; see mishaps.py
ROOM = ("access_point", "cut_at_write")  # its channel, or 0; writes and erases until the power goes
FIELDS = ("boots", *POWER_ON, *COUNTERS, *MISHAPS, *ROOM, *TURN)


class Registers(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int32) for name in FIELDS),
        ("ring", ctypes.c_uint8 * RING_SIZE),
        ("severed", ctypes.c_uint8 * TARGETS),  # by a partition
    ]

    def power_on(self) -> None:
        for name, value in POWER_ON.items():
            setattr(self, name, value)


def create_registers(path: Path) -> tuple[Registers, int]:
    """Also gives the descriptor that the board maps."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    os.ftruncate(descriptor, 4096)
    registers = Registers.from_buffer(mmap.mmap(descriptor, 4096))
    registers.slowness = 1
    return registers, descriptor
