"""Reads the constants and the viper machine code of a `.mpy` file (format 6), and replaces that code."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

_MAGIC = b"M\x06"
_HAS_ARCHITECTURE_FLAGS = 0x40
_EMPTY_NAME = 1 << 1 | 1  # The first that is built in.
_VIPER = 2  # A kind of code.
_NUMBERS_AFTER_CODE = (0, 1, 1, 3)  # By its kind: bytecode, native, viper and assembler.


class _Tag(IntEnum):
    FUNCTION_TABLE = 0
    STRING = 5  # This and all later tags are followed by a length.
    BYTES = 6
    INTEGER = 7
    TUPLE = 10


class Opaque(Enum):
    """A constant that has no value outside the interpreter."""

    FUNCTION_TABLE = "the table of runtime functions"
    OBJECT = "any other object"


Constant = int | bytes | Opaque


@dataclass(frozen=True)
class CompiledModule:
    constants: list[Constant]
    viper_code: list[bytes]  # One a function, in source order.


def read_module(mpy: bytes) -> CompiledModule:
    stream = io.BytesIO(mpy)
    return CompiledModule(_constants(stream), [code for _, _, code in _viper_records(stream)])


def splice(mpy: bytes, viper_code: Sequence[bytes]) -> bytes:
    """The same module with other code in its viper functions. MicroPython's loader does not inspect that."""
    stream = io.BytesIO(mpy)
    _constants(stream)
    spliced, done = b"", 0
    for (start, end, _), code in zip(_viper_records(stream), viper_code, strict=True):
        spliced += mpy[done:start] + _encoded(len(code) << 3 | _VIPER) + code
        done = end
    return spliced + mpy[done:]


def names_in(mpy: bytes) -> set[str]:
    """Those that it spells out, which the format does not number."""
    return {name.decode() for _, name in _names(io.BytesIO(mpy))[0]}


def renamed(mpy: bytes, replacements: Mapping[str, str]) -> bytes:
    """The same module, with other names in place of some. The empty name is built in."""
    stream, kept, done = io.BytesIO(mpy), b"", 0
    for start, name in _names(stream)[0]:
        if name.decode() in replacements:
            new = replacements[name.decode()].encode()
            kept += mpy[done:start] + (_encoded(2 * len(new)) + new + b"\0" if new else _encoded(_EMPTY_NAME))
            done = start + len(_encoded(2 * len(name))) + len(name) + 1
    return kept + mpy[done:]


def _constants(stream: io.BytesIO) -> list[Constant]:
    return [_constant(stream) for _ in range(_names(stream)[1])]


def _names(stream: io.BytesIO) -> tuple[list[tuple[int, bytes]], int]:
    """Those that are not built in, each after its place in the file; and the number of constants."""
    header = stream.read(4)
    if not header.startswith(_MAGIC):
        raise ValueError("not a .mpy file of format 6")
    if header[2] & _HAS_ARCHITECTURE_FLAGS:
        _number(stream)
    count, constants, names = _number(stream), _number(stream), []
    for _ in range(count):
        start, (length, built_in) = stream.tell(), divmod(_number(stream), 2)
        if not built_in:
            names.append((start, stream.read(length + 1)[:-1]))
    return names, constants


def _number(stream: io.BytesIO) -> int:
    """Seven bits a byte, most significant first; the top bit says that more follow."""
    value, byte = 0, 0x80
    while byte & 0x80:
        (byte,) = stream.read(1)
        value = value << 7 | byte & 0x7F
    return value


def _encoded(number: int, more: int = 0) -> bytes:
    return (_encoded(number >> 7, 0x80) if number >> 7 else b"") + bytes([number & 0x7F | more])


def _constant(stream: io.BytesIO) -> Constant:
    (tag,) = stream.read(1)
    if tag < _Tag.STRING:
        return Opaque.FUNCTION_TABLE if tag == _Tag.FUNCTION_TABLE else Opaque.OBJECT
    length = _number(stream)
    if tag == _Tag.TUPLE:
        for _ in range(length):
            _constant(stream)
        return Opaque.OBJECT
    data = stream.read(length)
    if tag in (_Tag.STRING, _Tag.BYTES):
        stream.read(1)  # The closing NUL.
        return data
    return int(data) if tag == _Tag.INTEGER else Opaque.OBJECT


def _viper_records(stream: io.BytesIO) -> Iterator[tuple[int, int, bytes]]:
    """For each: where in the file it begins, with its length and kind; where its code ends; that code."""
    start = stream.tell()
    head = _number(stream)
    length, has_children, kind = head >> 3, head & 4, head & 3
    code = stream.read(length)
    end = stream.tell()
    for _ in range(_NUMBERS_AFTER_CODE[kind]):
        _number(stream)
    if kind == _VIPER:
        yield start, end, code
    for _ in range(_number(stream) if has_children else 0):
        yield from _viper_records(stream)
