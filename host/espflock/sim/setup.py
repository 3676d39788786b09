"""What a cluster asks its pool to build, and the flash that a new board gets."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from espflock.devices.profiles import Profile
from espflock.errors import UserError
from espflock.files import replacing
from espflock.sim.faults import Faults, Quirks
from espflock.sim.interpreter import Interpreter, find_interpreter
from espflock.sim.peripherals import Recording

BOARD_CODE = Path(__file__).parent / "board"

# MicroPython writes this file when it formats a board's flash.
_STOCK_FILES = {
    "/boot.py": b"# This file is executed on every boot (including wake-boot from deepsleep)\n"
    b"#import esp\n#esp.osdebug(None)\n#import webrepl\n#webrepl.start()\n"
}


@dataclass(frozen=True)
class ClusterSetup:
    profiles: Sequence[Profile]
    files: Sequence[Mapping[str, bytes]]  # for each board, the contents of its flash by absolute path
    macs: Sequence[bytes]
    medium: Path | None  # None: one of its own
    seed: int
    interpreter: Interpreter = field(default_factory=find_interpreter)
    extra_heap: int = 0
    faults: Faults = field(default_factory=Faults)
    wiring: Sequence[tuple[int, int, int, int]] = ()  # a board and its tx pin, a board and its rx pin
    quirks: Mapping[int, Quirks] = field(default_factory=dict)  # these three are by board index
    sensors: Mapping[int, Recording] = field(default_factory=dict)
    inputs: Mapping[int, Mapping[int, int]] = field(default_factory=dict)  # levels by pin
    paced: bool = False
    kept: Path | None = None  # that of `kept.keep_boards`, in which flash and port names outlast the cluster


def create_image(setup: ClusterSetup, index: int, path: Path) -> None:
    """Only its owner may read it, since it holds the cluster's key. It gets its name once it is whole."""
    files, size = {**_STOCK_FILES, **setup.files[index]}, setup.profiles[index].filesystem
    listing = b"".join(json.dumps([name, len(data)]).encode() + b"\n" + data for name, data in files.items())
    with replacing(path, private=True) as partial:
        with partial.open("r+b") as image:
            image.truncate(size)
        command = [setup.interpreter.path, BOARD_CODE / "install.py", partial]
        done = subprocess.run(command, input=listing, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            reason = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"Cannot put {sum(map(len, files.values())):,} bytes of files into the {size:,} bytes "
                f"of flash of board {index} ({reason}). Give it less, or choose a larger profile."
            )
