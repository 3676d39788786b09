"""Going back on what a deployed classifier has learned. It is borrowed. docs/formats.md gives the files.

Before a change first replaces a file, a copy goes into the folder `past`, under the change's number.
Several files change at once through a journal, which is carried out again after a power cut.
"""

import os

from flock.learned import pieces_of, replace
from flockcore import const

if False:
    from collections.abc import Iterable

    from flock.learned import Store
    from flockcore.formats import Buffer

_JOURNAL = const("/espflock/learned/journal")
_MAGIC = const(b"FLJ1\n")
_MOST_BLOCKS = const(64)  # of flash, for all copies
_BLOCK = const(4096)
_ENOENT = const(2)
_EEXIST = const(17)


def _unless(errno: int, action: "object", *paths: str) -> "object":
    try:
        return action(*paths)  # type: ignore[operator]
    except OSError as error:
        if error.args[0] != errno:
            raise
    return None


def finish() -> None:
    """A line of the journal renames a file, or removes one."""
    if _unless(_ENOENT, os.stat, _JOURNAL):
        with open(_JOURNAL, "rb") as file:
            if file.readline() != _MAGIC:
                raise ValueError("a later espflock wrote " + _JOURNAL)
            for line in file:
                paths = line.decode().split()
                _unless(_ENOENT, os.rename if len(paths) > 1 else os.remove, *paths)
        os.remove(_JOURNAL)


def _commit(store: "Store", lines: "Iterable[str]") -> None:
    def pieces() -> "Iterable[Buffer]":
        yield _MAGIC
        for line in lines:
            yield line + "\n"

    store.close()
    store.changes += 1  # so that each model finishes it and reads the files again
    replace(_JOURNAL, pieces())
    finish()


def _copies(store: "Store") -> "Iterable[tuple[int, str, int]]":
    """The change's number, the file's name, and the size, which is 0 if there was no such file."""
    _unless(_EEXIST, os.mkdir, store.folder + "/past")
    for entry in os.ilistdir(store.folder + "/past"):
        if "-" in entry[0]:
            number, name = entry[0].split("-")
            yield int(number), name, entry[-1]


def _path(store: "Store", number: int, name: str) -> str:
    return "%s/past/%d-%s" % (store.folder, number, name)


def _copy(store: "Store", number: int, name: str, exists: bool) -> None:
    replace(_path(store, number, name), pieces_of(store.folder + "/" + name, 0) if exists else ())


def begin(store: "Store") -> int:
    """Gives a new change its number. The oldest make room, but the latest before it stays."""
    store.lesson = 0
    blocks: dict[int, int] = {}
    for number, _, size in _copies(store):
        blocks[number] = blocks.get(number, 0) + (size + _BLOCK - 1) // _BLOCK
    room = min(_MOST_BLOCKS, (os.statvfs(store.folder)[3] + sum(blocks.values())) // 2)
    while len(blocks) > 1 and sum(blocks.values()) > room:
        oldest = min(blocks)
        del blocks[oldest]
        # "adapter" goes first, since a change counts only while that copy is there.
        for name in sorted(name for number, name, _ in _copies(store) if number == oldest):
            os.remove(_path(store, oldest, name))
    number = max(blocks) + 1 if blocks else 1
    _copy(store, number, "adapter", True)
    return number


def keep(store: "Store", label: int) -> None:
    """Before a lesson's first row of that class."""
    if not store.lesson:
        store.kept = []
        store.lesson = begin(store)
    _copy(store, store.lesson, "rows%d" % label, store.counts[label] > 0)
    store.kept.append(label)


def undo(store: "Store") -> bool:
    """Not past a change by `deploy`, which may have brought another rank, or another model's rows."""
    store.lesson = latest = deployed = 0
    for number, name, _ in _copies(store):
        if name == "adapter":
            latest = max(latest, number)
        elif name == "deploy":
            deployed = max(deployed, number)
    if latest <= deployed:
        return False

    def lines() -> "Iterable[str]":
        for number, name, length in _copies(store):
            if number == latest:
                copy, path = _path(store, number, name), store.folder + "/" + name
                yield copy + (" " if length else "\n") + path

    _commit(store, lines())
    return True


def reset(store: "Store", adapter: "Iterable[Buffer]") -> None:
    number = begin(store)
    labels = [label for label, count in enumerate(store.counts) if count]
    for label in labels:
        _copy(store, number, "rows%d" % label, True)
    replace(store.folder + "/next", adapter)
    _commit(store, ["%s/next %s/adapter" % (store.folder, store.folder)] + list(map(store.path, labels)))
