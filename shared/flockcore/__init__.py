"""The protocol and formats that boards and the host share. No I/O, and no clock of its own."""

if False:
    from typing import TypeVar

    T = TypeVar("T")


def const(value: "T") -> "T":
    """MicroPython's compiler folds `_NAME = const(...)` away; CPython needs the function."""
    return value
