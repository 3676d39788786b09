"""Going back on what a deployed classifier has learned. It is borrowed.

Before a change first replaces a file, a copy goes into the folder `past`, under the change's number.
Several files change at once through a journal, which is carried out again after a power cut.
"""

import os

from flock.deployed.learned import Learned, pieces_of, replace
from flockcore import const
from flockcore.learned import BLOCK, JOURNAL, JOURNAL_MAGIC, MOST_BLOCKS

if False:
    from collections.abc import Iterable

    from flockcore.formats import Buffer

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
    if _unless(_ENOENT, os.stat, JOURNAL):
        with open(JOURNAL, "rb") as file:
            if file.readline() != JOURNAL_MAGIC:
                raise ValueError("a later espflock wrote " + JOURNAL)
            for line in file:
                paths = line.decode().split()
                _unless(_ENOENT, os.rename if len(paths) > 1 else os.remove, *paths)
        os.remove(JOURNAL)


def _commit(learned: Learned, lines: "Iterable[str]") -> None:
    def pieces() -> "Iterable[Buffer]":
        yield JOURNAL_MAGIC
        for line in lines:
            yield line + "\n"

    learned.close()
    learned.changes += 1  # so that each model finishes it and reads the files again
    replace(JOURNAL, pieces())
    finish()


def _copies(learned: Learned) -> "Iterable[tuple[int, str, int]]":
    """The change's number, the file's name, and the size, which is 0 if there was no such file."""
    _unless(_EEXIST, os.mkdir, learned.folder + "/past")
    for entry in os.ilistdir(learned.folder + "/past"):
        if "-" in entry[0]:
            number, name = entry[0].split("-")
            yield int(number), name, entry[-1]


def _path(learned: Learned, number: int, name: str) -> str:
    return "%s/past/%d-%s" % (learned.folder, number, name)


def _copy(learned: Learned, number: int, name: str, exists: bool) -> None:
    replace(_path(learned, number, name), pieces_of(learned.folder + "/" + name, 0) if exists else ())


def begin(learned: Learned) -> int:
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


def keep(learned: Learned, label: int) -> None:
    """Before a lesson's first row of that class."""
    if not learned.lesson:
        learned.kept = []
        learned.lesson = begin(learned)
    _copy(learned, learned.lesson, "rows%d" % label, learned.counts[label] > 0)
    learned.kept.append(label)


def undo(learned: Learned) -> bool:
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


def reset(learned: Learned, adapter: "Iterable[Buffer]") -> None:
    number = begin(learned)
    labels = [label for label, count in enumerate(learned.counts) if count]
    for label in labels:
        _copy(learned, number, "rows%d" % label, True)
    staged = learned.folder + "/next"
    replace(staged, adapter)
    _commit(learned, [staged + " " + learned.adapter_path] + list(map(learned.path, labels)))
