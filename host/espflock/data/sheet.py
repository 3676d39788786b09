"""The table of one file or of one sheet, by column. A message about a cell names its row and its column."""

import contextlib
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espflock.data import workbooks
from espflock.data.files import MAX_TEXT_BYTES, chosen_files, numbered_lines
from espflock.data.grids import SAVE_AS, Row, column_name, count_numbers, csv_grid, name_key, tidy
from espflock.data.labels import prefix
from espflock.data.notes import Notes, listed, quoted, rows_text
from espflock.errors import UserError

MAX_ROWS = 2_000_000
SEPARATOR = "\0"  # between the cells of a column, which is kept as one text; no table holds it

_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat", ".gz", ".xls", ".ods", *workbooks.SUFFIXES)
_CELLS_AT_ONCE = 100_000
_SAMPLED = 1000
_COMMENT = re.compile(r"#(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")  # those are a spreadsheet's errors
_LARGEST = 1e30  # leaves a board's single precision room to scale it

_PLAIN = re.compile(r"[-+0-9eE \0.]*")
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_OTHER = {".": ",", ",": "."}
# Where the mark cannot be one that sets off thousands.
_DECIMAL = {
    mark: re.compile(
        rf"[{mark}](?:(?![0-9]{{3}}(?![0-9eE]))|(?<![1-9].)(?<![0-9]0.)"
        rf"|(?<=[0-9]{{4}}.)|(?<=[{other} '][0-9]{{3}}.))"
    )
    for mark, other in _OTHER.items()
}
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?([0-9]*|[1-9][0-9]{{0,2}}([{other} '][0-9]{{3}})+)([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}


class MissingColumnError(UserError):
    pass


class Sheet:
    """Beside its own columns it has `file`, `prefix`, `folder` and `sheet`, with those names in every row."""

    def __init__(
        self, path: Path, title: str | None, delimiter: str | None, rows: Iterator[Row], notes: Notes
    ) -> None:
        """A workbook's sheet has a `title`, and a text file a `delimiter`. Only the header is read so far."""
        self.source = workbooks.sheet_text(path, title) if title else str(path)
        self._delimiter, self._rows, self._notes = delimiter, rows, notes
        self._header_row, self._header = next(rows)
        while delimiter and self._header and not column_name(self._header[-1]):
            self._header.pop()
        self.names = list(map(column_name, self._header))
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            self._places.setdefault(name_key(name), []).append(place)
        stem, folder = Path(re.sub(r"(?i)\.gz$", "", path.name)).stem, path.absolute().parent.name
        self._origin = {"file": stem, "prefix": prefix(stem), "folder": folder, "sheet": title or stem}
        self._row_numbers = array("I")
        self.mark = "."  # the decimal one, once `numbers` has seen it
        self.restarts: list[int] = []  # rows that follow a repeated header, as in files joined end to end

    def read(self, expected: Collection[str], most_rows: int) -> None:
        """Stops at one row more than `most_rows`."""
        # A file that is no such table at all should not be faulted for the length of a row.
        if not self.names or not any(map(self.has, expected)):
            raise self._missing(list(expected))
        comments: list[int] = []
        parts, data = [], itertools.islice(self._data(comments), most_rows + 1)
        while chunk := list(itertools.islice(data, _CELLS_AT_ONCE // len(self.names))):
            parts.append([SEPARATOR.join(cells) for cells in zip(*chunk, strict=True)])
        # A column is one text, since a string a cell would take ten times the file's size.
        self.columns = [SEPARATOR.join(each) for each in zip(*parts, strict=True)] or [""] * len(self.names)
        self.size = sum(map(len, self.columns))
        if len(self) <= most_rows and (comments := sorted(comments + self._remove_commented_rows())):
            self._notes.add("Left out as comments, for their `#`", f"{self.source}, {rows_text(comments)}")

    def __len__(self) -> int:
        return len(self._row_numbers)

    def _data(self, comments: list[int]) -> Iterator[list[str]]:
        header, width = self._header, len(self._header)
        for number, cells in self._rows:
            if not (text := "".join(cells)).strip(" \t\xa0\x1a"):
                continue
            if "\n" in text and self._delimiter:
                self._check_quotes(number, cells, self._delimiter)
            if cells[:width] == header:
                self.restarts.append(len(self))
                continue
            if ";" in cells[-1] and self._delimiter and cells[-1].rstrip().endswith(";"):
                cells[-1] = cells[-1].rstrip()[:-1]
                self._notes.add("A `;` that ends a line is left out", self.source)
            if len(cells) != width:
                if _COMMENT.match(cells[0]):
                    comments.append(number)
                    continue
                cells = self._fitted(number, cells)
            self._row_numbers.append(number)
            yield cells

    def _check_quotes(self, number: int, cells: list[str], delimiter: str) -> None:
        """Two stray quotes, such as ditto marks, make one cell of the rows between them."""
        for cell in cells:
            inner = cell.replace("\n", delimiter).split(delimiter)
            if "\n" in cell and len(inner) > len(self.names) and count_numbers(inner) >= count_numbers(cells):
                raise UserError(
                    f"{self.source}, row {number}: a double quote opens a cell that takes in the next row.\n"
                    "Remove the quote."
                )

    def _remove_commented_rows(self) -> list[int]:
        """Those with a cell for each column. If every row begins with `#`, it is a part of their names."""
        if "#" not in self.columns[0]:
            return []
        firsts = self.columns[0].split(SEPARATOR)
        kept = np.array([not _COMMENT.match(cell) for cell in firsts])
        if not kept.any():
            return []
        plain = {name_key(cell) for cell in set(itertools.compress(firsts, kept))}
        if 2 * count_numbers(plain) <= len(plain):
            for cell, count in Counter(itertools.compress(firsts, ~kept)).items():
                if count > 1 and not re.match(r"#+(\s|$)", cell) and name_key(cell.lstrip("#")) not in plain:
                    raise self.fault(
                        firsts.index(cell),
                        self.names[0],
                        f"{quoted(cell)} may be a name, or begin a comment.\n"
                        "For a comment, put a space after the `#`. For a name, put another column first.",
                    )
        comments = list(itertools.compress(self._row_numbers, ~kept))
        self._row_numbers = array("I", itertools.compress(self._row_numbers, kept))
        self.restarts = np.append(0, kept.cumsum())[self.restarts].tolist()
        self.columns = [
            SEPARATOR.join(itertools.compress(column.split(SEPARATOR), kept)) for column in self.columns
        ]
        return comments

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        width = len(self.names)
        if len(cells) < width:
            raise UserError(
                f"{self.source}, row {number}, column {quoted(self.names[len(cells)])}: "
                f"the row ends before it, with {len(cells)} of {width} cells.\nComplete it, or remove it."
            )
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{self.source}, row {number}: the row has {len(cells)} cells, and the header names {width} "
                "columns.\nName each column, and put a cell in double quotes if it holds the separator."
            )
        return cells[:width]

    def has(self, name: str) -> bool:
        return name_key(name) in self._places or name_key(name) in self._origin

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if not self.has(name)]:
            raise self._missing(absent)

    def _missing(self, names: list[str]) -> UserError:
        return MissingColumnError(
            f"{self.source}, row {self._header_row}: no column is named {listed(names)}.\n"
            f"The columns are {listed(self.names)}. Rename or add one, or check the options."
        )

    def place(self, name: str) -> int | None:
        """Of a column. None for one that only stands for a name such as the file's."""
        self.require([name])
        places = self._places.get(name_key(name), [])
        places = [place for place in places if self.names[place] == name] or places
        if len(places) > 1:
            raise UserError(
                f"{self.source}, row {self._header_row}: two columns are named {quoted(name)}.\nRename one."
            )
        return places[0] if places else None

    def others(self, names: Iterable[str]) -> list[int]:
        """The places of all other columns."""
        taken = set(map(self.place, names))
        return [place for place in range(len(self.names)) if place not in taken]

    def is_empty(self, place: int) -> bool:
        return not self.columns[place].strip(SEPARATOR + " ")

    def column_text(self, place: int) -> str:
        """Its name, or else where it is."""
        return quoted(self.names[place]) if self.names[place] else f"column {place + 1} of {self.source}"

    def _named(self, name: str) -> str:
        if (place := self.place(name)) is not None:
            return self.columns[place]
        return SEPARATOR.join([self._origin[name_key(name)]] * len(self))

    def first_text(self, name: str) -> str | None:
        """A cell of a column that begins with no numbers, or else None."""
        first = self._named(name).lstrip(SEPARATOR + " ").split(SEPARATOR, _SAMPLED)[:_SAMPLED]
        is_text = all(np.isnan(parse_numbers(SEPARATOR.join(first), mark)).all() for mark in ".,")
        return first[0] if is_text and first[0] else None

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
        mark = decimal_mark(columns, self._delimiter)
        self.mark = mark or "."
        values = np.column_stack([parse_numbers(column, self.mark) for column in columns])
        wrong = ~(np.abs(values) <= _LARGEST)
        if mark is None:
            wrong |= values != np.column_stack([parse_numbers(column, ",") for column in columns])
        if wrong.any():
            row, place = map(int, np.argwhere(wrong)[0])
            cell = columns[place].split(SEPARATOR)[row].strip()
            raise self.fault(row, names[place], _number_fault(cell, mark))
        return values

    def row_text(self, row: int) -> str:
        return f"{self.source}, row {self._row_numbers[row]}"

    def fault(self, row: int, name: str, text: str) -> UserError:
        return UserError(f"{self.row_text(row)}, column {quoted(name)}: {text}")


def read_sheets(path: Path, expected: Collection[str], notes: Notes) -> list[Sheet]:
    """Of a file, or of each table in a folder. The header is the row with the most of `expected`."""
    sheets, rows, size = [], 0, 0
    for file in _table_files(path, notes):
        for sheet in _opened(file, expected, notes):
            sheet.read(expected, MAX_ROWS - rows)
            rows, size = rows + len(sheet), size + sheet.size
            if rows > MAX_ROWS or size > MAX_TEXT_BYTES:
                limit = f"{MAX_ROWS:,} rows or {MAX_TEXT_BYTES // 10**6} MB"
                raise UserError(f"{path} is over the limit of {limit}.\nGive a part of it.")
            if len(sheet):
                sheets.append(sheet)
            else:
                notes.add("Tables with no rows are left out", sheet.source)
    if not rows:
        raise UserError(f"{path} has a header and no rows.\nGive a table with data.")
    return sheets


def _table_files(path: Path, notes: Notes) -> list[Path]:
    left_out = "Files that are not named like tables are left out"
    if not (files := chosen_files(path, lambda file: file.suffix.lower() in _SUFFIXES, notes, left_out)):
        raise UserError(f"{path} holds no table.\nGive a .csv or .xlsx file, or a folder of them.")
    return files


def _opened(path: Path, expected: Collection[str], notes: Notes) -> list[Sheet]:
    if path.suffix.lower() not in workbooks.SUFFIXES:
        lines = numbered_lines(path, SAVE_AS, packed=path.suffix.lower() == ".gz")
        return [Sheet(path, None, *csv_grid(path, lines, expected, notes), notes)]
    tables = workbooks.read_workbook(path, expected, notes)
    return [Sheet(path, title, None, rows, notes) for title, rows in tables.items()]


def decimal_mark(columns: Iterable[str], delimiter: str | None) -> str | None:
    """The one that most cells prove. None if that matters and cells such as `1,234` are all there is."""
    text = SEPARATOR.join(columns)
    present = [mark for mark in _OTHER if mark in text]
    if len(present) > 1:
        proofs = {mark: len(_DECIMAL[mark].findall(text)) for mark in present}
        return max(present, key=proofs.__getitem__) if any(proofs.values()) else None
    usual = "," if delimiter == ";" else "."
    if present in ([], [usual]):
        return usual
    return present[0] if _DECIMAL[present[0]].search(text) else None


def parse_numbers(column: str, mark: str) -> NDArray[np.float64]:
    """As spreadsheets write them, with a decimal point or a decimal comma. NaN where a cell is no number."""
    if mark == "." or "." not in column:
        plain = column.replace(mark, ".")
        if _PLAIN.fullmatch(plain):
            with contextlib.suppress(ValueError):
                return np.array(plain.split(SEPARATOR), np.float64)
    return np.array([_number(cell.strip(), mark) for cell in column.translate(_SIGNS).split(SEPARATOR)])


def _number(cell: str, mark: str) -> float:
    if _WRITTEN[mark].fullmatch(cell):
        with contextlib.suppress(ValueError):
            return float(re.sub(f"[{_OTHER[mark]} ']", "", cell).replace(mark, "."))
    return np.nan


def _number_fault(cell: str, mark: str | None) -> str:
    point, comma = (float(parse_numbers(cell, each)[0]) for each in ".,")
    if np.isnan(point) and np.isnan(comma):
        cause = f"{quoted(cell)} is not a number" if cell else "the value is missing"
        return f"{cause}.\nWrite a plain number there, or remove the row."
    if np.fmin(abs(point), abs(comma)) > _LARGEST:
        return f"{quoted(cell)} is beyond {_LARGEST:g}.\nMend the value, or remove the row."
    if mark is None:
        return (
            f"{quoted(cell)} may have a decimal mark or a thousands separator, and no cell tells which.\n"
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    usual = "point" if mark == "." else "comma"
    return f"{quoted(cell)} is not written with the decimal {usual} of the other cells.\nWrite all alike."
