"""How long chips and links take. Each constant is an estimate; docs/planning.md gives its source."""

from espflock.devices.profiles import Profile
from espflock.models.footprint import Work

CYCLES_AN_INSTRUCTION = 1.2
CALL_S = 10e-6  # one kernel call from Python, at 240 MHz
PSRAM_BYTES_PER_S = 20e6
CONSOLE_BYTES_PER_S = 8000
RADIO_FRAME_S = 0.7e-3  # processor time at each end, with encryption
RADIO_SLOW_BYTES_PER_S = 25_000  # at the default rate
RADIO_FAST_BYTES_PER_S = 172 / 0.35e-3  # at RATE_24M
WIRE_FRAME_S = 0.3e-3
BITS_A_BYTE = 10  # on a wire, with its start and stop bits
_CHIPS_WITH_ONE_RATE = ("ESP32-C6",)


def compute_seconds(work: Work, profile: Profile) -> float:
    processor = work.instructions * CYCLES_AN_INSTRUCTION / 1e6 + work.calls * CALL_S * 240
    return processor / profile.clock_mhz + (work.weight_bytes / PSRAM_BYTES_PER_S if profile.psram else 0)


def radio_bytes_per_s(sender: Profile) -> float:
    return RADIO_SLOW_BYTES_PER_S if sender.chip in _CHIPS_WITH_ONE_RATE else RADIO_FAST_BYTES_PER_S
