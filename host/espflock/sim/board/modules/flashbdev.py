"""Stands in for the port's frozen `flashbdev`, whose `bdev` is the partition that holds the files."""

from ..outside import settings as _settings


class _Partition:
    def info(self) -> "tuple[int, int, int, int, str, bool]":
        return 1, 0x81, 0x200000, _settings["filesystem"], "vfs", False


bdev = _Partition()
