"""A file or a folder into examples. What a file holds decides how it is read, more than its name."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from espflock.data.files import numbered_lines, text_files
from espflock.data.records import json_records, table_records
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
_COLUMN_NAME = re.compile(r"(\w[\w.-]*)?")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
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


@dataclass(frozen=True)
class Example:
    file: Path
    line: int
    text: str  # what is learned
    prompt: str = ""
    weight: float = 1.0
    fields: Mapping[str, object] = field(default_factory=dict, compare=False)  # all of its record


class _RecordError(Exception):
    """A cause and a cure, which lack their place."""


def read_examples(path: Path) -> Iterator[Example]:
    for file in text_files(path):
        with contextlib.closing(numbered_lines(file)) as lines:
            yield from _of_file(file, lines)


def _of_file(file: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Example]:
    head = []
    for number, line in lines:
        head.append((number, line))
        if not line.isspace() and line:
            break
    if not head:
        return
    number, opening = head[-1][0], head[-1][1][:_OPENING]
    lines = itertools.chain(head, lines)
    records: Iterator[tuple[int, object]]
    if opening.startswith(_LFS_POINTER):
        raise UserError(f"{file} is a Git LFS pointer, not the text itself.\nFetch it with: git lfs pull")
    if _WEB_PAGE.match(opening):
        raise UserError(
            f"{file} is a web page or XML.\nSave its words as plain text, or download the raw file."
        )
    if file.suffix.lower() in _JSON_SUFFIXES or _JSON_OPENING.match(opening):
        records = json_records(file, lines)
    elif delimiter := _delimiter(file, number, opening):
        records = table_records(file, lines, delimiter)
    else:
        yield from _of_plain(file, lines)
        return
    for number, record in records:
        try:
            example = _of_record(file, number, record)
        except _RecordError as error:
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


def _delimiter(file: Path, number: int, header: str) -> str | None:
    """None if the file is no table."""
    named_so = file.suffix.lower() in _TABLE_SUFFIXES
    if not header.strip():
        return None
    for delimiter in "\t;,":
        names = [name.strip().strip('"').lower() for name in header.split(delimiter)]
        if {"text", "prompt", "completion"}.isdisjoint(names):
            continue
        if len(names) > 1 and (named_so or all(map(_COLUMN_NAME.fullmatch, names))):
            return delimiter
    if not named_so:
        return None
    if header.strip().strip('"').lower() == "text":
        return "\x01"  # which no file has: in a lone column, a comma is only a comma
    raise UserError(
        f"{file}, line {number}: no column is named `text`, or `prompt` and `completion`.\n"
        "Name the columns in the first row. To train on whole lines, rename the file to .txt."
    )


def _of_record(file: Path, number: int, record: object) -> Example | None:
    """None for a record that is blank, or has the weight 0."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise _RecordError(f"{_quoted(record)} is not a record.\n{_KEYS_CURE}")
    # A table saved as JSON has null where a row lacks a column.
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if "prompt" in fields and "completion" in fields:
        prompt, text = _string(fields, "prompt"), _string(fields, "completion")
    elif "text" in fields and "prompt" not in fields and "completion" not in fields:
        prompt, text = "", _string(fields, "text").rstrip()
    else:
        raise _RecordError(_layout_fault(record, fields))
    weight = _weight(fields.get("weight", ""))
    if not (text.strip() or prompt.strip()) and "text" in fields:
        text = _string(fields, "text").rstrip()  # a row of a table that has all three columns
    if weight and prompt.strip() and not text.strip():
        raise _RecordError(
            "`completion` is empty, so there is nothing to learn.\nFill it, or remove the record."
        )
    return Example(file, number, text, prompt, weight, fields) if weight and text.strip() else None


def _layout_fault(record: dict[str, object], fields: dict[str, object]) -> str:
    for keys, (cause, cure) in _OTHER_LAYOUTS.items():
        if not fields.keys().isdisjoint(keys):
            return f"{cause}.\n{cure}"
    for present, absent in itertools.permutations(("prompt", "completion")):
        if present in fields:
            return f"the record has `{present}` but no `{absent}`.\n{_KEYS_CURE}"
    if any(key.strip().lower() == "text" for key in record):
        return "`text` is null.\nFill it, or remove the record."
    return f"the record has no text under a known key. Its keys are {_quoted(list(record))}.\n{_KEYS_CURE}"


def _string(fields: dict[str, object], key: str) -> str:
    value = fields[key]
    if not isinstance(value, str):
        raise _RecordError(
            f"`{key}` is {_quoted(value)}, not a string.\nWrite it as one text in double quotes."
        )
    if found := _NOT_TEXT.search(value):
        raise _RecordError(f"`{key}` holds {found[0]!a}, which is padding or half a character.\nRemove it.")
    return clean(value)


def _weight(value: object) -> float:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value.strip() or 1)
    if isinstance(value, float) and 0 <= value <= MAX_WEIGHT:
        return value
    raise _RecordError(
        f"`weight` is {_quoted(value)}.\n"
        f"Give a number from 0 to {MAX_WEIGHT:,}, such as 0.5. The default is 1, and 0 leaves the record out."
    )


def _quoted(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
