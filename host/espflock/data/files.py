"""Which files a path stands for, and their lines."""

import codecs
import contextlib
import gzip
import re
import unicodedata
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from espflock.data.notes import Notes
from espflock.errors import UserError

# Some twenty million tokens: weeks of work for a cluster.
MAX_TEXT_BYTES = 50_000_000

_SAVE_AS_UTF8 = "Save it as plain text with the encoding UTF-8."
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_DOCUMENTS = {
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a Word, Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an old Word or Excel file",
    b"PAR1\x15": "a Parquet table",
    b"\x1f\x8b": "a binary file, packed with gzip",
}
_HEAD = 4096
_BINARY = re.compile(rb"[\0-\x06]")
_NOT_TEXT = re.compile("[\0-\x06\udc80-\udcff]")  # the second range stands for bytes that are not UTF-8
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".log", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_PASSED_OVER = re.compile(
    r"\..*|~\$.*|.*(~|\.bak)|__MACOSX|desktop\.ini|Thumbs\.db|(README|LICEN[CS]E)(\.\w+)?", re.I | re.S
)


def chosen_files(path: Path, wanted: Callable[[Path], bool], notes: Notes, left_out: str) -> list[Path]:
    """The file itself, or a folder's `wanted` files in the same order on every system."""
    files, size = [], 0
    with _reading(path):
        for file in _walk(path, set()) if path.is_dir() else [path]:
            if file != path and not wanted(file):
                notes.add(left_out, file)
                continue
            files.append(file)
            size += file.stat().st_size
            _check_size(path, size)
    return files


def numbered_lines(
    path: Path, cure: str = _SAVE_AS_UTF8, packed: bool = False
) -> Generator[tuple[int, str], None, None]:
    """Counted from 1. Each but the last ends in a line feed, whatever the file has."""
    with (
        _reading(path),
        (gzip.open if packed else open)(path, "rt", encoding="utf-8", errors="surrogateescape") as file,
    ):
        if kind := _document(file.buffer.peek(_HEAD)):  # type: ignore[attr-defined]
            raise UserError(f"{path} is {kind}.\n{cure}")
        size = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if found := _NOT_TEXT.search(line):
                byte = ord(found[0]) & 0xFF
                cause = "not UTF-8" if byte >= 0x80 else "a binary file or UTF-16 text"
                place = f"the byte 0x{byte:02X} on line {number}"
                raise UserError(f"{path} is {cause}: it has {place}.\n{cure}")
            size += len(line)
            _check_size(path, size)  # a pipe tells no size beforehand
            yield number, line.lstrip("\ufeff")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """macOS stores accents apart from their letters, and paths compare without case on Windows."""
    for entry in sorted(folder.iterdir(), key=lambda entry: unicodedata.normalize("NFC", entry.name)):
        if _PASSED_OVER.fullmatch(entry.name):
            continue
        entry.stat()  # a broken link is an error
        if entry.resolve() in seen:
            continue
        seen.add(entry.resolve())
        if entry.is_dir():
            yield from _walk(entry, seen)
        elif entry.is_file():
            yield entry


def holds_text(path: Path) -> bool:
    """Also where we cannot read that text: such a file must be refused, not passed over."""
    if path.suffix.lower() in _TEXT_SUFFIXES:
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return bool(_document(head)) or not _BINARY.search(head)


def _document(head: bytes) -> str | None:
    if head.startswith(_WIDE_MARKS):
        return "UTF-16 or UTF-32 text"
    return next((kind for opening, kind in _DOCUMENTS.items() if head.startswith(opening)), None)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_TEXT_BYTES // 10**6} MB of text.\nGive a part of it."
        )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is cut short, or was not packed with gzip.\nCopy it again.") from error
    except OSError as error:
        name = error.filename or path
        raise UserError(f"Cannot read {name}: {error.strerror}.\nCheck the path.") from error
