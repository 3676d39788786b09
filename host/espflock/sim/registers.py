"""The page of memory that a board shares with its pool. It outlasts the board's resets."""

import ctypes
import enum
import mmap
import os
from dataclasses import dataclass, fields
from pathlib import Path

RING_SIZE = 260  # one byte stays empty
TARGETS = 2048  # wires by descriptor from the start, and stations from the end


class Phase(enum.IntEnum):
    BOOTING = 0
    AT_PROMPT = 1
    RUNNING = 2


@dataclass(frozen=True)
class _Counters:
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


@dataclass(frozen=True)
class Statistics(_Counters):
    """What a virtual board has done since its cluster started."""

    console_bytes_in: int  # from the host
    console_bytes_out: int
    console_bytes_dropped: int  # input that met a full ring
    resets: tuple[str, ...]  # the cause of each
    tx_power_dbm: float
    radio_rate: int  # one of espnow's RATE_ constants


COUNTERS = [field.name for field in fields(_Counters)]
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
