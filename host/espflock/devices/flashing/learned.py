"""What a deployed classifier has learned, as files on its board. Rows are copied there, and never read.

`flock.deployed.history` keeps the earlier states, and finishes a journal that a power cut has interrupted.
"""

import functools
import re
import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from espflock.devices.flashing.filesystem import Filesystem, Listing
from espflock.errors import UserError
from flockcore.learned import BLOCK, JOURNAL, JOURNAL_MAGIC, MOST_BLOCKS, ROWS_LAYOUT, ROWS_MAGIC

LEARNED = "/espflock/learned/"
ADAPTER = "adapter"
ABOUT = "about.json"  # what its rows mean, for a later model to take them over
FRACTION_BITS = 24  # of a conversion's gains and biases

_NEXT = LEARNED + "next"
_HEADER = struct.Struct(ROWS_LAYOUT)
_FROM_THE_PC = "deploy"  # an empty file among a change's copies
_ROWS = re.compile("rows([0-9]+)")
_PAST = re.compile("past/([0-9]+)-(.+)")

# The spaces keep the host waiting.
_HELPERS = f"""
import struct
def copy(path, out, start=0):
    with open(path, 'rb') as file:
        file.seek(start)
        while piece := file.read(512):
            out.write(piece)
def convert(path, out, start, size, terms):
    with open(path, 'rb') as file:
        file.seek(start)
        while row := file.read(size):
            print(end=' ')
            for at, gain, bias in terms:
                value = struct.unpack_from('<h', row, 2 * at)[0] * gain + bias >> {FRACTION_BITS}
                out.write(struct.pack('<h', max(-32767, min(value, 32767))))
"""


@dataclass(frozen=True)
class Made:
    """A file that the board makes from others: `code` writes it to `out`."""

    code: str
    size: int


Changes = Mapping[str, bytes | Made | None]  # by path; None removes the file
Terms = Sequence[tuple[int, int, int]]  # for each value of a new row: its place in the old, a gain and a bias


