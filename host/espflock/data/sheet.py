"""One file's table, by column. A message about a cell names its row and its column."""

import itertools
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espflock.data import numbers
from espflock.data.files import MAX_TEXT_BYTES
from espflock.data.grids import Row, column_name, name_key, read_grid, table_files, tidy
from espflock.data.numbers import SEPARATOR
from espflock.errors import UserError

MAX_ROWS = 2_000_000

_CELLS_AT_ONCE = 100_000
_SAMPLED = 1000
_LISTED = 12
_QUOTED = 40  # characters


class MissingColumnError(UserError):
    pass


class Sheet:
    """Beside its own columns it has `file` and `folder`, which hold those names in every row."""

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        self.path = path
        self._delimiter, rows = read_grid(path, expected)
        self._header_row, header = next(rows)
        while header and not tidy(header[-1]):
            header.pop()
        self.names = list(map(column_name, header))
        self._keys = list(map(name_key, self.names))
        self._row_numbers = array("I")
        self.restarts: list[int] = []  # rows that follow a repeated header, as in files joined end to end
        self._check_any(expected)
        parts, data = [], self._data(rows, header)
        while chunk := list(itertools.islice(data, _CELLS_AT_ONCE // len(header))):
            parts.append([SEPARATOR.join(cells) for cells in zip(*chunk, strict=True)])
        # A column is one text, since a string a cell would take ten times the file's size.
        self._columns = [SEPARATOR.join(column) for column in zip(*parts, strict=True)] or [""] * len(header)
        self.size = sum(map(len, self._columns))

    def __len__(self) -> int:
        return len(self._row_numbers)

    def _check_any(self, expected: Collection[str]) -> None:
        """A file that is no such table at all should not be faulted for the length of a row."""
        if not self.names or not any(map(self.has, expected)):
            raise self._missing(list(expected))

    def _data(self, rows: Iterator[Row], header: list[str]) -> Iterator[list[str]]:
        width = len(header)
        for number, cells in rows:
            if not "".join(cells).strip(" \t\xa0\x1a"):
                continue
            if len(cells) != width:
                if cells[0].startswith("#"):
                    continue
                cells = self._fitted(number, cells)
            if cells == header:
                self.restarts.append(len(self))
                continue
            self._row_numbers.append(number)
            if len(self._row_numbers) > MAX_ROWS:
                raise _too_large(self.path)
            yield cells

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        width = len(self.names)
        if len(cells) < width:
            raise UserError(
                f"{self.path}, row {number}, column {quoted(self.names[len(cells)])}: "
                f"the row ends before it, with {len(cells)} of {width} cells.\nComplete it, or remove it."
            )
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{self.path}, row {number}: the row has {len(cells)} cells, and the header names {width} "
                "columns.\nName each column, and put a cell in double quotes if it holds the separator."
            )
        return cells[:width]

    def has(self, name: str) -> bool:
        return name_key(name) in (*self._keys, "file", "folder")

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if not self.has(name)]:
            raise self._missing(absent)

    def _missing(self, names: list[str]) -> UserError:
        return MissingColumnError(
            f"{self.path}, row {self._header_row}: no column is named {listed(names)}.\n"
            f"The columns are {listed(self.names)}. Rename or add one, or check the options."
        )

    def place(self, name: str) -> int | None:
        """Of a column. None for one that only stands for the file's or the folder's name."""
        self.require([name])
        places = [place for place, each in enumerate(self.names) if each == name] or [
            place for place, key in enumerate(self._keys) if key == name_key(name)
        ]
        if len(places) > 1:
            raise UserError(
                f"{self.path}, row {self._header_row}: two columns are named {quoted(name)}.\nRename one."
            )
        return places[0] if places else None

    def others(self, names: Iterable[str]) -> list[int]:
        """The places of all other columns."""
        taken = set(map(self.place, names))
        return [place for place in range(len(self.names)) if place not in taken]

    def column(self, place: int) -> str:
        return self._columns[place]

    def _named(self, name: str) -> str:
        if (place := self.place(name)) is not None:
            return self._columns[place]
        stem = Path(re.sub(r"(?i)\.gz$", "", self.path.name)).stem
        return SEPARATOR.join(
            [stem if name_key(name) == "file" else self.path.absolute().parent.name] * len(self)
        )

    def is_text(self, name: str) -> bool:
        """True if none of its first cells is a number."""
        first = SEPARATOR.join(self._named(name).split(SEPARATOR, _SAMPLED)[:_SAMPLED])
        return all(np.isnan(numbers.parse(first, mark)).all() for mark in ".,")

    def texts(self, name: str, kind: str) -> list[str]:
        cells = self._named(name).split(SEPARATOR)
        tidied = {cell: tidy(cell) for cell in set(cells)}
        texts = [tidied[cell] for cell in cells]
        if "" in texts:
            raise self.fault(texts.index(""), name, f"the {kind} is empty.\nFill it in, or remove the row.")
        return texts

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """(rows, names)."""
        self.require(names)
        columns = list(map(self._named, names))
        mark = numbers.decimal_mark(columns, self._delimiter)
        values = np.column_stack([numbers.parse(column, mark or ".") for column in columns])
        wrong = ~(np.abs(values) <= numbers.LARGEST)
        if mark is None:
            wrong |= values != np.column_stack([numbers.parse(column, ",") for column in columns])
        if wrong.any():
            row, place = map(int, np.argwhere(wrong)[0])
            cell = columns[place].split(SEPARATOR)[row].strip()
            raise self.fault(row, names[place], _number_fault(cell, mark))
        return values

    def fault(self, row: int, name: str, text: str) -> UserError:
        return UserError(f"{self.path}, row {self._row_numbers[row]}, column {quoted(name)}: {text}")


def read_sheets(path: Path, expected: Collection[str]) -> list[Sheet]:
    """Of a file, or of each table in a folder. The header is the row with the most of `expected`."""
    sheets, rows, size = [], 0, 0
    for file in table_files(path):
        sheets.append(Sheet(file, expected))
        rows, size = rows + len(sheets[-1]), size + sheets[-1].size
        if rows > MAX_ROWS or size > MAX_TEXT_BYTES:
            raise _too_large(path)
    if not rows:
        raise UserError(f"{path} has a header and no rows.\nGive a table with data.")
    return [sheet for sheet in sheets if len(sheet)]


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} is over the limit of {MAX_ROWS:,} rows or {MAX_TEXT_BYTES // 10**6} MB.\nGive a part of it."
    )


def _number_fault(cell: str, mark: str | None) -> str:
    point, comma = (float(numbers.parse(cell, each)[0]) for each in ".,")
    if np.isnan(point) and np.isnan(comma):
        cause = f"{quoted(cell)} is not a number" if cell else "the value is missing"
        return f"{cause}.\nWrite a plain number there, or remove the row."
    if np.fmin(abs(point), abs(comma)) > numbers.LARGEST:
        return f"{quoted(cell)} is beyond {numbers.LARGEST:g}.\nMend the value, or remove the row."
    if mark is None:
        return (
            f"{quoted(cell)} may have a decimal mark or a thousands separator, and no cell tells which.\n"
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    usual = "point" if mark == "." else "comma"
    return f"{quoted(cell)} is not written with the decimal {usual} of the other cells.\nWrite all alike."


def quoted(text: str) -> str:
    return f"`{text if len(text) <= _QUOTED else text[:_QUOTED] + '...'}`"


def listed(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _LISTED:,} more" if len(texts) > _LISTED else ""
    return ", ".join(map(quoted, texts[:_LISTED])) + more
