"""What a cluster asks its pool to build."""

from dataclasses import dataclass
from pathlib import Path

from espflock.devices.profiles import Profile
from espflock.sim.faults import Faults
from espflock.sim.peripherals import Recording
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
    sensor: Recording | None
    inputs: dict[int, int]  # levels by pin


@dataclass(frozen=True)
class ClusterSetup:
    boards: list[BoardSetup]
    interpreter: Path
    bits: int  # in its word
    extra_heap: int
    faults: Faults
    wiring: list[Wire]
    seed: int
    medium: Path | None  # None: one of its own
    paced: bool
    kept: Path | None  # the folder for flash and port names, if it outlasts the cluster
