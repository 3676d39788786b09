"""Kinds of board, read from `boards/*.toml`."""

import functools
import math
import re
import tomllib
from dataclasses import dataclass

from espflock.errors import UserError
from espflock.locations import shipped

MAX_BOARDS = 32
_MARGIN = 0.08  # of a board's capacity, which no plan takes
# What `flock.pinning` keeps out of a profile's `heap`.
LEFT_FOR_WIFI = 22_000
GROWTH_MARGIN = 20_000


@dataclass(frozen=True, eq=False)  # one object a name, so identity serves as the hash
class Profile:
    name: str
    chip: str  # as esptool names it
    architecture: str  # mpy-cross's -march
    clock_mhz: int
    heap: int  # bytes for firmware and shard together, with any radio on
    psram_bytes_per_s: int  # read in order; 0 without PSRAM
    filesystem: int  # bytes
    console: str  # "bridge", "cdc" or "jtag"
    uarts: list[list[int]]  # [id, tx pin, rx pin] of each UART beside the console's
    unsafe_pins: list[int]  # flash, PSRAM, USB, console, straps and input-only pins
    chip_id: int  # in an image's header
    image_offset: int  # where the ROM looks for the bootloader
    image_url: str  # stock MicroPython; without a hash, the page from which the owner takes it
    image_sha256: str | None = None
    radio: bool = True  # with ESP-NOW. A chip without one works on wires.

    @property
    def first_area(self) -> int:
        """The bytes with which Python's heap starts."""
        return (56 if self.chip == "ESP32" else 64) * 1024

    @property
    def psram(self) -> bool:
        return bool(self.psram_bytes_per_s)


def room_in(capacity: int) -> int:
    """A heap that is fuller than this is soon too fragmented for a call, and grows into Wi-Fi's memory."""
    return math.floor(capacity * (1 - _MARGIN))


@functools.cache
def profiles() -> dict[str, Profile]:
    files = sorted(shipped("boards").glob("*.toml"), key=lambda file: file.stem)
    return {file.stem: Profile(file.stem, **tomllib.loads(file.read_text("utf-8"))) for file in files}


def profile(name: str) -> Profile:
    if name not in profiles():
        raise UserError(f"There is no board profile {name!r}. Choose from: {', '.join(profiles())}.")
    return profiles()[name]


def has_radio(chip: str | None) -> bool:
    return all(each.radio for each in profiles().values() if each.chip == chip)


def parse_boards(spec: str) -> list[Profile]:
    """One profile a board, from text such as `2xesp32-s3,esp32-c3`."""
    boards: list[Profile] = []
    for part in spec.lower().split(","):
        counted = re.fullmatch(r"\s*([0-9]{1,9})\s*x\s*(.*)", part)
        count, name = (int(counted[1]), counted[2]) if counted else (1, part)
        if not 0 < count <= MAX_BOARDS - len(boards):
            raise UserError(f"{spec!r} must name 1 to {MAX_BOARDS} boards, as in 2xesp32-s3,4xesp32-c3.")
        boards += [profile(name.strip())] * count
    return boards
