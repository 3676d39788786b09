"""The files that go onto a board, compiled for its architecture."""

import contextlib
import functools
import gc
import hashlib
import marshal
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import mpy_cross

import flockcore
from espflock.devices import folding, native, renaming, steps
from espflock.devices.native import mpyfile
from espflock.devices.profiles import GROWTH_MARGIN, Profile, room_in
from espflock.errors import RunError
from espflock.files import write_whole
from espflock.locations import cache_dir, shipped

OLDEST_MICROPYTHON = (1, 29)  # earlier ones compile viper wrongly for RISC-V

TIERS = ("viper", "native", "vector")
# Each architecture with each of its tiers.
BUILDS = tuple((each, tier) for each, tiers in native.FUNCTIONS.items() for tier in ("viper", *tiers))

# Measured on running virtual boards, by the interpreter's word size. A test holds them to the truth.
HEAP_BYTES = {32: 37_000, 64: 49_600}
# Of those, what a virtual board keeps outside its heap: tables with 7 bytes for each of so many names, and
# the text of names that its stand-ins share. One name more would open a table of 4.5 kB.
MAX_NAMES = 620
NAME_BYTES = 5_350
# Of the kernels, by architecture and tier. A test holds them to the truth.
MACHINE_CODE_BYTES = {
    "xtensawin": {"viper": 20_600, "native": 8_500, "vector": 11_800},
    "rv32imc": {"viper": 21_200, "native": 10_500},
}
# The part of those in `flock.kernels.language`, which a deployed classifier never imports.
LANGUAGE_CODE_BYTES = {
    "xtensawin": {"viper": 7_100, "native": 2_800, "vector": 3_200},
    "rv32imc": {"viper": 7_000, "native": 3_300},
}
# And the part in `flock.kernels.narrow_weights`, which a plan with such weights counts as its own.
NARROW_CODE_BYTES = {
    "xtensawin": {"viper": 1_400, "native": 600, "vector": 1_100},
    "rv32imc": {"viper": 1_300, "native": 600},
}
TIER_MARKER = "/espflock/tier"  # where a board notes that its faster kernels failed
# On wires, the heap also takes what Wi-Fi would have, with its reserve. A C6 starts Wi-Fi to read its MAC.
_WIRED_GAINS = {"ESP32-C3": 68_600, "ESP32-C6": 21_500, "ESP32": 85_700, "ESP32-S3": 85_700}
_WIFI_BYTES = 49_000  # of those, without the reserve
_C3_RING_SAVING = 890  # see flock.power
_LONG_FRAME_BYTES = 30_000  # the buffers of a board with PSRAM
_FREE_IRAM_BYTES = 10_408  # on the first ESP32, under emulation
_CIPHER_CODE_BYTES = 1_000

_PUBLIC = ("flock.features", "flock.rounds", "flock.sensor", "flock.writer")  # which owners call
_INDEX_ENTRY = 5  # bytes: three of a path's CRC-32, and its module's place in units of four bytes
_CACHE_ENTRIES = 16  # for each architecture. Firmwares share them, so old ones do not pile up.
_COMPILING = threading.Lock()
_WIDEST_GAP = 2048  # after the index: enough to change both bytes of every place


def tier_of(profile: Profile) -> str:
    """The kernels that such a chip runs. The S2 has neither MAC16 nor zero-overhead loops."""
    return {"ESP32-S2": "viper", "ESP32-S3": "vector"}.get(profile.chip, "native")


def machine_code_in_heap(profile: Profile, tier: str | None = None, with_language: bool = True) -> int:
    """Only the first ESP32 has some executable RAM that the heap could not use anyway."""
    tier = tier or tier_of(profile)
    size = MACHINE_CODE_BYTES[profile.architecture][tier] - NARROW_CODE_BYTES[profile.architecture][tier]
    size -= 0 if with_language else LANGUAGE_CODE_BYTES[profile.architecture][tier]
    return max(size + _CIPHER_CODE_BYTES - _FREE_IRAM_BYTES, 0) if profile.chip == "ESP32" else size


