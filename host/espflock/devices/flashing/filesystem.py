"""A board's files, through its REPL. Every file that crosses is checked against its hash on the board."""

import ast
import base64
import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar

import serial

from espflock.devices.flashing.repl import Repl, ReplError
from espflock.progress import unreported

PARTIAL = "/.espflock-part"
_CHUNK = 1536  # bytes a command, which the smallest heap compiles with ease
_TRIES = 3
_Result = TypeVar("_Result")

# ilistdir gives no size for a mount point, such as an SD card's, which an erase does not touch.
# The spaces keep the host waiting through a large file.
_HELPERS = """
import binascii, hashlib, os
def digest(path):
    h, n = hashlib.sha256(), 0
    with open(path, 'rb') as f:
        while True:
            data = f.read(1024)
            if not data:
                return binascii.hexlify(h.digest()).decode()
            h.update(data)
            n += 1
            if n % 64 == 0:
                print(end=' ')
def walk():
    folders, n = [''], 0
    while folders:
        folder = folders.pop()
        for entry in os.ilistdir(folder or '/'):
            path = folder + '/' + entry[0]
            if entry[1] != 0x4000 or len(entry) > 3:
                size = None if entry[1] == 0x4000 else os.stat(path)[6]
                text = repr((path, size)) + ','
                print(text)
                n += sum(text.encode())
                if size is None:
                    folders.append(path)
    print(n)
"""


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folders_above(paths: Iterable[str]) -> set[str]:
    return {str(folder) for path in paths for folder in PurePosixPath(path).parents} - {"/"}


def parse(printed: bytes) -> Any:
    try:
        return ast.literal_eval(printed.decode().strip())
    except (SyntaxError, ValueError):
        raise _garbled() from None


def _garbled() -> ReplError:
    return ReplError("Data is damaged on its way to or from the board. Try another cable, with no hub.")


@dataclass(frozen=True)
class Listing:
    files: dict[str, int]  # sizes by path
    folders: set[str]


class Filesystem:
    """`reconnect` gives a new REPL on the same board. Each operation may be repeated after it."""

    def __init__(self, repl: Repl, reconnect: Callable[[], Repl]) -> None:
        self._repl, self._reconnect = repl, reconnect
        self._has_helpers = False
        self._hashes: dict[str, str] = {}

    def _retry(self, operation: Callable[[], _Result]) -> _Result:
        tries = 0
        while True:
            try:
                if not self._has_helpers:
                    self._repl.run(_HELPERS)
                    self._has_helpers = True
                return operation()
            except ReplError:
                tries += 1
                if tries == _TRIES:
                    raise
            self._repl, self._has_helpers = self._reconnect(), False
            self._hashes.clear()  # the owner's program may have run meanwhile

    def _value(self, expression: str) -> Any:
        return parse(self._repl.run(f"print(repr({expression}))"))

    def evaluate(self, code: str, expression: str) -> Any:
        """The value of `expression` after `code`, which may be run twice and may print only spaces."""
        self._hashes.clear()
        return self._retry(lambda: parse(self._repl.run(f"{code}\nprint(repr({expression}))")))

    @contextlib.contextmanager
    def running(self, code: str) -> Iterator[serial.Serial]:
        """Lends the port while `code` runs. That may change no file whose hash has been asked for."""
        connection = self._repl.start(code)
        try:
            yield connection
        finally:
            self._has_helpers = False
            self._repl.enter(0, unreported, "")  # if that fails, the next operation connects again

    def listing(self) -> Listing:
        def attempt() -> Listing:
            printed = self._repl.run("walk()")
            *entries, check = parse(b"[" + printed + b"]") or [None]
            if check != sum(map(sum, printed.splitlines()[:-1])):  # a lost line would be a file with no copy
                raise _garbled()
            files = {path: size for path, size in entries if size is not None}
            return Listing(files, {path for path, size in entries if size is None})

        return self._retry(attempt)

    def space(self) -> tuple[int, int, int]:
        """A block's size, how many there are, and how many are free."""
        block, _, blocks, free = self._retry(lambda: self._value("os.statvfs('/')[:4]"))
        return block, blocks, free

    def hash(self, path: str) -> str:
        if path not in self._hashes:
            self._hashes[path] = self._retry(lambda: self._value(f"digest({path!a})"))
        return self._hashes[path]

    def read(self, path: str, advance: Callable[[int], None] = lambda done: None) -> bytes:
        def attempt() -> bytes:
            self._repl.run(f"f = open({path!a}, 'rb')")
            data = bytearray()
            while text := self._value(f"binascii.b2a_base64(f.read({_CHUNK}))").strip():
                try:
                    data += base64.b64decode(text)
                except ValueError:
                    raise _garbled() from None
                advance(len(data))
            self._repl.run("f.close()")
            if self._value(f"digest({path!a})") != sha256(bytes(data)):
                raise _garbled()
            return bytes(data)

        return self._retry(attempt)

    def beginning(self, path: str, count: int) -> bytes:
        code = f"with open({path!a}, 'rb') as f:\n print(repr(f.read({count})))"
        return bytes(self._retry(lambda: parse(self._repl.run(code))))

    def write(self, path: str, data: bytes, advance: Callable[[int], None] = lambda done: None) -> None:
        """The file gets its name only once it reads back right."""

        def commands() -> Iterator[str]:
            code = f"f = open({PARTIAL!a}, 'wb')\n"
            for at in range(0, len(data), _CHUNK):
                if at:
                    yield code
                    code = ""
                    advance(at)
                code += f"f.write(binascii.a2b_base64({base64.b64encode(data[at : at + _CHUNK])!r}))\n"
            yield (
                f"{code}f.close()\nassert digest({PARTIAL!a}) == {sha256(data)!a}\n"
                f"os.rename({PARTIAL!a}, {path!a})\nassert digest({path!a}) == {sha256(data)!a}"
            )

        self._retry(lambda: [self._repl.run(code) for code in commands()])
        self._hashes[path] = sha256(data)
        advance(len(data))

    def remove(self, path: str) -> None:
        self._unless_done(f"os.remove({path!a})", 2)  # ENOENT
        self._hashes.pop(path, None)

    def rename(self, path: str, to: str) -> None:
        self._unless_done(f"os.rename({path!a}, {to!a})", 2)
        self._hashes.pop(to, None)
        if digest := self._hashes.pop(path, None):
            self._hashes[to] = digest

    def remove_folder(self, path: str) -> None:
        self._unless_done(f"os.rmdir({path!a})", 2)

    def make_folder(self, path: str) -> None:
        self._unless_done(f"os.mkdir({path!a})", 17)  # EEXIST

    def _unless_done(self, statement: str, errno: int) -> None:
        code = f"try:\n {statement}\nexcept OSError as e:\n if e.args[0] != {errno}:\n  raise"
        self._retry(lambda: self._repl.run(code))
