"""What a cluster asks its pool to build, and the flash that a new board gets."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from espflock.devices.profiles import Profile
from espflock.devices.wiring import Wire
from espflock.errors import UserError
from espflock.files import replacing
from espflock.sim.faults import Faults
from espflock.sim.peripherals import Recording
from espflock.sim.quirks import Quirks

BOARD_CODE = Path(__file__).parent / "board"

# MicroPython writes this file when it formats a board's flash.
_STOCK_FILES = {
    "/boot.py": b"# This file is executed on every boot (including wake-boot from deepsleep)\n"
    b"#import esp\n#esp.osdebug(None)\n#import webrepl\n#webrepl.start()\n"
}


@dataclass(frozen=True)
class ClusterSetup:
    profiles: list[Profile]  # these six are by board
    macs: list[bytes]
    files: list[dict[str, bytes]]
    quirks: dict[int, Quirks]
    sensors: dict[int, Recording]
    inputs: dict[int, dict[int, int]]  # levels by pin
    interpreter: Path
    bits: int  # in its word
    extra_heap: int
    faults: Faults
    wiring: list[Wire]
    seed: int
    medium: Path | None  # None: one of its own
    paced: bool
    kept: Path | None  # the folder for flash and port names, if it outlasts the cluster


def create_image(setup: ClusterSetup, index: int, path: Path) -> None:
    """Only its owner may read it, since it holds the cluster's key. It gets its name once it is whole."""
    files, size = _STOCK_FILES | setup.files[index], setup.profiles[index].filesystem
    listing = b"".join(json.dumps([name, len(data)]).encode() + b"\n" + data for name, data in files.items())
    with replacing(path, private=True) as partial:
        with partial.open("r+b") as image:
            image.truncate(size)
        command = [setup.interpreter, BOARD_CODE / "install.py", partial]
        done = subprocess.run(command, input=listing, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            reason = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"Cannot put {sum(map(len, files.values())):,} bytes of files into the {size:,} bytes "
                f"of flash of board {index} ({reason}). Give it less, or choose a larger profile."
            )
