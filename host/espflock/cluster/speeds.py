"""How long chips and links take. Each constant is an estimate; docs/planning.md gives its source."""

from typing import TYPE_CHECKING

from espflock.devices.profiles import Profile

if TYPE_CHECKING:  # virtual boards start sooner without numpy
    from espflock.models.footprint import Work

CYCLES_AN_INSTRUCTION = 1.2
CALL_S = 10e-6  # one kernel call from Python, at 240 MHz
PSRAM_BYTES_PER_S = 20e6
CONSOLE_BYTES_PER_S = 8000  # of payload, each way
CONSOLE_DELAY_S = 1e-3  # a USB frame
FLASH_ERASE_S = 45e-3  # a block of 4 kB
FLASH_BYTES_PER_S = 256 / 0.7e-3  # written
WIRE_DELAY_BYTES = 10  # the silence after which a UART's driver hands on what it has
RADIO_FRAME_S = 0.7e-3  # processor time at each end, with encryption
RADIO_SLOW_BYTES_PER_S = 25_000  # at the default rate
RADIO_FAST_OVERHEAD_S = 0.35e-3 - 172 * 8 / 24e6  # since 172 bytes take 0.35 ms at RATE_24M
WIRE_FRAME_S = 0.3e-3
BITS_A_BYTE = 10  # on a wire, with its start and stop bits
_CHIPS_WITH_ONE_RATE = ("ESP32-C6",)


def compute_seconds(work: "Work", profile: Profile) -> float:
    processor = work.instructions * CYCLES_AN_INSTRUCTION / 1e6 + work.calls * CALL_S * 240
    return processor / profile.clock_mhz + (work.weight_bytes / PSRAM_BYTES_PER_S if profile.psram else 0)


def console_seconds(characters: float) -> float:
    return characters * 3 / 4 / CONSOLE_BYTES_PER_S  # base64


def wire_seconds(size: float, baud: int) -> float:
    return size * BITS_A_BYTE / baud


def air_seconds(size: float, megabits: int) -> float:
    """At the quick rates, most of a frame's time is its preamble, the gaps and the radio's own answer."""
    if megabits in (1, 2, 5, 11):
        return size / RADIO_SLOW_BYTES_PER_S / megabits
    return RADIO_FAST_OVERHEAD_S + size * 8 / (megabits * 1e6)


def fastest_rate(sender: Profile) -> int:
    """In Mbit/s."""
    return 1 if sender.chip in _CHIPS_WITH_ONE_RATE else 24
