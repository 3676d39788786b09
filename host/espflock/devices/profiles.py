"""Kinds of board, read from `boards/*.toml`, and which of their pins the wires join."""

import functools
import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from espflock.errors import UserError
from espflock.locations import shipped

MAX_BOARDS = 32
_MARGIN = 0.08  # of a board's capacity, which no plan takes
# What `flock.pinning` keeps out of a profile's `heap`.
LEFT_FOR_WIFI = 22_000
GROWTH_MARGIN = 20_000
# An S3 is sold by its megabytes of flash and of PSRAM. The latter give the profile that it is like.
_S3_MODULE = re.compile(r"esp32-s3-n(4|8|16)(?:r(2|8))?")
_S3_KINDS = {None: "esp32-s3", "2": "esp32-s3-psram-quad", "8": "esp32-s3-psram"}
_IMAGE_MIB = 2  # of flash, before the filesystem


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
    like: str | None = None  # the profile from which it differs only in its flash

    @property
    def kind(self) -> str:
        """The name of a profile in `profiles`, which is what a real board is given."""
        return self.like or self.name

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


@functools.cache
def _s3_module(name: str, flash_mib: int, like: str) -> Profile:
    return replace(profiles()[like], name=name, filesystem=flash_mib - _IMAGE_MIB << 20, like=like)


def profile(name: str) -> Profile:
    if module := _S3_MODULE.fullmatch(name):
        return _s3_module(name, int(module[1]), _S3_KINDS[module[2]])
    if name not in profiles():
        raise UserError(
            f"There is no board profile {name!r}. Choose from: {', '.join(profiles())}. An S3 can also go "
            "by its module, as in esp32-s3-n16r8, with n4, n8 or n16, and with r2, r8 or neither."
        )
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


class Wire(NamedTuple):
    source: int  # a board's index
    tx: int
    target: int
    rx: int


def wiring(profiles: Sequence[Profile], topology: str) -> list[Wire]:
    """A ring runs both ways if every board has two UARTs, and otherwise one way, over each board's first."""
    count = len(profiles)

    def wire(source: int, out: int, target: int, into: int) -> Wire:
        return Wire(source, profiles[source].uarts[out][1], target, profiles[target].uarts[into][2])

    def both_ways(left: int, right: int) -> list[Wire]:
        out = -1 if left or topology == "ring" else 0  # the end of a line needs only its first UART
        return [wire(left, out, right, 0), wire(right, 0, left, out)]

    single = [index for index, profile in enumerate(profiles) if len(profile.uarts) == 1]
    if topology == "line" or count < 3:
        topology = "line"
        if inner := [index for index in single if 0 < index < count - 1]:
            raise UserError(
                f"Board {inner[0]} ({profiles[inner[0]].name}) has one free UART, so in a line "
                "it can only be at an end. Reorder the boards, or use --topology ring."
            )
        return [wire for index in range(count - 1) for wire in both_ways(index, index + 1)]
    if single:
        return [wire(index, 0, (index + 1) % count, 0) for index in range(count)]
    return [wire for index in range(count) for wire in both_ways(index, (index + 1) % count)]
