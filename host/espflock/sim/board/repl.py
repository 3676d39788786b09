"""boot.py, main.py and the two REPLs, after shared/runtime/pyexec.c in MicroPython."""

import gc
import os

import micropython

from . import console, events
from .outside import AT_PROMPT, BOOTING, RUNNING, registers, reset, settings

if False:
    from typing import Any

_PASTE_WINDOW = 128
_say = console.binary.write


def _soft_reset(namespace: "dict[str, Any]") -> None:
    registers.phase = BOOTING
    namespace.clear()
    gc.collect()  # closes the files that the program left open
    _say(b"MPY: soft reboot\r\n")
    reset("soft")


def _run(source: "str | bytes", mode: str, namespace: "dict[str, Any]", marks: bytes = b"") -> bool:
    """Whether the code ended with no exception. In the mode "file", `source` is its name."""
    failure = None
    registers.reading = 0
    if mode != "file":
        registers.interrupt = 0
    try:
        try:
            registers.interrupt_char = 3
            registers.phase = RUNNING
            if mode == "file":
                execfile(str(source), namespace)  # noqa: F821
            else:
                exec(compile(source, "<stdin>", mode), namespace)
            events.take_interrupt()
        finally:
            registers.phase = BOOTING  # no signal raises from here on
    except BaseException as error:
        failure = error
    registers.phase = BOOTING if mode == "file" else AT_PROMPT
    while micropython.heap_unlock() > 0:  # type: ignore[attr-defined]
        pass
    exits = isinstance(failure, SystemExit)
    _say(marks)
    if failure and not exits:
        console.print_exception(failure)
    _say(marks)
    if exits:
        _soft_reset(namespace)
    return failure is None


def _read_byte() -> int:
    while True:
        try:
            return console.read_byte()
        except KeyboardInterrupt:  # meant for code that has just ended
            pass


def _raw_paste(namespace: "dict[str, Any]") -> None:
    _say(b"R\x01" + bytes((_PASTE_WINDOW, 0, 1)))
    source = bytearray()
    while (byte := _read_byte()) not in (3, 4):
        source.append(byte)
        if len(source) % _PASTE_WINDOW == 0:
            _say(b"\x01")
    _say(b"\x04")
    _run(bytes(source) if byte == 4 else "raise KeyboardInterrupt", "exec", namespace, b"\x04")


def _raw(namespace: "dict[str, Any]") -> None:
    _say(b"raw REPL; CTRL-B to exit\r\n>")
    source = bytearray()
    while (byte := _read_byte()) != 2:
        if byte == 1 and source == b"\x05A":
            _raw_paste(namespace)
            _say(b">")
        elif byte == 1:
            _say(b"raw REPL; CTRL-B to exit\r\n>")
        elif byte == 4 and source:
            _say(b"OK")
            _run(bytes(source), "exec", namespace, b"\x04")
            _say(b">")
        elif byte == 4:
            _say(b"OK\r\n")
            _soft_reset(namespace)
        elif byte != 3:
            source.append(byte)
            continue
        source = bytearray()
    _say(b"\r\n")
    registers.raw_repl = 0


def _paste(namespace: "dict[str, Any]") -> None:
    _say(b"paste mode; Ctrl-C to cancel, Ctrl-D to finish\r\n=== ")
    source = bytearray()
    while (byte := _read_byte()) not in (3, 4):
        source.append(byte)
        _say(b"\r\n=== " if byte == 13 else source[-1:])
    _say(b"\r\n")
    if byte == 4:
        _run(bytes(source), "exec", namespace)


def _unfinished(source: str) -> bool:
    lines = source.split("\n")
    if lines[0].lstrip().startswith("#") or not lines[-1]:
        return False
    depth = sum(source.count(left) - source.count(right) for left, right in ("()", "[]", "{}"))
    return depth > 0 or lines[0].rstrip().endswith(":") or source.startswith("@")


def _read_statement() -> "str | int":
    try:
        _say(b">>> ")
        source = console.read_line()
        while isinstance(source, str) and _unfinished(source):
            _say(b"... ")
            line = console.read_line()
            source = source + "\n" + line if isinstance(line, str) else 3
        return source
    except KeyboardInterrupt:
        return 3


def _friendly(namespace: "dict[str, Any]") -> None:
    print("MicroPython", settings["version"] + ";", settings["machine"])
    print('Type "help()" for more information.')
    while True:
        entry = _read_statement()
        if isinstance(entry, str):
            if entry.strip() and not entry.lstrip().startswith("#"):
                _run(entry, "single", namespace)
            continue
        _say(b"\r\n")
        if entry in (1, 2):
            registers.raw_repl = int(entry == 1)
            return
        if entry == 4:
            _soft_reset(namespace)
        if entry == 5:
            _paste(namespace)


def _run_if_there(name: str, namespace: "dict[str, Any]") -> bool:
    try:
        os.stat(name)
    except OSError:
        return True
    return _run(name, "file", namespace)


def serve(namespace: "dict[str, Any]") -> None:
    registers.boots += 1
    if _run_if_there("boot.py", namespace) and not registers.raw_repl:
        _run_if_there("main.py", namespace)
    registers.phase = AT_PROMPT
    while True:
        (_raw if registers.raw_repl else _friendly)(namespace)
