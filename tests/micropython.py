"""Runs a script on a bare interpreter that can import the compiled firmware."""

import os
import subprocess

from espflock.devices.firmware import firmware_files
from espflock.sim.interpreter import probe


def run_with_firmware(interpreter, folder, script):
    for path, contents in firmware_files(probe(interpreter).architecture).items():
        (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (folder / path[1:]).write_bytes(contents)
    (folder / "script.py").write_text("import flock  # which opens the archive\n" + script)
    environment = os.environ | {"MICROPYPATH": "lib"}  # relative, since a path takes heap
    done = subprocess.run(
        [interpreter, "script.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
