"""Lays out and writes a static 32-bit little-endian Linux program."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

PAGE = 0x4000  # A multiple of the PC's page too (4 or 16 kB), so that QEMU keeps each segment's protection.

_FILE_HEADER = struct.Struct("<16s2H5I3H6x")
_SEGMENT_HEADER = struct.Struct("<8I")
_IDENTITY = b"\x7fELF\x01\x01\x01"
_EXECUTABLE_FILE, _VERSION, _LOADED = 2, 1, 1
_READ_WRITE, _READ_EXECUTE = 0b110, 0b101


@dataclass
class Segment:
    address: int  # A multiple of PAGE.
    writable: bool  # If not, it is executable.
    data: bytearray = field(default_factory=bytearray)

    def append(self, data: bytes) -> int:
        """Gives the address of `data`, which is aligned to a word."""
        self.data += bytes(-len(self.data) % 4)
        address = self.address + len(self.data)
        self.data += data
        return address

    def append_words(self, words: Iterable[int]) -> int:
        return self.append(b"".join((word % 2**32).to_bytes(4, "little") for word in words))


def program(machine: int, entry: int, segments: Sequence[Segment]) -> bytes:
    """`segments` are in order of address."""
    first = _FILE_HEADER.size
    headers = _FILE_HEADER.pack(
        _IDENTITY, _EXECUTABLE_FILE, machine, _VERSION, entry, first, 0, 0, first,
        _SEGMENT_HEADER.size, len(segments),
    )  # fmt: skip
    contents = b""
    for segment in segments:
        data = segment.data + bytes(-len(segment.data) % PAGE)
        access = _READ_WRITE if segment.writable else _READ_EXECUTE
        offset, size = PAGE + len(contents), len(data)
        headers += _SEGMENT_HEADER.pack(_LOADED, offset, segment.address, 0, size, size, access, PAGE)
        contents += data
    return headers.ljust(PAGE, b"\0") + contents
