"""A file or a folder into examples. What a file holds decides how it is read, more than its name."""

import contextlib
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from espflock.data.files import numbered_lines, text_files
from espflock.data.grids import Row, csv_grid, name_key, tidy
from espflock.data.notes import Notes, quoted
from espflock.data.records import json_records
from espflock.data.text import clean, paragraphs
from espflock.errors import UserError

MAX_WEIGHT = 1_000_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_OPENING = re.compile(
    r"""\s*(\[\s*)?\{\s*(["'][^"'\n]*["']\s*:|\Z)|\s*\[\s*(\Z|"(\\.|[^"\\])*"\s*[,\]])"""
)
_RECORD = re.compile(r'\s*\{\s*"(text|prompt|completion|messages|instruction)"\s*:')
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html|\?xml|svg)\b", re.I)
_LFS_POINTER = "version https://git-lfs"
_OPENING = 2000  # characters
_HEADER_WITHIN = 20  # lines
_COLUMN_NAME = re.compile(r"(\w[\w.-]*)?")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_TEXT_KEYS = frozenset(("text", "prompt", "completion"))
# Keys that data sets use beside `text` for the other half of a pair.
_ANSWERS = (
    "answer intent label label_text label_name response reply output target result command action "
    "category class sentiment emotion summary translation"
)
_HALVES = dict.fromkeys(_ANSWERS.split(), "answer") | dict.fromkeys(
    ("question", "query", "input", "instruction", "request", "utterance"), "question"
)
_KEYS_CURE = "Give each record `text`, or `prompt` and `completion`."
_OTHER_LAYOUTS = {
    ("messages", "conversations"): (
        "this is a chat, and espflock applies no chat template",
        "Write each answer as `completion`, and the turns before it as `prompt`.",
    ),
    ("instruction",): (
        "this is an Alpaca record",
        "Join `instruction` and `input` into `prompt`, and rename `output` to `completion`.",
    ),
}
_key = functools.lru_cache(maxsize=256)(name_key)  # which every record asks for again


@dataclass(frozen=True)
class Example:
    file: Path
    line: int
    text: str  # what is learned
    prompt: str = ""
    weight: float = 1.0
    fields: Mapping[str, object] = field(default_factory=dict, compare=False)  # all of its record

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def read_examples(
    path: Path, group: str | None = None, note: Callable[[str], None] = lambda _: None
) -> Iterator[Example]:
    """`group` is a key that the caller has a use for. `note` hears at the end what was left out."""
    notes = Notes()
    for file in text_files(path, notes):
        with contextlib.closing(numbered_lines(file)) as lines:
            yield from _of_file(file, lines, group and name_key(group), notes)
    for sentence in notes.sentences():
        note(sentence)


