"""The tables of an Excel workbook, each as numbered rows of text from its header on."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from espflock.data.grids import HEADER_WITHIN, SAVE_AS, Row, check_width, find_header, fit, name_key
from espflock.data.notes import Notes, listed, quoted
from espflock.errors import UserError

SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_BYTES = 50_000_000  # unpacked; about a million cells
_MAX_CELLS = 10_000_000  # with the empty ones, which take no room in the file


def read_workbook(path: Path, names: Collection[str], notes: Notes) -> dict[str, Iterator[Row]]:
    """By sheet: the one with the most of `names`, and every other that has half of that one's columns."""
    keys = set(map(name_key, names))
    sheets = _sheets(path, notes)
    if not sheets:
        raise UserError(f"{path} is empty.\nGive a table whose first row names its columns.")
    headers = {
        title: set(map(name_key, max(rows[:HEADER_WITHIN], key=lambda row: fit(row, keys))[1])) - {""}
        for title, rows in sheets.items()
    }
    best = headers[max(sheets, key=lambda title: (len(keys & headers[title]), len(sheets[title])))]
    tables = [title for title in sheets if 2 * len(best & headers[title]) >= len(best)]
    if len(tables) > 1:
        notes.add("Several sheets are read as one table", f"{path}, {listed(tables)}")
    if others := [title for title in sheets if title not in tables]:
        notes.add("Sheets with other columns are left out", f"{path}, {listed(others)}")
    return {title: _table(sheet_text(path, title), sheets[title], keys, notes) for title in tables}


def sheet_text(path: Path, title: str) -> str:
    return f"{path}, sheet {quoted(title)}"


def _table(source: str, rows: list[Row], keys: set[str], notes: Notes) -> Iterator[Row]:
    rows = rows[find_header(source, rows[:HEADER_WITHIN], keys, notes) :]
    width = max(len(cells) for _, cells in rows)
    return ((number, cells + [""] * (width - len(cells))) for number, cells in rows)


def _sheets(path: Path, notes: Notes) -> dict[str, list[Row]]:
    """The visible ones. A formula gives its saved result, or its own text where it has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise _too_large(path)
        cells = _cells(path, notes, results=False)
        if any(text.startswith("=") for row in cells.values() for text in row):
            for place, row in _cells(path, notes, results=True).items():
                results = itertools.zip_longest(row, cells[place], fillvalue="")
                cells[place] = [result or text for result, text in results]
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise UserError(f"{path} is damaged, has a password, or is no Excel workbook.\n{SAVE_AS}") from error
    sheets: dict[str, list[Row]] = {}
    for (name, number), row in cells.items():
        sheets.setdefault(name, []).append((number, row))
    return sheets


def _cells(path: Path, notes: Notes, results: bool) -> dict[tuple[str, int], list[str]]:
    import openpyxl  # type: ignore[import-untyped]

    cells, count = {}, 0
    with (
        warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=results)) as workbook,
    ):
        for sheet in workbook.worksheets:
            if sheet.sheet_state != "visible":
                notes.add("Hidden sheets are left out", sheet_text(path, sheet.title))
                continue
            sheet.reset_dimensions()  # some programs state them wrongly
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                if (count := count + len(values) + 1) > _MAX_CELLS:
                    raise _too_large(path)
                row = list(map(_text, values))
                while row and not row[-1].strip():
                    row.pop()
                if row:
                    check_width(str(path), row)
                    cells[sheet.title, number] = row
    return cells


def _text(value: Any) -> str:
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} is over the limit for workbooks: {MAX_WORKBOOK_BYTES // 10**6} MB when unpacked, "
        'or about a million cells.\nSave it as "CSV UTF-8".'
    )
