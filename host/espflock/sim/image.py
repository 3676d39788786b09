"""A new board's flash."""

import json
import subprocess
from pathlib import Path

from espflock.errors import UserError
from espflock.files import replacing
from espflock.sim.setup import BOARD_CODE, BoardSetup

# MicroPython writes this file when it formats a board's flash.
_STOCK_FILES = {
    "/boot.py": b"# This file is executed on every boot (including wake-boot from deepsleep)\n"
    b"#import esp\n#esp.osdebug(None)\n#import webrepl\n#webrepl.start()\n"
}


def create_image(path: Path, board: BoardSetup, interpreter: Path) -> None:
    """Only its owner may read it, since it holds the cluster's key. It gets its name once it is whole."""
    files = _STOCK_FILES | board.files
    listing = b"".join(json.dumps([name, len(data)]).encode() + b"\n" + data for name, data in files.items())
    with replacing(path, private=True) as partial:
        with partial.open("r+b") as image:
            image.truncate(board.profile.filesystem)
        command = [interpreter, BOARD_CODE / "install.py", partial]
        done = subprocess.run(command, input=listing, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            reason = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"Cannot put {sum(map(len, files.values())):,} bytes of files into the "
                f"{board.profile.filesystem:,} bytes of flash of board {board.index} ({reason}). "
                "Give it less, or choose a larger profile."
            )
