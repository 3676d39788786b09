"""What a deployed classifier has learned, as files on its board. Rows are copied there, and never read.

`flock.history` keeps the earlier states, and finishes a journal that a power cut has interrupted.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from espflock.devices.flashing.filesystem import Filesystem, Listing
from espflock.errors import UserError

LEARNED = "/espflock/learned/"
JOURNAL = LEARNED + "journal"
ADAPTER = "adapter"
FRACTION_BITS = 24  # of a conversion's gains and biases

_NEXT = LEARNED + "next"
_MAGIC = "FLJ1"
_HEADER_BYTES = 8
_ROWS = re.compile("rows([0-9]+)")
_PAST = re.compile("past/([0-9]+)-(.+)")

# The spaces keep the host waiting.
_HELPERS = f"""
import struct
def given(path):
    with open(path, 'rb') as file:
        return struct.unpack('<4sI', file.read({_HEADER_BYTES}))[1]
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
            int(found[1]): (self._sizes[path] - _HEADER_BYTES) // self._row_bytes
            for name, path in state.items()
            if (found := _ROWS.fullmatch(name))
        }

    def given(self, state: Mapping[str, str] | None = None) -> dict[int, int]:
        """By class, with the rows that newer ones have displaced."""
        state = self.now if state is None else state
        paths = {label: state[f"rows{label}"] for label in self.counts(state)}
        counts = self._board.evaluate(_HELPERS, f"[given(path) for path in {list(paths.values())!a}]")
        return dict(zip(paths, counts, strict=True))

    def change(self, files: Mapping[str, bytes | str | None]) -> Changes:
        """Gives files, by name, new contents or those of a path. `undo` on the board takes it back."""
        changes: dict[str, bytes | Made | None] = {}
        if ADAPTER in self.now:
            number = 1 + max((number for number, _ in self._copies), default=0)
            for name in sorted({*files, ADAPTER}):
                earlier = self._copy(self.now[name]) if name in self.now else b""
                changes[f"{self.folder}past/{number}-{name}"] = earlier
        for name, contents in files.items():
            changes[self.folder + name] = self._copy(contents) if isinstance(contents, str) else contents
        return changes

    def change_to(self, state: Mapping[str, str]) -> Changes:
        names = self.now.keys() | state.keys()
        return self.change({name: state.get(name) for name in names if state.get(name) != self.now.get(name)})

    def move_from(self, other: "Learned", labels: Mapping[int, int], terms: Terms, room: int) -> Changes:
        """Its rows of those classes follow ours of the classes that they map to. Neither keeps its past."""
        changes: dict[str, bytes | Made | None] = {}
        ours, theirs = self.counts(self.now), other.counts(other.now)
        our_given, their_given = self.given(), other.given()
        for old, new in labels.items():
            source, path = other.now[f"rows{old}"], f"{self.folder}rows{new}"
            moved = min(theirs[old], room)
            kept = min(ours.get(new, 0), room - moved)
            header = b"FLL\x01" + (our_given.get(new, 0) + their_given[old]).to_bytes(4, "little")
            code = f"out.write({header!r})"
            if kept:
                code += f"; copy({path!a}, out, {self._sizes[path] - kept * self._row_bytes})"
            start = self._sizes[source] - moved * other._row_bytes
            code += f"; convert({source!a}, out, {start}, {other._row_bytes}, {tuple(terms)})"
            changes |= {path: Made(code, _HEADER_BYTES + (kept + moved) * self._row_bytes), source: None}
        return changes | dict.fromkeys([*self._copies.values(), *other._copies.values()])

    def _copy(self, path: str) -> Made:
        return Made(f"copy({path!a}, out)", self._sizes[path])


def sizes_of(changes: Changes) -> list[int]:
    return [each.size if isinstance(each, Made) else len(each) for each in changes.values() if each]


def discard_unused(board: Filesystem, paths: Collection[str]) -> None:
    """What `stage` left for an update that never came."""
    for path in paths:
        if path.startswith(_NEXT):
            board.remove(path)


def stage(board: Filesystem, changes: Changes) -> bytes:
    """Makes the new files under other names. Gives the journal that puts them in place."""
    lines = [_MAGIC]
    for number, (path, contents) in enumerate(changes.items()):
        staged = f"{_NEXT}{number}"
        if isinstance(contents, Made):
            board.evaluate(f"{_HELPERS}with open({staged!a}, 'wb') as out:\n {contents.code}", "None")
        elif contents is not None:
            board.write(staged, contents)
        lines.append(path if contents is None else f"{staged} {path}")
    return "".join(line + "\n" for line in lines).encode()


def finish(board: Filesystem, journal: bytes) -> None:
    magic, *lines = journal.decode().splitlines()
    if magic != _MAGIC:
        raise UserError("A later espflock began an update of this board. Upgrade espflock.")
    for paths in map(str.split, lines):
        if len(paths) > 1:
            board.rename(*paths)
        else:
            board.remove(*paths)
    board.remove(JOURNAL)
