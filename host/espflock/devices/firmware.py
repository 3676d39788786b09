"""The files that go onto a board, compiled for its architecture."""

import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import mpy_cross

import flockcore
from espflock.devices import native
from espflock.devices.profiles import Profile
from espflock.errors import RunError
from espflock.locations import shipped

OLDEST_MICROPYTHON = (1, 29)  # earlier ones compile viper wrongly for RISC-V

TIERS = ("viper", "native")

# Measured on running virtual boards, by the interpreter's word size. A test holds them to the truth.
HEAP_BYTES = {32: 45_000, 64: 59_400}
# Of those, what a virtual board keeps outside its heap: tables with 7 bytes for each of so many names, and
# the text of names that its stand-ins share. One name more would open a table of 4.5 kB.
MAX_NAMES = 620
NAME_BYTES = 5_200
# Of the kernels, by architecture and tier. A test holds them to the truth.
MACHINE_CODE_BYTES = {
    "xtensawin": {"viper": 13_500, "native": 6_400},
    "rv32imc": {"viper": 14_000, "native": 8_900},
}
TIER_MARKER = "/espflock/tier"  # where a board notes that its native kernels failed
_WIFI_BYTES = 49_000  # an estimate


def tier_of(profile: Profile) -> str:
    """The kernels that such a chip runs. The S2 has neither MAC16 nor zero-overhead loops."""
    return "viper" if profile.chip == "ESP32-S2" else "native"


def machine_code_in_heap(profile: Profile) -> int:
    """Only the first ESP32 has executable RAM that the heap could not use anyway."""
    return 0 if profile.chip == "ESP32" else MACHINE_CODE_BYTES[profile.architecture][tier_of(profile)]


def extra_virtual_heap(bits: int) -> int:
    """Wider pointers must not cost a virtual board capacity, and names, kept elsewhere, must."""
    return HEAP_BYTES[bits] - HEAP_BYTES[32] - NAME_BYTES


def expected_capacity(profile: Profile, wired: bool) -> int:
    """For planning without boards. A running board reports its own."""
    starts_wifi = not wired or profile.chip == "ESP32-C6"  # which has no other way to its MAC
    return profile.heap + (0 if starts_wifi else _WIFI_BYTES) - HEAP_BYTES[32] - machine_code_in_heap(profile)


def sources() -> dict[str, Path]:
    """Each module of the firmware, by its path below the board's `/lib`."""
    packages = (shipped("firmware") / "flock", Path(flockcore.__file__).parent)
    return {
        file.relative_to(package.parent).as_posix(): file
        for package in packages
        for file in sorted(package.rglob("*.py"))
    }


@functools.cache
def firmware_id() -> str:
    """Changes with any source file: host and board must agree on the protocol and on every bit."""
    digest = hashlib.sha256()
    generator = {file.name: file for file in Path(native.__file__).parent.glob("*.py")}
    for name, source in sorted((sources() | generator).items()):
        digest.update(f"{name}\0{source.read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:12]


def cross_compile(source: Path, architecture: str, name: str | None = None) -> bytes:
    """`name` is what a traceback on the board calls the file."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "module.mpy")
        options = [f"-march={architecture}", "-s", name or source.name, "-o", str(output)]
        done = subprocess.run([mpy_cross.mpy_cross, *options, source], capture_output=True, text=True)
        if done.returncode:
            raise RunError(f"mpy-cross cannot compile {source} for {architecture}: {done.stderr.strip()}")
        return output.read_bytes()


def compile_tier(source: Path, architecture: str, tier: str) -> bytes:
    """A module of kernels, as a board of that tier imports it."""
    mpy = cross_compile(source, architecture)
    return native.native_module(source.read_bytes(), mpy, architecture) if tier == "native" else mpy


def _module_name(path: str) -> str:
    """For tracebacks: the board holds this text anyway, and a file's name would take more heap."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@functools.cache
def firmware_files(architecture: str) -> dict[str, bytes]:
    """Contents by absolute path on the board."""
    files = {
        f"/lib/{name.removesuffix('.py')}.mpy": cross_compile(source, architecture, _module_name(name))
        for name, source in sources().items()
    }
    if architecture in native.FUNCTIONS:  # a PC's interpreter has only viper
        for name, source in sources().items():
            if name.startswith("flock/kernels/"):
                mpy = files[f"/lib/flock/kernels/{source.stem}.mpy"]
                path = f"/lib/flock/native/kernels/{source.stem}.mpy"
                files[path] = native.native_module(source.read_bytes(), mpy, architecture)
    return files | {"/main.py": (shipped("firmware") / "main.py").read_bytes()}
