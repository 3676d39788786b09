"""Finds or installs the MicroPython that virtual boards run."""

import asyncio
import contextlib
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from espflock.errors import UserError
from espflock.locations import cache_dir

RELEASE = "1.29"
_NAME_ANOTHER = f"Set ESPFLOCK_MICROPYTHON to MicroPython {RELEASE}'s unix port, or unset it"
_ARCHITECTURES = {1: ("x86", 32), 2: ("x64", 64)}  # by the number in sys.implementation._mpy
_PROBE = """
import binascii, cryptolib, ffi, hashlib, json, select, sys, uctypes, vfs
from micropython import RingIO
vfs.VfsLfs2, execfile, ffi.callback("v", abs, "i"), ffi.open(None).func("i", "read", "ipL")
@micropython.viper
def same(number: int) -> int:
    return number
print(same(sys.implementation._mpy))
"""


@dataclass(frozen=True)
class Interpreter:
    path: Path
    architecture: str  # mpy-cross's -march
    bits: int


class NoInterpreterError(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} To work without virtual boards, add --reference, or use real boards.")
        self.reason = reason


def probe(path: Path, cure: str = _NAME_ANOTHER) -> Interpreter:
    """Checks that the program at `path` can be a virtual board."""

    def unsuitable(cause: object) -> NoInterpreterError:
        return NoInterpreterError(f"{path} cannot run virtual boards: {cause}. {cure}.")

    try:
        done = subprocess.run(
            [path, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise unsuitable(error) from error
    if done.returncode or not done.stdout.strip().isdigit():
        said = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
        raise unsuitable(f"it lacks viper, littlefs or a module ({said[-1] if said else 'no output'})")
    mpy = int(done.stdout)
    version, architecture = (mpy & 255, mpy >> 8 & 3), mpy >> 10 & 15
    if version != (6, 3) or architecture not in _ARCHITECTURES:
        raise unsuitable("it does not load .mpy 6.3 files for x86 or x64")
    return Interpreter(path.absolute(), *_ARCHITECTURES[architecture])


def _conda_platform() -> str:
    if sys.platform == "darwin":
        return "osx-64"  # MicroPython has no viper for arm64; Rosetta runs this build
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return "linux-64"
    raise NoInterpreterError(
        f"Virtual boards cannot run on {platform.system()} {platform.machine()}: "
        f"they need MicroPython's viper compiler for x86, on Linux or macOS."
    )


async def _download(prefix: Path, subdir: str) -> None:
    import rattler

    packages = cache_dir() / "packages"
    records = await rattler.solve(
        ["conda-forge"],
        [f"micropython {RELEASE}.*"],
        gateway=rattler.Gateway(cache_dir=packages),
        platforms=[rattler.Subdir(subdir), rattler.Subdir("noarch")],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=packages, platform=rattler.Subdir(subdir), show_progress=False
    )


def _installed() -> Interpreter:
    import filelock  # late, so that the pool starts without it

    subdir = _conda_platform()
    prefix = cache_dir() / f"micropython-{RELEASE}-{subdir}"
    program, complete = prefix / "bin" / "micropython", prefix / "complete"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{prefix}.lock"):
            if not (complete.exists() and program.exists()):
                shutil.rmtree(prefix, ignore_errors=True)
                # In a thread, because a notebook's own thread already runs an event loop.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, _download(prefix, subdir)).result()
                complete.touch()
    except Exception as error:  # rattler's errors share no base class
        raise NoInterpreterError(
            f"Cannot install MicroPython {RELEASE} from conda-forge into {prefix}: {error}\n"
            f"Check the network and that folder, or set ESPFLOCK_MICROPYTHON to your own copy."
        ) from error
    cure = "Install Rosetta: softwareupdate --install-rosetta" if subdir == "osx-64" else f"Delete {prefix}"
    return probe(program, cure)


def find_interpreter() -> Interpreter:
    """ESPFLOCK_MICROPYTHON, else a suitable `micropython` on PATH, else our own, installed on first use."""
    if platform.system() == "Windows":
        raise NoInterpreterError("Virtual boards need a pty, which Windows lacks; they run under WSL.")
    if named := os.environ.get("ESPFLOCK_MICROPYTHON"):
        return probe(Path(shutil.which(named) or named))
    if found := shutil.which("micropython"):
        with contextlib.suppress(NoInterpreterError):
            return probe(Path(found))
    return _installed()
