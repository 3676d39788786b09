"""What a deployed board has learned: its rows and its adapter. docs/formats.md gives the files.

Every file is written under another name and then renamed, so a power cut leaves the old one or the new one.
"""

import os
import struct

from flockcore import const

if False:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from flockcore.shard import Buffer

STATE = (
    "<4sii"  # begins the adapter's file: the magic, the deployment's edition, the rows given at its tuning
)
MAGIC = b"FLT\x01"

_HEADER = const(8)
_MAGIC = const(b"FLL\x01")
_PIECE = const(256)


def replace(path: str, pieces: "Iterable[Buffer]") -> None:
    partial = path.rsplit("/", 1)[0] + "/partial"
    with open(partial, "wb") as file:
        for piece in pieces:
            file.write(piece)
    os.rename(partial, path)


class Store:
    """A file for each class, which holds its latest `room` rows, the oldest first."""

    def __init__(self, folder: str, classes: int, features: int, room: int) -> None:
        self.folder = folder
        self.size = 2 * features
        self.room = room
        self.file: Any = None  # of one class. A batch takes them in order, and each open file holds a cache.
        self.label = 0
        self.given = [0] * classes  # with those that were dropped
        self.counts = [0] * classes
        for label in range(classes):
            try:
                with open(self.path(label), "rb") as file:
                    header, size = file.read(_HEADER), file.seek(0, 2) - _HEADER
            except OSError as error:
                if error.args[0] != 2:  # ENOENT
                    raise
                continue
            if size < 0 or header[:4] != _MAGIC or size % self.size:
                raise ValueError("damaged rows; delete " + self.path(label))
            self.given[label] = struct.unpack_from("<I", header, 4)[0]
            self.counts[label] = size // self.size

    def path(self, label: int) -> str:
        return self.folder + "/rows" + str(label)

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file = None

    def read(self, label: int, index: int, into: "Buffer") -> None:
        if not self.file or label != self.label:
            self.close()
            self.file, self.label = open(self.path(label), "rb"), label  # noqa: SIM115
        self.file.seek(_HEADER + self.size * index)
        self.file.readinto(into)

    def add(self, label: int, row: "Buffer") -> None:
        kept = min(self.counts[label], self.room - 1)

        def pieces() -> "Iterator[Buffer]":
            yield _MAGIC + struct.pack("<I", self.given[label] + 1)
            if kept:
                with open(self.path(label), "rb") as file:
                    file.seek(-kept * self.size, 2)
                    while piece := file.read(_PIECE):
                        yield piece
            yield row

        self.close()
        replace(self.path(label), pieces())
        self.given[label] += 1
        self.counts[label] = kept + 1

    def clear(self) -> None:
        self.close()
        for label, count in enumerate(self.counts):
            if count:
                os.remove(self.path(label))
                self.given[label] = self.counts[label] = 0
