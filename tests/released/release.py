"""What the release 0.1.0 wrote, and what it made of those files. `write.py` says how they came about."""

import json
import runpy
from pathlib import Path

from espflock.devices import firmware
from espflock.sim.interpreter import find_interpreter
from tests.desk import virtual

FIXTURES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def run_program(name, **given):
    """Gives the program's variables. `given` are those that its page leaves to the reader."""
    return runpy.run_path(str(FIXTURES / "programs" / name), given)


def flash_of(name):
    """That board's files, without the compiled firmware."""
    folder = FIXTURES / "boards" / name
    files = filter(Path.is_file, folder.rglob("*"))
    return {f"/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in files}


def settings_in(flash):
    return json.loads(flash["/espflock/settings.json"])


def with_todays_firmware(name):
    """All other files stay the release's, as when the power fails in the middle of an update."""
    flash = flash_of(name)
    settings = settings_in(flash)
    settings["installed"]["firmware"] = firmware.firmware_id()
    flash["/espflock/settings.json"] = json.dumps(settings).encode()
    return flash | firmware.firmware_files(find_interpreter().architecture) | {"/main.py": flash["/main.py"]}


def released_boards(flashes, **options):
    """The boards that the release worked with, by name, each with these files."""
    kinds = [settings_in(flash_of(name))["installed"]["profile"] for name in flashes]
    macs = [bytes.fromhex(EXPECTED["macs"][name].replace(":", "")) for name in flashes]
    return virtual(",".join(kinds), list(flashes.values()), macs=macs, **options)
