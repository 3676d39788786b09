"""The files that go onto a board, compiled for its architecture."""

import functools
import subprocess
import tempfile
from pathlib import Path

import mpy_cross

import flockcore
from espflock.errors import RunError
from espflock.locations import shipped


def sources() -> dict[str, Path]:
    """Each module of the firmware, by its path below the board's `/lib`."""
    packages = (shipped("firmware") / "flock", Path(flockcore.__file__).parent)
    return {
        file.relative_to(package.parent).as_posix(): file
        for package in packages
        for file in sorted(package.rglob("*.py"))
    }


def cross_compile(source: Path, architecture: str, name: str | None = None) -> bytes:
    """`name` is what a traceback on the board calls the file."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "module.mpy")
        options = [f"-march={architecture}", "-s", name or source.name, "-o", str(output)]
        done = subprocess.run([mpy_cross.mpy_cross, *options, source], capture_output=True, text=True)
        if done.returncode:
            raise RunError(f"mpy-cross cannot compile {source} for {architecture}: {done.stderr.strip()}")
        return output.read_bytes()


@functools.cache
def firmware_files(architecture: str) -> dict[str, bytes]:
    """Contents by absolute path on the board."""
    files = {
        f"/lib/{name.removesuffix('.py')}.mpy": cross_compile(source, architecture, name)
        for name, source in sources().items()
    }
    return files | {"/main.py": (shipped("firmware") / "main.py").read_bytes()}