class Learned:
    """One model's folder. A state gives the path of each file by its name: `adapter`, `rows0` and so on."""

    def __init__(self, board: Filesystem, listing: Listing, folder: str, features: int) -> None:
        self._board, self._sizes, self._row_bytes = board, listing.files, 2 * features
        self.folder = folder + "/"
        self._given = functools.cache(lambda path: _given(board, path))
        names = [path.removeprefix(self.folder) for path in listing.files if path.startswith(self.folder)]
        self.now = {name: self.folder + name for name in names if name == ADAPTER or _ROWS.fullmatch(name)}
        self._copies = {
            (int(found[1]), found[2]): self.folder + name
            for name in names
            if (found := _PAST.fullmatch(name))
        }

    def earlier(self) -> list[dict[str, str]]:
        """The state before each change, the latest first."""
        states, state = [], self.now
        for number in sorted((number for number, name in self._copies if name == ADAPTER), reverse=True):
            state = state | {name: path for (at, name), path in self._copies.items() if at == number}
            state = {name: path for name, path in state.items() if self._sizes[path]}
            states.append(state)
        return states

    def adapter(self, state: Mapping[str, str]) -> bytes | None:
        return self._board.read(state[ADAPTER]) if ADAPTER in state else None

    def counts(self, state: Mapping[str, str]) -> dict[int, int]:
        """Rows by class."""
        return {
            int(found[1]): (self._sizes[path] - _HEADER.size) // self._row_bytes
            for name, path in state.items()
            if (found := _ROWS.fullmatch(name))
        }

    def given(self, state: Mapping[str, str] | None = None) -> dict[int, int]:
        """By class, with the rows that newer ones have displaced."""
        state = self.now if state is None else state
        return {label: self._given(state[f"rows{label}"]) for label in self.counts(state)}

    def change(self, files: Mapping[str, bytes | Made | None]) -> Changes:
        """Gives files, by name, new contents. Their copies join the past, and `undo` stops there."""
        changes: dict[str, bytes | Made | None] = {}
        if ADAPTER in self.now:
            changes |= dict.fromkeys(self._oldest_copies())
            start = f"{self.folder}past/{1 + max((number for number, _ in self._copies), default=0)}-"
            for name in sorted({*files, ADAPTER, _FROM_THE_PC}):
                changes[start + name] = self._copy(self.now[name]) if name in self.now else b""
        return changes | {self.folder + name: contents for name, contents in files.items()}

    def _oldest_copies(self) -> list[str]:
        """Those that are too many, as `flock.deployed.history` counts. The latest change's stay."""
        blocks, numbers = 0, sorted({number for number, _ in self._copies}, reverse=True)
        for number in numbers:
            sizes = (self._sizes[path] for (at, _), path in self._copies.items() if at == number)
            blocks += sum(-(-size // BLOCK) for size in sizes)
            if blocks > MOST_BLOCKS and number != numbers[0]:
                return [path for (at, _), path in sorted(self._copies.items()) if at <= number]
        return []

    def rows_of(self, state: Mapping[str, str]) -> dict[str, Made | None]:
        """The files that give it that state's rows."""
        names = (self.now.keys() | state.keys()) - {ADAPTER}
        differing = (name for name in names if state.get(name) != self.now.get(name))
        return {name: self._copy(state[name]) if name in state else None for name in differing}

    def rows_with(self, arriving: Sequence["Arrival"], room: int) -> dict[str, Made]:
        """The files in which other models' rows follow its own. A class keeps its latest `room`."""
        files = {}
        for label in {each.new for each in arriving}:
            parts = [Arrival(self, label, label, None)] * (f"rows{label}" in self.now)
            parts += [each for each in arriving if each.new == label]
            left, steps = room, []
            for source, old, _, terms in reversed(parts):
                path, count = source.now[f"rows{old}"], min(source.counts(source.now)[old], left)
                arguments = f"{path!a}, out, {source._sizes[path] - count * source._row_bytes}"
                converting = f"convert({arguments}, {source._row_bytes}, {terms and tuple(terms)})"
                steps.append(converting if terms else f"copy({arguments})")
                left -= count
            given = sum(each.source.given()[each.old] for each in parts)
            header = _HEADER.pack(ROWS_MAGIC, given)
            code = "; ".join([f"out.write({header!r})", *reversed(steps)])
            files[f"rows{label}"] = Made(code, _HEADER.size + (room - left) * self._row_bytes)
        return files

    def _copy(self, path: str) -> Made:
        return Made(f"copy({path!a}, out)", self._sizes[path])


class Arrival(NamedTuple):
    """A class's rows, on their way from another model's folder."""

    source: Learned
    old: int  # the class there
    new: int
    terms: Terms | None


def _given(board: Filesystem, path: str) -> int:
    return int.from_bytes(board.beginning(path, _HEADER.size)[len(ROWS_MAGIC) :], "little")


def marks(board: Filesystem) -> dict[str, int]:
    """They differ once the board has learned a row, or taken one back."""
    paths = board.listing().files
    rows = (path for path in paths if path.startswith(LEARNED) and _ROWS.fullmatch(path.rpartition("/")[2]))
    return {path: _given(board, path) for path in rows}


def sizes_of(changes: Changes) -> list[int]:
    return [each.size if isinstance(each, Made) else len(each) for each in changes.values() if each]


def discard_unused(board: Filesystem, paths: Collection[str]) -> None:
    """What `stage` left for an update that never came."""
    for path in paths:
        if path.startswith(_NEXT):
            board.remove(path)


def stage(board: Filesystem, changes: Changes) -> bytes:
    """Makes the new files under other names. Gives the journal that puts them in place."""
    lines = []
    for number, (path, contents) in enumerate(changes.items()):
        staged = f"{_NEXT}{number}"
        if isinstance(contents, Made):
            board.evaluate(f"{_HELPERS}with open({staged!a}, 'wb') as out:\n {contents.code}", "None")
        elif contents is not None:
            board.write(staged, contents)
        lines.append(path if contents is None else f"{staged} {path}")
    return JOURNAL_MAGIC + "".join(line + "\n" for line in lines).encode()


def finish(board: Filesystem, journal: bytes) -> None:
    if not journal.startswith(JOURNAL_MAGIC):
        raise UserError("A later espflock began an update of this board. Upgrade espflock.")
    for paths in map(str.split, journal.decode().splitlines()[1:]):
        if len(paths) > 1:
            board.rename(*paths)
        else:
            board.remove(*paths)
    board.remove(JOURNAL)
