"""More arguments for the kernels that use the vector unit: long enough for its loops and their tails."""

import itertools

import numpy as np

from espflock.models.reference.arithmetic import LOWEST
from tests.firmware.kernel_cases import (
    FILLS,
    narrow_tiles,
    packed,
    panels,
    ratios,
    room,
    rows,
    scales,
    values,
)


def prepare():
    for fill, (count, bits, size) in itertools.product(FILLS, [(8, 14, 14), (24, 14, 30), (19, 7, 30)]):
        yield count, bits, values(count, size, fill), 0, room(34)
    for size in range(12, 32):  # every shift, with ties
        yield 16, 14, values(16, size) & -1 << max(size - 14, 0), scales(16), room(18)
        yield 16, 10, values(16, min(size, 30)) >> 1 & -1 << size - 11, 0, room(18)


def product():
    for rows_held in range(1, 18):
        yield (
            panels(32 * 16, "noise"),
            ratios(13, 14, "noise"),
            room(rows_held),
            scales(rows_held),
            0,
            rows_held,
            16,
        )


def transposed():
    for row, last in [(0, 1), (0, 48), (32, 33)]:
        yield panels(16 * (last - row + 15 & -16), "ends"), ratios(48, 14, "ends"), room(16), row, last, 16


def decode():
    for bits in (4, 5):
        yield narrow_tiles(bits, 1, "lowest"), room(64), 1, bits


def dots():
    for fill, (width, bits) in itertools.product(FILLS, [(32, 10), (48, 9), (44, 9)]):
        yield rows(3 * width, fill), values(2 * width, bits, fill), room(6), 3, width, 2


def mix():
    for fill, (width, add) in itertools.product(FILLS, [(16, True), (20, False)]):
        out = values(2 * width + 4, 30, fill, high=2**30 - 1)
        yield rows(7 * width, fill), out, 4, values(14, 12, fill), 7, width, 2, add
    for fill, weight in itertools.product(FILLS, (32767, 32768, -32768)):
        yield rows(16, fill), room(8), 0, np.array([0, weight], "<i4"), 2, 8, 1, False


def pack():
    for fill, (count, bits) in itertools.product(FILLS, [(8, 31), (16, 15), (23, 16), (16, 0)]):
        yield count, -20, values(count, bits, fill), packed(count, "noise", 0), False
    for fill, exponent in itertools.product(FILLS, (-200, -44, -28, -27, -20, 200)):
        yield 16, exponent, values(16, 31, fill), packed(16, fill, -12), True
    edge = np.arange(0x7FFF7FFC, 0x7FFF8004, dtype="<i4")  # where rounding reaches 32768
    yield 16, 0, np.append(edge, ~edge), packed(16, "noise", 0), False


def narrow():
    for fill, (count, bits) in itertools.product(FILLS, [(8, 0), (16, 12), (21, 13), (24, 14), (16, 31)]):
        yield count, LOWEST, values(count + 4, bits, fill), 4, room(count), 12, 15
        if fill == "noise":
            yield count, LOWEST, values(count + 4, bits, fill), 4, room(count), 16, 60
    for fill, least in itertools.product(("noise", "ends"), (15, 16, 17, 30, 31, 32, 99)):
        yield 16, least, (in_place := values(16, 31, fill)), 0, in_place, 29, 60


def spread():
    states = [
        (3, 0, 0),
        (3, 32768 - 9, 1),
        (3, 32768 - 20, 0),
        (3, 32768 - 22, 0),
        (3, 32768 + 99, 0),
        (1, 32768 - 7, 0),
    ]
    for fill, (count, exponent, crowded) in itertools.product(FILLS, states):
        sums = np.append([exponent, crowded], values(16 * count, 14, fill) + 32768).astype("<u2")
        yield 16, -20, values(2 * count, 15, fill), values(32, 12, fill), count, 2, sums
    for bits, weight in [(0, 1), (3, 600), (12, 32768)]:
        sums = np.append([32768 - 20, 0], values(16, 13) + 32768).astype("<u2")
        yield 8, -20, np.array([weight, 1], "<i4"), values(8, bits), 2, 1, sums
