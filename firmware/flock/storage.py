"""Stage and adapter files on flash, each named by the start of its SHA-256."""

import os
from binascii import hexlify
from hashlib import sha256

from flockcore import const

if False:
    from collections.abc import Callable
    from typing import Any, BinaryIO

    from flockcore.frames import Buffer

_FOLDER = const("/espflock/stages")
_PARTIAL = const("/espflock/upload")


def path_of(key: str) -> str:
    int(key, 16)  # raises for any name that could leave the folder
    return _FOLDER + "/" + key


def files_of(held: "list[list[Any]]") -> "list[tuple[str, str | None]]":
    return [(path_of(weights), adapter and path_of(adapter)) for _, weights, adapter in held]


def discard(held: "list[list[Any]]") -> None:
    for pair in files_of(held):
        for path in pair:
            if path:
                os.remove(path)


class Storage:
    def __init__(self, pause: "Callable[[], None]") -> None:
        self.pause = pause
        self.upload: BinaryIO | None = None
        try:
            os.mkdir(_FOLDER)
        except OSError:
            pass  # it is there

    def inventory(self) -> "dict[str, int]":
        """Each file's size by name."""
        return {entry[0]: entry[-1] for entry in os.ilistdir(_FOLDER)}

    def space(self) -> "list[int]":
        """Block size and free bytes. littlefs follows every file's blocks for it, and cannot pause."""
        self.begin()  # frees what an interrupted upload took
        block, _, _, free = os.statvfs(_FOLDER)[:4]
        return [block, free * block]

    def remove(self, key: str) -> None:
        os.remove(path_of(key))

    def begin(self) -> None:
        if self.upload:
            self.upload.close()
        self.upload = open(_PARTIAL, "wb")  # noqa: SIM115

    def write(self, chunk: "Buffer") -> None:
        assert self.upload
        self.upload.write(chunk)

    def commit(self, key: str) -> None:
        """The file gets its name only once it reads back right, so a power cut leaves no bad file."""
        assert self.upload
        self.upload.close()
        self.upload = None
        digest = sha256()
        with open(_PARTIAL, "rb") as file:
            while piece := file.read(512):
                digest.update(piece)
                self.pause()
        if not hexlify(digest.digest()).decode().startswith(key):
            raise OSError("flash does not hold what was uploaded")
        os.rename(_PARTIAL, path_of(key))
