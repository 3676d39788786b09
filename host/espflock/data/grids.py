"""A table of text as numbered rows of cells, from its header on."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from espflock.data.notes import Notes, rows_text
from espflock.data.text import clean
from espflock.errors import UserError

Row = tuple[int, list[str]]  # counted from 1

MAX_COLUMNS = 2000
HEADER_WITHIN = 100  # rows
SAVE_AS = 'Save it as "CSV UTF-8" or as .xlsx.'

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x01"  # in a lone column of prose, a comma is only a comma
_LONGEST_HEADER = 100_000  # characters
_LONGEST_NAME = 1000
_MOST_NUMERIC_TITLES = 4  # rows, such as a logger's calibration
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")
_ONLY_NUMBERS = re.compile(r"([\s,;|]|[-+]?\.?\d[\d.]*+([eE][-+]?\d++)?(?![-+]))*+")
_NO_WIDTH = re.compile("[\u200b\u2060]")
_SEPARATOR_LINE = re.compile(r'"?sep=.?"?\s*', re.I)  # which tells Excel the delimiter


def tidy(cell: str) -> str:
    """As it looks in a spreadsheet."""
    return " ".join(clean(_NO_WIDTH.sub("", cell)).split())


def column_name(cell: str) -> str:
    """numpy writes a `#` before its header, and some loggers end every line with `;`."""
    return re.sub(r"^# ?(?=.)| ?;$", "", tidy(cell))


def name_key(name: str) -> str:
    """The same for `AX mean` and `ax_mean`."""
    return column_name(name).casefold().replace(" ", "_")


def count_numbers(cells: Iterable[str]) -> int:
    return sum(map(bool, map(_NUMBER.fullmatch, cells)))


def csv_grid(
    path: Path, lines: Iterator[tuple[int, str]], names: Collection[str], notes: Notes, prose: bool = False
) -> tuple[str, Iterator[Row]]:
    """The delimiter and the rows. The header has the most of `names`.

    Cells of `prose` keep their spaces and may hold any word, so its header is the first line to fit.
    """
    keys = set(map(name_key, names))
    lines, again = itertools.tee(itertools.dropwhile(lambda line: not line[1].strip(), lines))
    head = [
        (number, line[:_LONGEST_HEADER])
        for number, line in itertools.islice(again, 10 * HEADER_WITHIN)
        if line.strip() and not _SEPARATOR_LINE.fullmatch(line)
    ][:HEADER_WITHIN]
    splits = {each: [(n, next(_reader([line], each))) for n, line in head] for each in _DELIMITERS}
    if prose:
        named = (at for at in range(len(head)) if any(fit(rows[at], keys)[0] for rows in splits.values()))
        end = next(named, len(head)) + 1
        splits = {each: rows[:end] for each, rows in splits.items()}
    else:
        splits |= _split_at_spaces(head)
    delimiter = max(splits, key=lambda each: max((fit(row, keys) for row in splits[each]), default=(0, 0)))
    first, cells = splits[delimiter][find_header(str(path), splits[delimiter], keys, notes)]
    if prose and len(cells) == 1:
        delimiter = _NO_DELIMITER
    rows = _csv_rows(path, itertools.dropwhile(lambda line: line[0] < first, lines), delimiter, prose)
    header = next(rows)
    check_width(str(path), header[1])  # of the whole line
    return delimiter, itertools.chain([header], rows)


def _reader(lines: Iterable[str], delimiter: str, prose: bool = False) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (re.sub("^# +", "#", line.strip()) + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=not prose, strict=prose)


def _split_at_spaces(head: list[tuple[int, str]]) -> dict[str, list[Row]]:
    """Only where the rows are numbers with nothing else between them. A title stays in one piece."""
    rows = [(number, next(_reader([line], " "))) for number, line in head]
    last = next((cells for _, cells in reversed(rows) if not cells[0].startswith("#")), [])
    if (
        len(last) < 2
        or 2 * count_numbers(last) < len(last)
        or re.search(r"[\t|]|[,;] | [,;]", " ".join(last))
    ):
        return {}
    return {
        " ": [(number, cells if len(cells) == len(last) else [" ".join(cells)]) for number, cells in rows]
    }


def fit(row: Row, keys: set[str]) -> tuple[int, int]:
    """How much it looks like the header: the number of `keys` in it, and of cells that hold words."""
    cells = row[1][: MAX_COLUMNS + 1]
    words = list(itertools.filterfalse(_ONLY_NUMBERS.fullmatch, cells))
    names = {name_key(cell) for cell in set(words) if len(cell) <= _LONGEST_NAME}
    return len(keys & names.union(map(str.strip, cells))), len(words)


def find_header(source: str, head: list[Row], keys: set[str], notes: Notes) -> int:
    """Its place in `head`. What is above it is a title, unless it looks like data."""
    if not head:
        raise UserError(f"{source} is empty.\nGive a table whose first row names its columns.")
    first = max(range(len(head)), key=lambda place: fit(head[place], keys))
    number, header = head[first]
    check_width(source, header)
    if all(map(_ONLY_NUMBERS.fullmatch, header)):
        raise UserError(f"{source}, row {number}: no row names the columns.\nAdd one above the data.")
    data = [(above, len(cells)) for above, cells in head[:first] if 2 * count_numbers(cells) > len(cells)]
    for above, width in data:
        if width == len(header) or (width > 2 and len(data) > _MOST_NUMERIC_TITLES):
            raise UserError(
                f"{source}, row {above}: this looks like data, but the columns are named in row {number}.\n"
                "Put the names of the columns first."
            )
    if titles := [above for above, cells in head[:first] if "".join(cells).strip()]:
        notes.add("Left out as a title above the names of the columns", f"{source}, {rows_text(titles)}")
    return first


def check_width(source: str, cells: Collection[object]) -> None:
    if len(cells) > MAX_COLUMNS:
        raise UserError(f"{source} is over the limit of {MAX_COLUMNS:,} columns.\nGive a part of it.")


def _csv_rows(path: Path, lines: Iterator[tuple[int, str]], delimiter: str, prose: bool) -> Iterator[Row]:
    numbers: list[int] = []  # of the lines in this row

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line
        numbers.append(0)  # a row still being read by now has an open quote

    try:
        for cells in _reader(texts(), delimiter, prose):
            if not numbers[-1]:
                raise csv.Error
            yield numbers[0], cells
            numbers.clear()
    except csv.Error:
        raise UserError(
            f"{path}, row {numbers[0]}: a cell's double quote is never closed, text follows it, or a cell is "
            "far too long.\nPut the whole cell in double quotes, and double each quote in it."
        ) from None