def extra_virtual_heap(bits: int) -> int:
    """Wider pointers must not cost a virtual board capacity, and names, kept elsewhere, must."""
    return HEAP_BYTES[bits] - HEAP_BYTES[32] - NAME_BYTES


def expected_capacity(profile: Profile, wired: bool, tier: str | None = None) -> int:
    """For planning without boards. A running board reports its own."""
    heap = profile.heap  # a board with PSRAM counts only that
    heap += -_LONG_FRAME_BYTES if profile.psram else wired * _WIRED_GAINS[profile.chip]
    heap += _C3_RING_SAVING * (profile.chip == "ESP32-C3" and not wired)
    return heap - HEAP_BYTES[32] - machine_code_in_heap(profile, tier)


def reserve_bytes(profile: Profile) -> int:
    """The part of a capacity on wires that Wi-Fi's driver would keep free, had it started."""
    return 0 if profile.psram else _WIRED_GAINS[profile.chip] - _WIFI_BYTES * (profile.chip != "ESP32-C6")


def room_for_a_program(profile: Profile) -> int:
    """For a deployed classifier, which runs in its owner's program and without the rest of the firmware."""
    return room_in(unclaimed_heap(profile) - machine_code_in_heap(profile, with_language=False) - NAME_BYTES)


def unclaimed_heap(profile: Profile) -> int:
    """Where `flock.pinning` has not claimed it, the heap only doubles, or else takes Wi-Fi's memory."""
    if profile.psram or profile.heap <= 2 * profile.first_area:
        return profile.heap
    doublings = ((profile.heap + GROWTH_MARGIN) // profile.first_area).bit_length() - 1
    return min(profile.heap, profile.first_area << doublings)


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
    folders = [Path(package.__file__ or "").parent for package in (native, steps)]
    generator = {f"{folder.name}/{file.name}": file for folder in folders for file in folder.glob("*.py")}
    for name, source in sorted((sources() | generator).items()):
        digest.update(f"{name}\0{source.read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:12]


def cross_compile(source: Path, architecture: str, name: str | None = None, text: str | None = None) -> bytes:
    """`name` is what a traceback on the board calls the file. `text` stands in for its contents."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "module.mpy")
        # Without line numbers, which would take 1.3 kB of the heap. A traceback still names its functions.
        options = ["-O3", f"-march={architecture}", "-s", name or source.name, "-o", str(output)]
        text = source.read_text("utf-8") if text is None else text
        command = [mpy_cross.mpy_cross, *options, "-"]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RunError(f"mpy-cross cannot compile {source} for {architecture}: {done.stderr.strip()}")
        return output.read_bytes()


def compile_tier(source: Path, architecture: str, tier: str) -> bytes:
    """A module of kernels, as a board of that tier imports it."""
    mpy = cross_compile(source, architecture)
    return mpy if tier == "viper" else native.native_module(source.read_bytes(), mpy, architecture, tier)


def module_name(path: str) -> str:
    """For tracebacks: the board holds this text anyway, and a file's name would take more heap."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@functools.cache
def board_texts() -> tuple[dict[str, str], bytes]:
    """The source of each module, by its name, once the stages' steps are compiled; and the code of those."""
    texts = {module_name(name): source.read_text("utf-8") for name, source in sources().items()}
    return steps.with_compiled_steps(texts)


@functools.cache
def modules(architecture: str) -> dict[str, bytes]:
    """Each compiled module, by its path from the package `flock`. `flockcore` and the steps lie there too."""
    texts, code = board_texts()
    numbers = {name: folding.numbers_in(text) for name, text in texts.items() if name.startswith("flockcore")}
    written = {module_name(name): source.read_text("utf-8") for name, source in sources().items()}
    keywords, compiled = set[str]().union(*map(folding.keywords_in, written.values())), {}
    for name, source in sources().items():
        text = texts[module := module_name(name)]
        text = folding.folded(module, text, numbers) if "flockcore" in name + text else text
        unnamed = () if module in _PUBLIC else folding.only_parameters(text) - keywords
        mpy = cross_compile(source, architecture, module, text)
        compiled[module] = mpyfile.renamed(mpy, dict.fromkeys(unnamed, ""))
    names = {module: mpyfile.names_in(mpy) for module, mpy in compiled.items()}
    found, replacements = {"/steps": code}, renaming.replacements(written, names, _PUBLIC)
    for name, source in sources().items():
        path = "/" + name.removeprefix("flock/").removesuffix(".py") + ".mpy"
        found[path] = mpyfile.renamed(compiled[module_name(name)], replacements)
        if path.startswith("/kernels/"):
            for tier in native.FUNCTIONS.get(architecture, ()):  # a PC has only viper
                found[f"/{tier}{path}"] = native.native_module(
                    source.read_bytes(), found[path], architecture, tier
                )
    return found


def installed_form(compiled: Mapping[str, bytes]) -> dict[str, bytes]:
    """By path on the board. All but the two modules that open it lie in an archive."""
    loose = {path: compiled[path] for path in ("/__init__.mpy", "/archive.mpy")}
    loose["/modules"] = _archive({path: data for path, data in compiled.items() if path not in loose})
    return {"/lib/flock" + path: data for path, data in loose.items()}


@functools.cache
def firmware_files(architecture: str) -> dict[str, bytes]:
    """Contents by absolute path on the board."""
    with _COMPILING:
        gc.disable()  # Python 3.11 fails to parse if a collection lets another thread parse meanwhile
        try:
            files = _kept_installed_form(architecture)
        finally:
            gc.enable()
    return files | {"/main.py": (shipped("firmware") / "main.py").read_bytes()}


def _kept_installed_form(architecture: str) -> dict[str, bytes]:
    """Compiling takes longer than most commands' own work, so its result stays in the PC's cache."""
    compilers = b"".join(
        Path(file).read_bytes()
        for file in (__file__, folding.__file__, renaming.__file__, mpy_cross.mpy_cross)
    )
    key = hashlib.sha256(f"{firmware_id()} {architecture} {sys.version}".encode() + compilers).digest()
    path = cache_dir() / "firmware" / f"{architecture}-{key[0] % _CACHE_ENTRIES}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        seal, data = stored[: len(key)], stored[len(key) :]
        if seal == hashlib.sha256(key + data).digest():  # neither damaged nor another firmware's
            return dict(marshal.loads(data))
    data = marshal.dumps(files := installed_form(modules(architecture)))
    with contextlib.suppress(OSError):  # it can be made again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, hashlib.sha256(key + data).digest() + data)
    return files


def _path_hash(path: str) -> bytes:
    return struct.pack("<I", zlib.crc32(path.encode()))[:3]


def _archive(modules: Mapping[str, bytes], gap: int = 0) -> bytes:
    """The one file that `flock.archive` reads. `modules` are by absolute path within the archive."""
    places = dict.fromkeys(
        sorted({str(folder) for path in modules for folder in PurePosixPath(path).parents}), 0
    )
    data = bytearray(2 + _INDEX_ENTRY * (len(places) + len(modules)) + gap)
    for path, module in modules.items():
        data += bytes(-len(data) % 4)
        places[path] = len(data) // 4
        data += module
    index = b"".join(_path_hash(path) + struct.pack("<H", place) for path, place in places.items())
    expected = {path: _INDEX_ENTRY * number for number, path in enumerate(places)}
    absent = [path.removesuffix(".mpy") + ending for path in modules for ending in ("", ".py")]
    for path in [*places, *absent]:  # all that an import looks for
        at = index.find(_path_hash(path))
        if (-1 if at % _INDEX_ENTRY else at) != expected.get(path, -1):
            if gap < _WIDEST_GAP:  # a place may spell part of a hash by chance, so all modules move
                return _archive(modules, gap + 4)
            raise RunError(f"The hash of {path} clashes with another module's. Rename one of them.")
    data[: 2 + len(index)] = struct.pack("<H", len(index)) + index
    return bytes(data)
