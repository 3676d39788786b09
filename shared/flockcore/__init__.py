"""The protocol and formats that boards and the host share. No I/O, and no clock of its own."""


def const(value: int) -> int:
    """MicroPython's compiler folds `_NAME = const(...)` away; CPython needs the function."""
    return value
