"""Known-answer checks for every kernel. The tests pin the answers from numpy."""

import struct
import sys
from array import array
from binascii import crc32

from flock.kernels import products, vectors

if False:
    from collections.abc import Iterator
    from typing import Any


def _noise(code: str, count: int, bits: int, *tail: int) -> "array[int]":
    """Numbers of `bits` bits, half of them negative if the array's type `code` is signed."""
    values = array(code)
    lowest = -(1 << bits - 1) if code.islower() else 0
    for i in range(count):
        values.append((crc32(struct.pack("<HBB", i, count & 255, bits + len(tail))) >> 32 - bits) + lowest)
    values.extend(array(code, tail))
    return values


def _wide(count: int = 24, bits: int = 29) -> "array[int]":
    return _noise("i", count, bits)


def _packed(*tail: int) -> "array[int]":
    return _noise("h", 21, 16, *tail)


def cases(with_language: bool) -> "Iterator[tuple[Any, str, int, tuple[Any, ...]]]":
    """A module, a kernel's name, the CRC-32 of its result and its arrays afterwards, and its arguments."""
    ratios = bytearray(4 * 34)  # each tier fills it in its own way, so only the products can tell
    panels, scales = _noise("B", 1024, 8), _noise("B", 21, 8)
    masters = _noise("H", 21, 16)
    rising, falling = array("H", range(0, 16385, 128)), array("H", range(32768, 16384, -64))
    yield products, "prepare", 0xE5ED278E, (21, 14, _wide(21, 9), 0, ratios)
    yield products, "product", 0x007317D3, (panels, ratios, _wide(), scales, 0, 21, 32)
    yield products, "prepare", 0xE33C4402, (21, 14, _wide(), scales, ratios)
    yield products, "transposed", 0x6AF7C7FD, (panels, ratios, _wide(32), 0, 21, 32)
    yield products, "lookup", 0x5674B7D6, (21, 201, panels, 515, _wide())
    yield vectors, "pack", 0xD1DBEC33, (21, -26, _wide(), _packed(-12), 1)
    yield vectors, "unpack", 0x8A8A285B, (21, _packed(-12), _wide())
    yield vectors, "copy", 0x41B04B02, (21, _packed(-12), _packed(3, 0))
    yield vectors, "multiply", 0xC012BE85, (21, _packed(-12), _packed(3, 0), _wide())
    yield vectors, "narrow", 0xAFF82021, (21, -99, _wide(), 0, _wide(), 20, 60)
    yield vectors, "narrow", 0x33DC845A, (21, -99, _wide(25), 4, _wide(), 12, 15)
    yield vectors, "largest", 0xE9FC6F2E, (21, _wide())
    # The vector unit has loops for aligned rows and for others. It leaves tails, and all of a second vector.
    for width, dotted, mixed in ((40, 0x3F4034A2, 0x1488AEDB), (45, 0xAA7DBC29, 0x2A3440CD)):
        yield products, "dots", dotted, (panels, _wide(2 * width, 10), _wide(), 5, width, 2)
        yield products, "mix", mixed, (panels, _wide(94), 4, _wide(6, 12), 3, width, 2, 0)
    yield products, "outer", 0xEFF987A1, (_wide(), _wide(7, 12), _wide(3, 12), 3, 7)
    yield vectors, "scale", 0xE102175C, (21, 2621, _wide(21, 11), 1, 2, _wide())
    yield vectors, "descend", 0x34A93F2E, (21, 2621, masters, _wide())
    yield vectors, "softmax", 0xCA3A81F0, (7, -26, _wide(), 3, falling, 15, 0)
    yield vectors, "softmax", 0x9CC7EA40, (21, -24, _wide(), 1, falling, 29, 1)
    yield products, "prepare", 0xECF74D40, (21, 0, _wide(), scales, _wide())
    yield vectors, "relu", 0x813E4E24, (21, _packed(-11), _packed(-13, 0), _wide())
    if not with_language:
        return
    from flock.kernels import language

    for pull, known in ((-1, 0xFBBE78E9), (99, 0x5EA9EF6C)):
        importance, before = array("H", range(32768, 65000, 1500)), _noise("H", 21, 16)
        yield language, "consolidate", known, (21, pull, before, _wide(21, 22), rising, importance)
    yield language, "rotate", 0xF8ED0236, (_wide(), -37, _noise("I", 3, 27), 6, 18)
    yield language, "remember", 0xDBB3CF19, (7, 12, _wide(), 3, masters, 2)
    for size, known in ((8, 0xE5762B12), (3, 0x2685AD2A)):
        sums = array("H", (32754, 1))
        sums.extend(array("H", range(20000, 45000, 625)))
        yield language, "spread", known, (size, -20, _wide(10, 12), _wide(2 * size, 12), 5, 2, sums)
    yield language, "recall", 0x3AD94F1A, (3, -2, sums, 4, _wide(), 6)
    yield language, "softmax_backward", 0x90B2156F, (7, 3, _noise("I", 21, 12), _wide())
    yield language, "tally", 0x3868F60E, (21, 5, _wide(), 4_000_000, 1)
    yield language, "draw", 0xF6434350, (64, 12345, _noise("I", 64, 4), 300, 1, 9, array("i", (7, 5, 1)))
    gain, unit = _packed(-14, 21475, -46, 5), _packed(0, 0, 0)
    yield language, "normalise", 0xE1A7AB1D, (21, 0x1FFFFFFF, _packed(-22), gain, unit, _wide())
    yield language, "normalise_backward", 0x6F2E7C11, (21, 5, _packed(-20), unit, _wide())
    yield language, "swiglu", 0x352FBEBE, (21, 1, _packed(-11), _packed(-13, 0), _wide(), rising)
    if narrow := sys.modules.get("flock.kernels.narrow_weights"):
        tiles = _noise("B", 352, 8)
        for at in range(48):  # only small steps make an int8 of every code
            tiles[(0, 144, 176)[at // 16] + at % 16] &= 0xF9
        for bits, known in ((4, 0xEE217B2C), (5, 0x337802BA)):
            yield narrow, "decode", known, (tiles, _noise("B", 512, 8), 2, bits)


def answer(kernel: "Any", arguments: "tuple[Any, ...]") -> int:
    crc: int = crc32(struct.pack("<i", kernel(*arguments) or 0))
    for argument in arguments:
        if isinstance(argument, array):
            crc = crc32(argument, crc)
    return crc


def run_steps() -> bool:
    """Whether the sequencer can call a kernel, which the faster tiers do behind the interpreter's back."""
    from uctypes import addressof

    from flock.kernels import sequencer

    code = b"\4\2\0\x0b\0\2\0\2\0\x0c\0\x0d\3\0\0\2"  # return words[11](words[12], words[13])
    words, wide = array("i", [0, 2 << 16] + [0] * 9 + [-3, 21, -4]), _wide()
    addresses = array("L", (0, 0, addressof(code), id(vectors.largest), addressof(wide)))
    sequencer.run_steps(words, 0, addresses, [0, [0] * 8, code, vectors.largest, wide])
    return bool(0 < words[2] == vectors.largest(21, wide))


def failures(with_language: bool = True) -> "list[str]":
    failed = [] if run_steps() else ["run_steps"]
    for module, name, known, arguments in cases(with_language):
        if answer(getattr(module, name), arguments) != known and name not in failed:
            failed.append(name)
    return failed


def kernels(node: "Any") -> "list[str]":
    """The call by which `espflock doctor` repeats the check."""
    node.about["failed_kernels"] = failed = failures()
    return failed
