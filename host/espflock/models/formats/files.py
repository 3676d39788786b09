"""Telling a file's kind from how it begins, and reading it with a clear error."""

import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from espflock.errors import UserError

OPENING_BYTES = 64
AGAIN = "Download or copy it again."
# Llama 3's tokenizer.json takes 17 MB.
MAX_SMALL_FILE_BYTES = 64_000_000


class Kind(Enum):
    GGUF = rb"GGUF"
    SAFETENSORS = rb'....\0\0\0\0\s*\{\s*"'
    LLAMA2C_TOKENIZER = rb"..\0\0....\x05\0\0\0<unk>"
    SENTENCEPIECE = rb"\n.\n[\x01-\x20][<\[]"
    JSON = rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*["}]'


_SAFE_FORMAT = "Use the model's safetensors, GGUF or llama2.c file; its own tools can write one."

# How a file begins, what it then is, and the cure.
_UNUSABLE = (
    (rb"\Z", "empty", AGAIN),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint", f"Unpack an archive. {_SAFE_FORMAT}"),
    (rb"\x80[\x02-\x05][^\0]", "a Python pickle, which could run code", _SAFE_FORMAT),
    (rb"\x1f\x8b\x08", "a gzip archive", "Unpack it first."),
    (rb"lmgg|fmgg|tjgg", "in llama.cpp's old GGML format", "Use the model's GGUF file."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to get the file itself."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "a web page",
        "Download the file itself; on Hugging Face its address has /resolve/ in place of /blob/.",
    ),
)


def kind_of(path: Path) -> Kind | None:
    """None for anything else, such as a llama2.c legacy model, which has no magic number."""
    opening = read_bytes(path, OPENING_BYTES)
    return next((kind for kind in Kind if re.match(kind.value, opening, re.DOTALL)), None)


def refuse_unusable(path: Path) -> None:
    opening = read_bytes(path, OPENING_BYTES)
    for pattern, kind, cure in _UNUSABLE:
        if re.match(pattern, opening, re.DOTALL):
            raise UserError(f"{path} is {kind}.\n{cure}")


def read_bytes(path: Path, limit: int = -1) -> bytes:
    with opened(path) as file:
        return file.read(limit)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}.\nCheck the path and its permissions."
        ) from error


class ArrayFile:
    """A file of weights, which are read as they are needed. So it must stay as it was."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with opened(path) as file:
            self._state = _state(file)

    def read(self, dtype: DTypeLike, count: int, offset: int) -> NDArray[Any]:
        values = np.empty(count, dtype)
        with opened(self.path) as file:
            file.seek(offset)
            if file.readinto(values.data) != values.nbytes or _state(file) != self._state:
                raise changed(self.path)
        return values


def _state(file: io.BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def changed(model: Path | str) -> UserError:
    return UserError(f"{model} has changed while espflock was using it.\nRun the command again.")


def read_small(path: Path) -> bytes:
    """A tokenizer or a file of settings."""
    refuse_unusable(path)
    if path.stat().st_size > MAX_SMALL_FILE_BYTES:
        raise UserError(
            f"{path} is over {MAX_SMALL_FILE_BYTES // 10**6} MB, too large for a tokenizer or settings.\n"
            "Give the file that came with the model."
        )
    return read_bytes(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_small(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.\nMend it, or download it again.") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} holds no JSON object.\n{AGAIN}")
    return document


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.exists(path) else {}


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    # Hidden files are left out: on a memory card, macOS puts ._NAME beside every file.
    return [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix.lower() in suffixes and os.path.isfile(path) and os.access(path, os.R_OK)
    ]
