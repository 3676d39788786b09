"""The interpreter's own instructions between a token's kernel calls, counted on the PC by callgrind."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from espflock.bench.recording import BOARD_CODE, TEMPERATURE
from espflock.devices.firmware import firmware_files
from espflock.models.adapter import Adapter
from espflock.models.model import Model
from espflock.sim.interpreter import Interpreter, find_interpreter, probe

_TOKENS = 2  # Python does the same work at every position
_TIME_LIMIT_S = 300
_NO_FILE = "???"  # callgrind's name for the place of code that was made at run time: the kernels


class CallgrindError(Exception):
    """Why there is no count. The other figures stand without it."""


@dataclass(frozen=True)
class InterpreterWork:
    architecture: str
    per_token: dict[str, float]  # by workload


def count_interpreter(model: Model, adapter: Adapter) -> InterpreterWork:
    """On the 32-bit interpreter that ESPFLOCK_MICROPYTHON32 names, or else on that of virtual boards."""
    if named := os.environ.get("ESPFLOCK_MICROPYTHON32"):
        with contextlib.suppress(CallgrindError):  # valgrind 3.19 cannot decode a newer i386 C library
            return _count(probe(Path(named)), model, adapter)
    return _count(find_interpreter(), model, adapter)


def _count(interpreter: Interpreter, model: Model, adapter: Adapter) -> InterpreterWork:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        adapted = _write_stages(folder, model, adapter)
        plain = [(weights, None) for weights, _ in adapted]
        workloads = {"generating": plain, "adapted": adapted, "training": adapted}
        runs = [(name, files, name == "training", _TOKENS, TEMPERATURE) for name, files in workloads.items()]
        (folder / "runs.json").write_text(json.dumps(runs))
        program = ["-X", "heapsize=16M", str(BOARD_CODE / "tokens.py")]
        dumps = run_counting(interpreter, folder, program, len(workloads))
    per_token = {name: outside_kernels(dump) / _TOKENS for name, dump in zip(workloads, dumps, strict=True)}
    return InterpreterWork(interpreter.architecture, per_token)


def run_counting(interpreter: Interpreter, folder: Path, program: list[str], count: int) -> list[str]:
    """Callgrind's dumps of so many pieces of work, each between two `mkdir`s. The firmware joins `folder`."""
    if not shutil.which("valgrind"):
        raise CallgrindError("valgrind is not on PATH. On Debian: apt install valgrind")
    for path, contents in firmware_files(interpreter.architecture).items():
        (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (folder / path[1:]).write_bytes(contents)
    command = ["valgrind", "-q", "--tool=callgrind", "--trace-children=yes", "--compress-strings=no"]
    command += ["--dump-before=mkdir", "--callgrind-out-file=count", str(interpreter.path), *program]
    environment = os.environ | {"MICROPYPATH": str(folder / "lib")}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=_TIME_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise CallgrindError(f"valgrind did not finish in {_TIME_LIMIT_S} s") from None
    dumps = [folder / f"count.{2 * turn + 2}" for turn in range(count)]  # odd ones hold the set-up
    if done.returncode or not all(dump.exists() for dump in dumps):
        said = " ".join((done.stdout + done.stderr).split())[-200:]
        raise CallgrindError(f"valgrind cannot follow {interpreter.path}: {said}")
    return [dump.read_text() for dump in dumps]


def _write_stages(folder: Path, model: Model, adapter: Adapter) -> list[tuple[str, str | None]]:
    files = []
    for index, stage in enumerate(model.stages):
        (folder / f"{index}.stage").write_bytes(stage.blob())
        if masters := adapter.blob(index):
            (folder / f"{index}.adapter").write_bytes(masters)
        files.append((f"{index}.stage", f"{index}.adapter" if masters else None))
    return files


def outside_kernels(dump: str) -> int:
    """A cost line is a position and a count. That after `calls=` repeats what the callee's lines hold."""
    total, counts, previous = 0, True, ""
    for line in dump.splitlines():
        if line.startswith("ob="):
            counts = line != "ob=" + _NO_FILE
        elif counts and line[:1] in tuple("0123456789+-*") and not previous.startswith("calls="):
            total += sum(map(int, line.split()[1:2]))
        previous = line
    return total
