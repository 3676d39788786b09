"""Writing files on the PC: each one whole or not at all, and never over a file that the command reads."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from espflock.errors import UserError

FilePath = str | Path


class WriteError(UserError, OSError):
    """The disk is full, or the place cannot be written to. The file is as it was."""


def write_whole(path: Path | str, data: bytes, *, private: bool = False) -> None:
    """After a crash, a power cut or a full disk, the file is the old one or the new one.

    Only its owner may read a `private` file.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must not be replaced
        with explained(path):
            Path(path).write_bytes(data)
        return
    with replacing(path, private=private) as partial:
        partial.write_bytes(data)


@contextlib.contextmanager
def replacing(path: Path | str, *, private: bool = False) -> Iterator[Path]:
    """Gives an empty file to fill, which takes the place of `path` unless the block fails.

    A link stays a link, and a file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".espflock-{secrets.token_hex(6)}.part"
    with explained(path):
        if target.exists() and not os.access(target, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        try:
            partial.touch(0o600 if private else 0o666, exist_ok=False)
            if target.exists() and not private:
                with contextlib.suppress(OSError):  # FAT has no permissions
                    shutil.copymode(target, partial)
            yield partial
            flush(partial)
            partial.replace(target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def flush(path: Path) -> None:
    """Before a rename, which may otherwise reach the disk first. A full disk may show only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def explained(path: Path | str) -> Iterator[None]:
    """Turns a failure to write `path` into a message."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space, or choose another place." if full else "Choose another place."
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {cure}") from error


def refuse_inputs(output: Path | str, inputs: Iterable[Path | str | None], option: str = "-o") -> None:
    """Refuses an output that is one of the `inputs` under any name, or a file in one that is a folder."""
    for given in inputs:
        if given is None:
            continue
        for file in Path(given).rglob("*") if os.path.isdir(given) else [given]:
            if _is_same(file, output):
                what = "is" if file is given else "is part of"
                raise UserError(
                    f"{output} {what} {given}, which this command reads. Give {option} another path."
                )


def _is_same(one: Path | str, other: Path | str) -> bool:
    if os.path.isfile(one) and os.path.isfile(other):
        return os.path.samefile(one, other)
    return not os.path.exists(one) and os.path.realpath(one) == os.path.realpath(other)  # it would be read
