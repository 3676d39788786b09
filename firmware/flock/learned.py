"""What a deployed board has learned: its rows and its adapter. docs/formats.md gives the files.

Every file is written under another name and then renamed, so a power cut leaves the old one or the new one.
"""

import os
import struct

from flockcore import const

if False:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from flockcore.formats import Buffer

HEADER = const(8)  # of a class's file
ROWS_MAGIC = b"FLL\x01"
_PIECE = const(256)

shared: "Any" = None  # the one `Store`, however many models are open


def replace(path: str, pieces: "Iterable[Buffer]") -> None:
    partial = path.rsplit("/", 1)[0] + "/partial"
    with open(partial, "wb") as file:
        for piece in pieces:
            file.write(piece)
    os.rename(partial, path)


def pieces_of(path: str, start: int) -> "Iterator[bytes]":
    with open(path, "rb") as file:
        file.seek(start)
        while piece := file.read(_PIECE):
            yield piece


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
        self.changes = 0  # of the files, that a model has to read again
        self.lesson = self.taught_at = 0  # the number of the change that further rows belong to
        self.kept: list[int] = []  # the classes whose files that change has copied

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
        self.file.seek(HEADER + self.size * index)
        self.file.readinto(into)

    def add(self, label: int, row: "Buffer") -> None:
        kept = min(self.counts[label], self.room - 1)

        def pieces() -> "Iterator[Buffer]":
            yield ROWS_MAGIC + struct.pack("<I", self.given[label] + 1)
            if kept:
                yield from pieces_of(self.path(label), HEADER + (self.counts[label] - kept) * self.size)
            yield row

        self.close()
        self.changes += 1  # in case Ctrl-C leaves the counts behind
        replace(self.path(label), pieces())
        self.given[label] += 1
        self.counts[label] = kept + 1
        self.changes -= 1
