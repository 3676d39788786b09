"""The records of a JSON file, one at a time, each with the number of its first line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from espflock.data.notes import quoted
from espflock.errors import UserError

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_EXCERPT = 30
_JSON_CURE = 'Write one record on each line, as in {"text": "One line.\\nAnother."}'


def _record(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """`json` would keep only the last of a key's values."""
    if len(record := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the record has the key {quoted(twice)} twice")
    return record


# Python refuses an integer of many digits, and has no such limit for a float.
_DECODER = json.JSONDecoder(parse_int=float, object_pairs_hook=_record)


def json_records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, object]]:
    """Values one after another, however they lie on lines. An array stands for its items."""
    text, at, number = "", 0, 1  # `number` is the line of text[at]
    open_since = None

    def advance(to: int) -> None:
        nonlocal at, number
        at, number = to, number + text.count("\n", at, to)

    def read_more() -> bool:
        """Doubles what is unread, so that a record of many lines is parsed only a few times."""
        nonlocal text, at
        parts, size = [text[at:]], 0
        for _, line in lines:
            parts.append(line)
            size += len(line)
            if size > len(parts[0]):
                break
        if size:
            text, at = "".join(filter(None, parts)), 0
        return size > 0

    while True:
        gap = _BETWEEN.match(text, at)
        advance(gap.end() if gap else at)
        if at == len(text):
            if read_more():
                continue
            break
        if text[at] == ("]" if open_since else "["):
            open_since = None if open_since else number
            advance(at + 1)
            continue
        try:
            record, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and error.pos == len(text) and read_more():
                continue
            raise UserError(f"{path}, line {number}: {_fault(error, at, number)}.\n{_JSON_CURE}") from None
        yield number, record
        advance(end)
    if open_since:
        raise UserError(
            f"{path}, line {open_since}: the array is never closed.\nCheck whether the file was cut short."
        )


def _fault(error: ValueError | RecursionError, at: int, number: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
    rest = error.doc[error.pos : error.pos + _EXCERPT]
    if not rest or error.msg.startswith("Unterminated"):
        return "the file ends inside this JSON record"
    if error.msg.startswith("Invalid control"):
        return "a JSON string is not closed, or holds a raw line end or tab"
    line = number + error.doc.count("\n", at, error.pos)
    place = f" on line {line}" if line != number else ""
    return f"this is not valid JSON. {error.msg.removesuffix(' at')} at `{rest.splitlines()[0]}`{place}"
