"""A filesystem that serves the firmware's modules from one file.

littlefs reads every folder on the way to a file, and an import looks four times. Here it looks in memory.
The file holds the length of an index, the index, and the modules. An entry is a path's hash and its place.
"""

import io
from binascii import crc32

from flock import __path__

if False:
    from collections.abc import Iterator
    from typing import IO

path = str(__path__) + "/modules"
with io.open(path, "rb") as file:  # noqa: UP020
    index: bytes = file.read(int.from_bytes(file.read(2), "little"))
del file


def find(name: str) -> int:
    """0 for a folder."""
    at = index.find((crc32(name) & 0xFFFFFF).to_bytes(3, "little"))
    if at % 5:
        raise OSError(2)  # ENOENT
    return 4 * (index[at + 3] | index[at + 4] << 8)


def stat(name: str) -> "tuple[int, ...]":
    return (0x8000 if find(name) else 0x4000,) + (0,) * 9


def statvfs(name: str) -> "tuple[int, ...]":
    return (0,) * 10


def open(name: str, mode: str) -> "IO[bytes]":
    """An import reads as far as its module goes, and no further."""
    at = find(name)
    file: IO[bytes] = io.open(path, "rb")  # noqa: SIM115, UP020
    file.seek(at)
    return file


def ilistdir(*_: object) -> "Iterator[object]":
    return iter(())


mount = umount = ilistdir
