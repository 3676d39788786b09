"""Mounts the board's littlefs in place of the PC's files."""

import os

import vfs

from . import clock, heap, imports, interrupts, outside, taps
from .image import BLOCK, Image
from .outside import registers, settings

if False:
    from typing import Any


class _TearingImage(Image):
    """A power cut ends a write part-way, with its last byte half programmed."""

    def info(self) -> "tuple[int, int, int, int, str, bool]":
        return 1, 0x81, 0x200000, settings["filesystem"], "vfs", False

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        heap.settle()
        registers.flash_reads += 1
        registers.flash_bytes_read += len(buffer)
        if clock.costs:
            clock.charge("flash read")
            clock.charge("flash byte read", len(buffer))
        Image.readblocks(self, block, buffer, offset)

    def _is_cut(self) -> bool:
        if not registers.cut_at_write:
            return False
        registers.cut_at_write -= 1
        return not registers.cut_at_write

    def erase(self, block: int) -> None:
        clock.charge("flash erase")
        if self._is_cut():
            Image.writeblocks(self, block, b"\xff" * (BLOCK // 2))
            outside.reset("power")
        super().erase(block)

    def writeblocks(self, block: int, data: bytes, offset: int = 0) -> None:
        clock.charge("flash byte", len(data))
        left = len(data) // 2 if self._is_cut() else registers.cut_after if taps.attached else 0
        if 0 < left <= len(data):
            length = min(left, len(data) - 1)
            super().writeblocks(block, bytes(data[: length - 1]) + bytes([data[length - 1] | 0xF0]), offset)
            registers.cut_after = 0
            outside.reset("power")
        if left:
            registers.cut_after = left - len(data)
        super().writeblocks(block, data, offset)


class _Counted:
    """Counts the paths that are looked up, since littlefs reads each folder on the way."""

    def __init__(self, filesystem: "Any") -> None:
        self._filesystem = filesystem

    def __getattr__(self, name: str) -> object:
        return getattr(self._filesystem, name)

    def stat(self, path: str) -> object:
        registers.flash_lookups += 1
        return self._filesystem.stat(path)

    def open(self, path: str, mode: str) -> object:
        registers.flash_lookups += 1
        return self._filesystem.open(path, mode)


interrupts.keep_out_of(_TearingImage)
partition = _TearingImage(settings["image"])


def mount() -> None:
    filesystem = _Counted(vfs.VfsLfs2(partition))  # type: ignore[abstract, arg-type]
    vfs.umount("/")
    imports.mount(filesystem, "/")
    os.chdir("/")
