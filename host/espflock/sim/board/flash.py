"""Mounts the board's littlefs in place of the PC's files."""

import os

import vfs

from . import clock, outside, taps
from .image import BLOCK, Image
from .outside import quirks, registers, settings

if False:
    from typing import Any


class _TearingImage(Image):
    """A power cut ends a write part-way, with its last byte half programmed."""

    def _is_cut(self) -> bool:
        if not registers.cut_at_write:
            return False
        registers.cut_at_write -= 1
        return not registers.cut_at_write

    def erase(self, block: int) -> None:
        if self._is_cut():
            Image.writeblocks(self, block, b"\xff" * (BLOCK // 2))
            outside.reset("power")
        super().erase(block)

    def writeblocks(self, block: int, data: bytes, offset: int = 0) -> None:
        left = len(data) // 2 if self._is_cut() else registers.cut_after if taps.attached else 0
        if 0 < left <= len(data):
            length = min(left, len(data) - 1)
            super().writeblocks(block, bytes(data[: length - 1]) + bytes([data[length - 1] | 0xF0]), offset)
            registers.cut_after = 0
            outside.reset("power")
        if left:
            registers.cut_after = left - len(data)
        super().writeblocks(block, data, offset)


class _PacedImage(_TearingImage):
    def writeblocks(self, block: int, data: bytes, offset: int = 0) -> None:
        clock.spend(clock.costs["flash byte"] * len(data))
        super().writeblocks(block, data, offset)

    def erase(self, block: int) -> None:
        clock.charge("flash erase")
        super().erase(block)


class _ScarceExecutableRam:
    """A filesystem whose native .mpy files can be imported once each, and only before Wi-Fi starts."""

    def __init__(self, filesystem: "Any") -> None:
        self._filesystem = filesystem
        self._source = ""
        self._imported: "set[str]" = set()

    def __getattr__(self, name: str) -> object:
        return getattr(self._filesystem, name)

    def stat(self, path: str) -> object:
        if path.endswith(".py"):
            self._source = path  # an import looks for x.py before it opens x.mpy
        return self._filesystem.stat(path)

    def open(self, path: str, mode: str) -> object:
        importing, self._source = path == self._source[:-2] + "mpy", ""
        if importing and self._is_native(path):
            if registers.wifi_loaded or path in self._imported:
                size = self._filesystem.stat(path)[6]
                raise MemoryError(f"memory allocation failed, allocating {size} bytes")
            self._imported.add(path)
        return self._filesystem.open(path, mode)

    def _is_native(self, path: str) -> bool:
        with self._filesystem.open(path, "rb") as file:
            return bool(file.read(3)[2] >> 2)  # the architecture


def mount() -> None:
    image = _PacedImage if clock.costs else _TearingImage
    filesystem = vfs.VfsLfs2(image(settings["image"]))  # type: ignore[abstract, arg-type]
    vfs.umount("/")
    vfs.mount(_ScarceExecutableRam(filesystem) if quirks["scarce_executable_ram"] else filesystem, "/")
    os.chdir("/")
