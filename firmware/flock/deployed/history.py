"""Every change to what a deployed classifier has learned, and the way back.

A file is written under another name and then renamed, so a power cut leaves the old one or the new one.
Several files change at once through a journal, which is carried out again after a power cut. Before a change
first replaces a file, a copy goes into the folder `past`, under the change's number.
"""

import os
import struct

from flockcore import const
from flockcore.adapters import masters_of, seal
from flockcore.learned import (
    ADAPTER_LAYOUT,
    ADAPTER_MAGIC,
    BLOCK,
    JOURNAL,
    JOURNAL_MAGIC,
    MOST_BLOCKS,
    ROWS_LAYOUT,
    ROWS_MAGIC,
)

if False:
    from collections.abc import Iterable
    from typing import Any

    from flockcore.formats import Buffer

_PIECE = const(127)  # bytes. With its closing zero, it fits the gaps of a full heap.
_ENOENT = const(2)
_EEXIST = const(17)


def _replace(path: str, *parts: "Iterable[Buffer]") -> None:
    partial = path.rsplit("/", 1)[0] + "/partial"
    with open(partial, "wb") as file:
        for part in parts:
            for piece in part:
                file.write(piece)
    os.rename(partial, path)


def _read(path: str, start: int) -> "Iterable[bytes]":
    with open(path, "rb") as file:
        file.seek(start)
        while piece := file.read(_PIECE):
            yield piece


def _write(path: str, tuned: int, blobs: "list[bytearray]", rest: "Iterable[Buffer]") -> None:
    _replace(path, [struct.pack(ADAPTER_LAYOUT, ADAPTER_MAGIC, 0, tuned)], map(seal, blobs), rest)


def _unless(errno: int, action: "object", *paths: str) -> "object":
    try:
        return action(*paths)  # type: ignore[operator]
    except OSError as error:
        if error.args[0] != errno:
            raise
    return None


def finish() -> None:
    """A line of the journal renames a file, or removes one."""
    if _unless(_ENOENT, os.stat, JOURNAL):
        with open(JOURNAL, "rb") as file:
            if file.readline() != JOURNAL_MAGIC:
                raise ValueError("a later espflock wrote " + JOURNAL)
            for line in file:
                paths = line.decode().split()
                _unless(_ENOENT, os.rename if len(paths) > 1 else os.remove, *paths)
        os.remove(JOURNAL)


def _commit(learned: "Any", lines: "Iterable[str]") -> None:
    learned.close()
    learned.changes += 1  # so that each model finishes it and reads the files again
    _replace(JOURNAL, [JOURNAL_MAGIC], (line + "\n" for line in lines))
    finish()


def _copies(learned: "Any") -> "Iterable[tuple[int, str, int]]":
    """The change's number, the file's name, and the size, which is 0 if there was no such file."""
    _unless(_EEXIST, os.mkdir, learned.folder + "/past")
    for entry in os.ilistdir(learned.folder + "/past"):
        if "-" in entry[0]:
            number, name = entry[0].split("-")
            yield int(number), name, entry[-1]


def _path(learned: "Any", number: int, name: str) -> str:
    return "%s/past/%d-%s" % (learned.folder, number, name)


def _copy(learned: "Any", number: int, name: str, exists: bool) -> None:
    _replace(_path(learned, number, name), _read(learned.folder + "/" + name, 0) if exists else ())


def begin(learned: "Any") -> int:
    """Gives a new change its number. The oldest make room, but the latest before it stays."""
    learned.lesson = 0
    blocks: dict[int, int] = {}
    for number, _, size in _copies(learned):
        blocks[number] = blocks.get(number, 0) + (size + BLOCK - 1) // BLOCK
    room = min(MOST_BLOCKS, (os.statvfs(learned.folder)[3] + sum(blocks.values())) // 2)
    while len(blocks) > 1 and sum(blocks.values()) > room:
        oldest = min(blocks)
        del blocks[oldest]
        # "adapter" goes first, since a change counts only while that copy is there.
        for name in sorted(name for number, name, _ in _copies(learned) if number == oldest):
            os.remove(_path(learned, oldest, name))
    number = max(blocks) + 1 if blocks else 1
    _copy(learned, number, "adapter", True)
    return number


def add(learned: "Any", label: int, row: "Buffer") -> None:
    """The first row of a lesson begins a change."""
    if not learned.lesson:
        learned.kept = []
        learned.lesson = begin(learned)
    count, path = learned.counts[label], learned.path(label)
    if label not in learned.kept:
        _copy(learned, learned.lesson, "rows%d" % label, count > 0)
        learned.kept.append(label)
    kept = min(count, learned.room - 1)
    header = struct.pack(ROWS_LAYOUT, ROWS_MAGIC, learned.given[label] + 1)
    learned.close()
    learned.changes += 1  # in case Ctrl-C leaves the counts behind
    _replace(
        path, [header], _read(path, learned.start + (count - kept) * learned.size) if kept else (), [row]
    )
    learned.given[label] += 1
    learned.counts[label] = kept + 1
    learned.changes -= 1


def starts(learned: "Any", blobs: "list[Buffer]") -> "Iterable[Buffer]":
    """Reads into each in turn the adapter that tuning starts from, which follows the one in use."""
    with open(learned.folder + "/adapter", "rb") as file:
        file.seek(struct.calcsize(ADAPTER_LAYOUT) + sum(map(len, blobs)))
        for blob in blobs:
            file.readinto(blob)
            yield blob


def save(learned: "Any", blobs: "list[bytearray]", aside: "list[Buffer]", tuned: int, learner: "Any") -> None:
    """Ends the tuning of that `learner`. With None, the adapter is also where the next tuning starts."""
    if learner:
        for start, blob in zip(starts(learned, aside), blobs):
            learner.shrink(masters_of(blob), masters_of(start))
    learned.changes += 1
    _write(learned.folder + "/adapter", tuned, blobs, starts(learned, aside) if learner else blobs)


def undo(learned: "Any") -> bool:
    """Not past a change by `deploy`, which may have brought another rank, or another model's rows."""
    learned.lesson = latest = deployed = 0
    for number, name, _ in _copies(learned):
        if name == "adapter":
            latest = max(latest, number)
        elif name == "deploy":
            deployed = max(deployed, number)
    if latest <= deployed:
        return False

    def lines() -> "Iterable[str]":
        for number, name, length in _copies(learned):
            if number == latest:
                copy, path = _path(learned, number, name), learned.folder + "/" + name
                yield copy + (" " if length else "\n") + path

    _commit(learned, lines())
    return True


def reset(learned: "Any", blobs: "list[bytearray]") -> None:
    """Drops every row, and begins anew from that adapter."""
    number = begin(learned)
    labels = [label for label, count in enumerate(learned.counts) if count]
    for label in labels:
        _copy(learned, number, "rows%d" % label, True)
    staged = learned.folder + "/next"
    _write(staged, 0, blobs, blobs)
    _commit(learned, ["%s %s/adapter" % (staged, learned.folder)] + list(map(learned.path, labels)))
