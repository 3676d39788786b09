"""Stands in for the port's frozen `flashbdev`, whose `bdev` is the partition that holds the files."""

from ..flash import partition as bdev  # noqa: F401
