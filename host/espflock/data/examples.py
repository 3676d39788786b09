"""A file or a folder into examples. What a file holds decides how it is read, more than its name."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from espflock.data.files import chosen_files, holds_text, numbered_lines
from espflock.data.grids import Row, csv_grid, name_key, tidy
from espflock.data.layouts import Columns, Turns, is_header, key_of, meaning_of, shown
from espflock.data.notes import Notes, listed, quoted
from espflock.data.records import json_records
from espflock.data.text import paragraphs
from espflock.errors import UserError

MAX_WEIGHT = 1_000_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_OPENING = re.compile(
    r"""\s*(\[\s*)?\{\s*(["'][^"'\n]*["']\s*:|\Z)|\s*\[\s*(\Z|"(\\.|[^"\\])*"\s*[,\]])"""
)
_RECORD = re.compile(r'\s*\{\s*"(text|prompt|completion|messages|conversations|instruction|question)"\s*:')
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html|\?xml|svg)\b", re.I)
_LFS_POINTER = "version https://git-lfs"
_OPENING = 2000  # characters
_HEADER_WITHIN = 20  # lines
_COLUMN_NAME = re.compile(r"(\w[\w.-]*)?")


@dataclass(frozen=True, slots=True)
class Example:
    file: Path
    line: int
    text: str  # what is learned
    prompt: str = ""
    is_bare: bool = False  # these three are as in `Content`
    system: str = ""
    earlier: Turns = ()
    weight: float = 1.0
    fields: Mapping[str, object] = field(default_factory=dict, compare=False)  # all of its record

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def read_examples(
    path: Path,
    group: str | None = None,
    note: Callable[[str], None] = lambda _: None,
    columns: Columns = Columns(),  # noqa: B008
) -> Iterator[Example]:
    """`group` is a key that the caller has a use for. `note` hears at the end what was left out."""
    notes = Notes()
    for file in chosen_files(path, holds_text, notes, "Files that hold no text are left out"):
        with contextlib.closing(numbered_lines(file)) as lines:
            yield from _of_file(file, lines, group and name_key(group), columns, notes)
    for sentence in notes.sentences():
        note(sentence)


def _of_file(
    file: Path, lines: Iterator[tuple[int, str]], group: str | None, columns: Columns, notes: Notes
) -> Iterator[Example]:
    lines, ahead = itertools.tee(itertools.dropwhile(lambda line: not line[1].strip(), lines))
    first = itertools.islice(ahead, _HEADER_WITHIN)
    head = [(number, line[:_OPENING]) for number, line in first if line.strip()]
    del first, ahead  # or `tee` would keep every line for them
    if not head:
        return
    opening = head[0][1]
    records: Iterator[tuple[int, object]]
    if opening.startswith(_LFS_POINTER):
        raise UserError(f"{file} is a Git LFS pointer, not the text itself.\nFetch it with: git lfs pull")
    if _WEB_PAGE.match(opening):
        raise UserError(
            f"{file} is a web page or XML.\nSave its words as plain text, or download the raw file."
        )
    if file.suffix.lower() in _JSON_SUFFIXES or _JSON_OPENING.match(opening):
        records = json_records(file, lines)
    elif names := _header(file, head, columns):
        records = _named_cells(file, csv_grid(file, lines, names, notes, prose=True)[1])
    else:
        yield from _of_plain(file, lines)
        return
    for number, record in records:
        try:
            yield from _of_record(file, number, record, group, columns, notes)
        except UserError as error:
            raise UserError(f"{file}, line {number}: {error}") from None


def _of_plain(file: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Example]:
    for number, text in paragraphs(file, lines):
        if _RECORD.match(text):
            raise UserError(
                f"{file}, line {number}: this is a JSON record, in a file that began as plain text.\n"
                "Remove the lines that are not records, or keep the two kinds in separate files."
            )
        yield Example(file, number, text)


