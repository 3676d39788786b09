"""What a deployed board has learned: its rows and its adapter. flockcore.learned gives the files.

Every file is written under another name and then renamed, so a power cut leaves the old one or the new one.
"""

import os
import struct

from flockcore import const
from flockcore.adapters import seal
from flockcore.learned import ADAPTER_LAYOUT, ADAPTER_MAGIC, ROWS_LAYOUT, ROWS_MAGIC

if False:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from flockcore.formats import Buffer

_PIECE = const(256)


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


def adapter_file(tuned: int, blobs: "list[bytearray]", starts: "list[bytearray]") -> "list[Buffer]":
    return [struct.pack(ADAPTER_LAYOUT, ADAPTER_MAGIC, 0, tuned)] + list(map(seal, blobs)) + starts


class Learned:
    """The adapter's file, and one for each class, which holds its latest `room` rows, the oldest first."""

    shared: "Any" = None  # the only one, however many models are open

    def __init__(self, folder: str, classes: int, features: int, room: int) -> None:
        self.folder = folder
        self.adapter_path = folder + "/adapter"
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
        self.file.seek(struct.calcsize(ROWS_LAYOUT) + self.size * index)
        self.file.readinto(into)

    def add(self, label: int, row: "Buffer") -> None:
        kept = min(self.counts[label], self.room - 1)

        def pieces() -> "Iterator[Buffer]":
            yield struct.pack(ROWS_LAYOUT, ROWS_MAGIC, self.given[label] + 1)
            if kept:
                dropped = (self.counts[label] - kept) * self.size
                yield from pieces_of(self.path(label), struct.calcsize(ROWS_LAYOUT) + dropped)
            yield row

        self.close()
        self.changes += 1  # in case Ctrl-C leaves the counts behind
        replace(self.path(label), pieces())
        self.given[label] += 1
        self.counts[label] = kept + 1
        self.changes -= 1

    def read_adapter(self, blobs: "list[bytearray]", which: int) -> None:
        """Of the two in the file: 0 is in use, and 1 is where tuning starts."""
        with open(self.adapter_path, "rb") as file:
            file.seek(struct.calcsize(ADAPTER_LAYOUT) + which * sum(map(len, blobs)))
            for blob in blobs:
                file.readinto(blob)
