"""A text file into windows of token ids."""

import codecs
import re
import unicodedata
from pathlib import Path
from typing import Protocol

from espflock.errors import UserError

# Some ten million tokens: weeks of work for a cluster, and 100 MB of the PC's memory.
MAX_TEXT_BYTES = 20_000_000

_SAVE_AS_UTF8 = "Save it as plain text with the encoding UTF-8."
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_DOCUMENTS = {b"%PDF-": "a PDF document", b"{\\rtf": "an RTF document", b"PK\x03\x04": "a Word or zip file"}
_BINARY = re.compile(rb"[\0-\x06]")
# Files joined end to end have a byte-order mark at the start of each; a saved serial log has colour codes.
_INVISIBLE = re.compile(r"\ufeff|\x1b\[[0-9;]*m")
_NO_BREAK_SPACE = re.compile(r"[\xa0\u202f]")


class Encoder(Protocol):
    @property
    def start(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """The start token, then the ids of `text`."""


def read_windows(path: str | Path, tokenizer: Encoder, context: int) -> list[list[int]]:
    """Windows of 2 to context + 1 ids, of which all but the first are targets.

    A line runs from the start token to the start token. A long one goes on in windows that overlap by one id.
    """
    if context < 1:
        raise UserError(f"A context of {context} holds no token.\nGive a --context of 1 or more.")
    windows = []
    for line in read_lines(Path(path)):
        tokens = [*tokenizer.encode(line), tokenizer.start]
        windows += [tokens[first : first + context + 1] for first in range(0, len(tokens) - 1, context)]
    return windows


def read_lines(path: Path) -> list[str]:
    """The lines that hold text, as they look in an editor: the same however the file was saved."""
    text = _INVISIBLE.sub("", _decode(path, _read(path)))
    text = unicodedata.normalize("NFC", _NO_BREAK_SPACE.sub(" ", text))
    lines = [line for line in map(str.rstrip, text.splitlines()) if line]
    if not lines:
        raise UserError(f"{path} holds no text.\nGive a file with one example on each line.")
    return lines


def _read(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder.\nGive one text file, with one example on each line.")
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the text {path}: {error.strerror}.\nCheck the path.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_TEXT_BYTES // 10**6} MB of text.\nGive a part of it."
        )
    return data


def _decode(path: Path, data: bytes) -> str:
    if data.startswith(_WIDE_MARKS):
        raise UserError(f"{path} is UTF-16 or UTF-32 text.\n{_SAVE_AS_UTF8}")
    for opening, kind in _DOCUMENTS.items():
        if data.startswith(opening):
            raise UserError(f"{path} is {kind}, not plain text.\n{_SAVE_AS_UTF8}")
    if control := _BINARY.search(data):
        place = _byte_and_line(data, control.start())
        raise UserError(f"{path} is a binary file or UTF-16 text: it has {place}.\n{_SAVE_AS_UTF8}")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        place = _byte_and_line(data, error.start)
        raise UserError(f"{path} is not UTF-8: it has {place}.\n{_SAVE_AS_UTF8}") from error


def _byte_and_line(data: bytes, offset: int) -> str:
    return f"the byte 0x{data[offset]:02X} on line {len(data[: offset + 1].splitlines())}"
