"""The firmware's modules as one file, which `flock.archive` reads."""

import struct
import zlib
from collections.abc import Mapping
from pathlib import PurePosixPath

from espflock.errors import RunError

_ENTRY = 5  # bytes: three of a path's CRC-32, and its module's place in units of four bytes


def _hash(path: str) -> bytes:
    return struct.pack("<I", zlib.crc32(path.encode()))[:3]


def pack(modules: Mapping[str, bytes]) -> bytes:
    """`modules` are by absolute path within the archive."""
    places = dict.fromkeys(
        sorted({str(folder) for path in modules for folder in PurePosixPath(path).parents}), 0
    )
    data = bytearray(2 + _ENTRY * (len(places) + len(modules)))
    for path, module in modules.items():
        data += bytes(-len(data) % 4)
        places[path] = len(data) // 4
        data += module
    index = b"".join(_hash(path) + struct.pack("<H", place) for path, place in places.items())
    expected = {path: _ENTRY * number for number, path in enumerate(places)}
    absent = [path.removesuffix(".mpy") + ending for path in modules for ending in ("", ".py")]
    for path in [*places, *absent]:  # all that an import looks for
        at = index.find(_hash(path))
        if (-1 if at % _ENTRY else at) != expected.get(path, -1):
            raise RunError(f"The hash of {path} clashes with another module's. Rename one of them.")
    data[: 2 + len(index)] = struct.pack("<H", len(index)) + index
    return bytes(data)
