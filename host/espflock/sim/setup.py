"""What a cluster asks its supervisor to build."""

from dataclasses import dataclass
from pathlib import Path

from espflock.devices.profiles import Profile
from espflock.sim.faults import Faults
from espflock.sim.quirks import Quirks

BOARD_CODE = Path(__file__).parent / "board"

Wire = tuple[int, int, int, int]  # board, tx pin, board, rx pin


@dataclass(frozen=True)
class BoardSetup:
    index: int
    profile: Profile
    mac: bytes
    files: dict[str, bytes]
    quirks: Quirks


@dataclass(frozen=True)
class ClusterSetup:
    boards: list[BoardSetup]
    interpreter: Path
    extra_heap: int
    faults: Faults
    wiring: list[Wire]
    seed: int
    medium: Path | None  # None: one of its own
    paced: bool