def _of_file(
    file: Path, lines: Iterator[tuple[int, str]], group: str | None, notes: Notes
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
    elif _is_table(file, head):
        records = _named_cells(file, csv_grid(file, lines, _TEXT_KEYS, notes, prose=True)[1])
    else:
        yield from _of_plain(file, lines)
        return
    for number, record in records:
        try:
            example = _of_record(file, number, record, group, notes)
        except UserError as error:
            raise UserError(f"{file}, line {number}: {error}") from None
        if example:
            yield example


def _of_plain(file: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Example]:
    for number, text in paragraphs(file, lines):
        if _RECORD.match(text):
            raise UserError(
                f"{file}, line {number}: this is a JSON record, in a file that began as plain text.\n"
                "Remove the lines that are not records, or keep the two kinds in separate files."
            )
        yield Example(file, number, text)


def _is_table(file: Path, head: list[tuple[int, str]]) -> bool:
    """Under another name than .csv, a header must be more than a line that has the word `text`."""
    named_so = file.suffix.lower() in _TABLE_SUFFIXES
    for (number, line), delimiter in itertools.product(head, "\t;,|" if named_so else "\t;,"):
        cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
        if _TEXT_KEYS.isdisjoint(map(name_key, cells)):
            continue
        is_plain = len(cells) > 1 and all(map(_COLUMN_NAME.fullmatch, cells))
        if named_so or (is_plain and (number == head[0][0] or " " not in line.strip())):
            return True
    if named_so:
        raise UserError(
            f"{file}, line {head[0][0]}: no column is named `text`, or `prompt` and `completion`.\n"
            "Name the columns in the first row. To train on whole lines, rename the file to .txt."
        )
    return False


def _named_cells(file: Path, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    number, header = next(rows)
    names = [tidy(cell) or f"column {place}" for place, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UserError(f"{file}, line {number}: two columns are named {twice}.\nRename one.")
    # Where the header has a space after each separator, so have the rows. A completion needs its space.
    is_padded = all(cell.startswith(" ") for cell in header[1:])
    padded = [name for name in names[1:] if is_padded and _key(name) != "completion"]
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


def _of_record(file: Path, number: int, record: object, group: str | None, notes: Notes) -> Example | None:
    """None for a record that is blank, or has the weight 0. The caller gives an error its place."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise UserError(f"{_quoted(record)} is not a record.\n{_KEYS_CURE}")
    fields = _fields(record)
    is_pair = "prompt" in fields and "completion" in fields
    if not is_pair and fields.keys() & _TEXT_KEYS != {"text"}:
        raise UserError(_layout_fault(record, fields))
    prompt, text = (_string(fields, "prompt"), _string(fields, "completion")) if is_pair else ("", "")
    if not (text.strip() or prompt.strip()) and "text" in fields:  # a table may have all three columns
        is_pair, prompt, text = False, "", _string(fields, "text").rstrip()
    if not (weight := _weight(fields.get("weight", ""))):
        return None
    if prompt.strip() and not text.strip():
        raise UserError(
            "`completion` is empty, so there is nothing to learn.\nFill it, or remove the record."
        )
    if not text.strip():
        notes.add("Records with no text are left out", f"{file}, line {number}")
        return None
    used = (*(("prompt", "completion") if is_pair else ("text",)), "weight", group)
    for key, value in fields.items():
        if key in used or not str(value).strip():
            continue
        if not is_pair:
            _refuse_half_a_pair(key, value, text)
        notes.add("Keys or columns that are not learned", quoted(key))
    return Example(file, number, text, prompt, weight, fields)


def _fields(record: dict[str, object]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in record.items():
        # A table saved as JSON has null where a row lacks a column.
        if value is not None and fields.setdefault(key := _key(name), value) is not value:
            raise UserError(f"two keys or columns are named {quoted(key)}.\nRename one.")
    return fields


def _refuse_half_a_pair(key: str, value: object, text: str) -> None:
    """A `text` that holds the other value already, as Alpaca's does, lacks nothing."""
    role = _HALVES.get(key) or _HALVES.get(key.removesuffix("s"))
    if role and not (isinstance(value, str) and clean(value).strip() in text):
        first, second = ("text", key) if role == "answer" else (key, "text")
        raise UserError(
            f"is `{key}` the {role}? Only `text` would be learned.\n"
            f"If so, rename `{first}` to `prompt` and `{second}` to `completion`, and begin each completion "
            f"with a space. If not, remove `{key}`, or rename it to `_{key}`."
        )


def _layout_fault(record: dict[str, object], fields: dict[str, object]) -> str:
    for keys, (cause, cure) in _OTHER_LAYOUTS.items():
        if not fields.keys().isdisjoint(keys):
            return f"{cause}.\n{cure}"
    for present, absent in itertools.permutations(("prompt", "completion")):
        if present in fields:
            return f"the record has `{present}` but no `{absent}`.\n{_KEYS_CURE}"
    if any(_key(key) == "text" for key in record):
        return "`text` is null.\nFill it, or remove the record."
    return f"the record has no text under a known key. Its keys are {_quoted(list(record))}.\n{_KEYS_CURE}"


def _string(fields: dict[str, object], key: str) -> str:
    value = fields[key]
    if not isinstance(value, str):
        raise UserError(f"`{key}` is {_quoted(value)}, not a string.\nWrite it as one text in double quotes.")
    if found := _NOT_TEXT.search(value):
        raise UserError(f"`{key}` holds {found[0]!a}, which is padding or half a character.\nRemove it.")
    return clean(value)


def _weight(value: object) -> float:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value.strip() or 1)
    if isinstance(value, float) and 0 <= value <= MAX_WEIGHT:
        return value
    raise UserError(
        f"`weight` is {_quoted(value)}.\n"
        f"Give a number from 0 to {MAX_WEIGHT:,}, such as 0.5. The default is 1, and 0 leaves the record out."
    )


def _quoted(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