def _header(file: Path, head: list[tuple[int, str]], columns: Columns) -> list[str] | None:
    """Its keys. Under another name than .csv, a header must be more than a line that has the word `text`."""
    named_so = file.suffix.lower() in _TABLE_SUFFIXES or any(columns)
    widest: list[str] = []
    for (number, line), delimiter in itertools.product(head, "\t;,|" if named_so else "\t;,"):
        cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
        keys = [key for cell in cells if (key := name_key(cell))]
        widest = max(widest, keys, key=len) if len(widest) < 2 else widest
        if not is_header(keys, columns):
            continue
        is_plain = len(cells) > 1 and all(map(_COLUMN_NAME.fullmatch, cells))
        if named_so or (is_plain and (number == head[0][0] or " " not in line.strip())):
            return [key for key in keys if is_header([key], columns)] or keys
    if named_so:
        sought = (
            " or ".join(quoted(name) for name in columns if name) or "`text`, or as a question and an answer"
        )
        raise UserError(
            f"{file}, line {head[0][0]}: no column is named {sought}, among {listed(widest)}.\n"
            "Name the columns in the first row, and choose two with --prompt-column and --answer-column."
            + " To train on whole lines, rename the file to .txt."
            * (not any(columns))
        )
    return None


def _named_cells(file: Path, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    number, header = next(rows)
    names = [tidy(cell) or f"column {place}" for place, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UserError(f"{file}, line {number}: two columns are named {twice}.\nRename one.")
    # Where the header has a space after each separator, so have the rows. A completion needs its space.
    is_padded = all(cell.startswith(" ") for cell in header[1:])
    padded = [name for name in names[1:] if is_padded and key_of(name) != "completion"]
    for number, cells in rows:
        if cells == header or not "".join(cells).strip():  # files joined end to end repeat the header
            continue
        if is_padded and any(cell.startswith(' "') for cell in cells[1:]):
            raise UserError(
                f"{file}, line {number}: a space stands between a separator and a cell's double quote.\n"
                "Remove the spaces after the separators."
            )
        if len(cells) != len(header):
            raise UserError(
                f"{file}, line {number}: the row has {len(cells)} cell(s), and the header {len(header)}.\n"
                "Put a cell in double quotes if it holds the separator or a line end, "
                "and double each quote in it."
            )
        record = dict(zip(names, cells, strict=True))
        yield number, record | {name: record[name].removeprefix(" ") for name in padded}


def _of_record(
    file: Path, number: int, record: object, group: str | None, columns: Columns, notes: Notes
) -> Iterator[Example]:
    """Nothing for a record that is blank, or has the weight 0. The caller gives an error its place."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise UserError(
            f"{shown(record)} is not a record.\nGive each record `text`, or a question and its answer."
        )
    fields = _fields(record)
    if not (weight := _weight(fields.get("weight"))):
        return
    contents, used, remark = meaning_of(fields, columns, ("weight", group))
    if remark:
        notes.add(*remark)
    if not contents:
        notes.add("Records with no text are left out", f"{file}, line {number}")
        return
    for key, value in fields.items():
        if key not in (*used, "weight", group) and value is not None and str(value).strip():
            notes.add("Keys or columns that are not learned", quoted(key))
    for content in contents:
        yield Example(file, number, *content, weight, fields)


def _fields(record: dict[str, object]) -> dict[str, object]:
    """A table saved as JSON has null where a row lacks a column."""
    fields: dict[str, object] = {}
    for name, value in record.items():
        if fields.get(key := key_of(name)) is None:
            fields[key] = value
        elif value is not None:
            raise UserError(f"two keys or columns are named {quoted(key)}.\nRename one.")
    return fields


def _weight(value: object) -> float:
    if value is None:
        return 1.0
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value.strip() or 1)
    if isinstance(value, float) and 0 <= value <= MAX_WEIGHT:
        return value
    raise UserError(
        f"`weight` is {shown(value)}.\n"
        f"Give a number from 0 to {MAX_WEIGHT:,}, such as 0.5. The default is 1, and 0 leaves the record out."
    )
