"""How long chips and links take. Each constant is an estimate; docs/planning.md gives its source."""

import math
from dataclasses import dataclass

from espflock.devices.profiles import Profile
from espflock.models.footprint import Work
from flockcore import frames, messages

CYCLES_AN_INSTRUCTION = 1.2
CALL_S = 10e-6  # one kernel call from Python, at 240 MHz
PSRAM_BYTES_PER_S = 20e6
CONSOLE_BYTES_PER_S = 8000
RADIO_FRAME_S = 0.7e-3  # processor time at each end, with encryption
RADIO_SLOW_BYTES_PER_S = 25_000  # at the default rate
RADIO_FAST_BYTES_PER_S = 172 / 0.35e-3  # at RATE_24M
_RADIO_OVERHEAD = 15  # nonce and tag
_ACKS_A_FRAME = 1 / 4
_CHIPS_WITH_ONE_RATE = ("ESP32-C6",)


def compute_seconds(work: Work, profile: Profile) -> float:
    processor = work.instructions * CYCLES_AN_INSTRUCTION / 1e6 + work.calls * CALL_S * 240
    return processor / profile.clock_mhz + (work.weight_bytes / PSRAM_BYTES_PER_S if profile.psram else 0)


@dataclass(frozen=True)
class Hop:
    """One message from a board to the next."""

    processor: float  # seconds at each end
    medium: float  # seconds for which nobody else can send


def radio_hop(body: int, sender: Profile) -> Hop:
    size = messages.BODY + body
    count = math.ceil(size / (frames.MAX_FRAME - frames.HEADER)) * (1 + _ACKS_A_FRAME)
    speed = RADIO_SLOW_BYTES_PER_S if sender.chip in _CHIPS_WITH_ONE_RATE else RADIO_FAST_BYTES_PER_S
    return Hop(count * RADIO_FRAME_S, (size + count * (frames.HEADER + _RADIO_OVERHEAD)) / speed)
