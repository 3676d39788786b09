"""A CSV file or a workbook as numbered rows of text, from its header on."""

import contextlib
import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from espflock.data.files import chosen_files, numbered_lines
from espflock.data.text import clean
from espflock.errors import UserError

Row = tuple[int, list[str]]  # counted from 1

MAX_COLUMNS = 2000
MAX_WORKBOOK_BYTES = 50_000_000  # unpacked; about a million cells
_MAX_WORKBOOK_CELLS = 10_000_000  # with the empty ones, which take no room in the file

_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat", ".gz", ".xlsx", ".xlsm", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # rows
_LONGEST_HEADER = 100_000  # characters
_SAVE_AS = 'Save it as "CSV UTF-8" or as .xlsx.'
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")
_NO_WIDTH = re.compile("[\u200b\u2060]")


def table_files(path: Path) -> list[Path]:
    files = chosen_files(path, lambda file: file.suffix.lower() in _SUFFIXES)
    if not files:
        raise UserError(f"{path} holds no table.\nGive a .csv or .xlsx file, or a folder of them.")
    return files


def tidy(cell: str) -> str:
    """As it looks in a spreadsheet."""
    return " ".join(clean(_NO_WIDTH.sub("", cell)).split())


def column_name(cell: str) -> str:
    """numpy writes a `#` before its header."""
    return re.sub(r"^# ?(?=.)", "", tidy(cell))


def name_key(name: str) -> str:
    """The same for `AX mean` and `ax_mean`."""
    return column_name(name).casefold().replace(" ", "_")


def read_grid(path: Path, names: Collection[str]) -> tuple[str | None, Iterator[Row]]:
    """The delimiter, or None for a workbook, and the rows. The header has the most of `names`."""
    keys = set(map(name_key, names))
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return None, _workbook_rows(path, keys)
    lines = numbered_lines(path, _SAVE_AS, packed=path.suffix.lower() == ".gz")
    head = list(itertools.islice((line for line in lines if line[1].strip()), _HEADER_WITHIN))
    splits = {
        delimiter: [(n, next(_reader([line[:_LONGEST_HEADER]], delimiter))) for n, line in head]
        for delimiter in _DELIMITERS
    }
    delimiter = max(splits, key=lambda each: max((_fit(row, keys) for row in splits[each]), default=(0, 0)))
    first = _header(path, splits[delimiter], keys)
    return delimiter, _csv_rows(path, itertools.chain(head[first:], lines), delimiter)


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _fit(row: Row, keys: set[str]) -> tuple[int, int]:
    cells = row[1][: MAX_COLUMNS + 1]
    words = [cell for cell in cells if cell.strip() and not _NUMBER.fullmatch(cell)]
    return len(keys.intersection(map(name_key, cells))), len(words)


def _header(path: Path, head: list[Row], keys: set[str]) -> int:
    """Its place in `head`. What is above it is a title, unless it looks like data."""
    if not head:
        raise UserError(f"{path} is empty.\nGive a table whose first row names its columns.")
    first = max(range(len(head)), key=lambda place: _fit(head[place], keys))
    number, header = head[first]
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{path} is over the limit of {MAX_COLUMNS:,} columns.\nGive a part of it.")
    if all(_NUMBER.fullmatch(cell) for cell in header if cell.strip()):
        raise UserError(f"{path}, row {number}: no row names the columns.\nAdd one above the data.")
    for above, cells in head[:first]:
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if len(cells) == len(header) and 2 * numbers > len(cells):
            raise UserError(
                f"{path}, row {above}: this looks like data, but the columns are named in row {number}.\n"
                "Put the names of the columns first."
            )
    return first


def _csv_rows(path: Path, lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    numbers: list[int] = []  # of the lines in this row

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line
        numbers.append(0)  # a row still being read by now has an open quote

    unclosed = "a cell's double quote is never closed, or a cell is far too long.\nMend the cell."
    try:
        for cells in _reader(texts(), delimiter):
            if not numbers[-1]:
                raise csv.Error
            yield numbers[0], cells
            numbers.clear()
    except csv.Error:
        raise UserError(f"{path}, row {numbers[0]}: {unclosed}") from None


def _workbook_rows(path: Path, keys: set[str]) -> Iterator[Row]:
    sheets = _sheets(path)
    fits = {
        name: max(_fit(row, keys) for row in rows[:_HEADER_WITHIN]) for name, rows in sheets.items() if rows
    }
    best = [name for name, fit in fits.items() if fit[0] == max(fits.values())[0]]
    if len(best) > 1 and fits[best[0]][0]:
        raise UserError(
            f"{path} has such a table on more than one sheet: {', '.join(best)}.\n"
            "Save the sheets that you mean as files of their own, and give one of them or their folder."
        )
    rows = sheets[best[0]] if best else []
    rows = rows[_header(path, rows[:_HEADER_WITHIN], keys) :]
    width = len(rows[0][1])
    return ((number, (cells + [""] * width)[:width]) for number, cells in rows)


def _sheets(path: Path) -> dict[str, list[Row]]:
    """The visible ones. A formula gives its saved result, or its own text where it has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise _too_large(path)
        cells = _cells(path, results=False)
        if any(text.startswith("=") for row in cells.values() for text in row):
            for place, row in _cells(path, results=True).items():
                results = itertools.zip_longest(row, cells[place], fillvalue="")
                cells[place] = [result or text for result, text in results]
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise UserError(f"{path} is damaged, has a password, or is no Excel workbook.\n{_SAVE_AS}") from error
    sheets: dict[str, list[Row]] = {}
    for (name, number), row in cells.items():
        sheets.setdefault(name, []).append((number, row))
    return sheets


def _cells(path: Path, results: bool) -> dict[tuple[str, int], list[str]]:
    import openpyxl  # type: ignore[import-untyped]

    cells, count = {}, 0
    with (
        warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=results)) as workbook,
    ):
        for sheet in (each for each in workbook.worksheets if each.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs state them wrongly
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                if (count := count + len(values) + 1) > _MAX_WORKBOOK_CELLS:
                    raise _too_large(path)
                row = list(map(_text, values))
                while row and not row[-1].strip():
                    row.pop()
                if row:
                    cells[sheet.title, number] = row
    return cells


def _text(value: Any) -> str:
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} is over the limit for workbooks: {MAX_WORKBOOK_BYTES // 10**6} MB when unpacked, "
        'or about a million cells.\nSave it as "CSV UTF-8".'
    )
