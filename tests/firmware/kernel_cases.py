"""Arguments for each kernel: ordinary ones, and those at the edges of its contract."""

import itertools

import numpy as np

from espflock.models.reference.arithmetic import LOWEST, ONE, POWERS, SIGMOIDS
from espflock.models.stages.narrow_matrix import NarrowMatrix, steps_and_centres
from tests.firmware import twins

FILLS = ("noise", "highest", "lowest", "zero", "ends")


def values(count, bits, fill="noise", kind="<i4", high=None):
    """From -2**bits to `high`, by default 2**bits - 1."""
    low, high = -(1 << bits), (1 << bits) - 1 if high is None else high
    rng = np.random.default_rng([count, bits])
    choices = {"highest": [high], "lowest": [low], "zero": [0], "ends": [low, high]}
    return (
        rng.integers(low, high + 1, count) if fill == "noise" else rng.choice(choices[fill], count)
    ).astype(kind)


def room(count):
    """What a kernel overwrites must not matter."""
    return values(count, 31)


def packed(count, fill, *tail):
    return np.append(values(count, 15, fill), tail).astype("<i2")


def rows(count, fill):
    return (values(count, 15, fill) + 32768).astype("<u2")


def panels(count, fill):
    return (np.maximum(values(count, 7, fill), -127) + 128).astype("u1")


def scales(count):
    return np.resize(np.array([255, 1, 128, 77], "u1"), count)


def ratios(count, bits, fill):
    t = np.zeros((count + 15 & -16) + 2, "<i4")
    twins.prepare(count, bits, values(count, 20, fill), 0, t)
    return t


def prepare():
    for fill, (count, bits, size) in itertools.product(FILLS, [(1, 14, 3), (37, 10, 30)]):
        yield count, bits, values(count, size, fill), 0, room(50)
    for fill in FILLS:
        yield 21, 14, (in_place := values(34, 30, fill)), 0, in_place
    for fill in FILLS:
        yield 16, 14, (in_place := values(18, 31, fill)), scales(16), in_place
        yield 9, 0, (sums := values(9, 30, fill)), scales(9), sums


def product():
    for fill, inputs in [*zip(FILLS, FILLS, strict=True), ("highest", "lowest")]:
        yield panels(32 * 512, fill), ratios(512, 14, inputs), room(35), scales(35), 16, 35, 512
    yield panels(16 * 16, "noise"), ratios(1, 14, "noise"), room(1), scales(1), 0, 1, 16


def transposed():
    for fill, inputs in [*zip(FILLS, FILLS, strict=True), ("highest", "lowest")]:
        yield panels(512 * 16, fill), ratios(512, 14, inputs), room(16), 0, 512, 16
    for row, last in [(0, 16), (16, 37)]:
        yield panels(32 * 48, "noise"), ratios(37, 12, "noise"), room(48), row, last, 48


def lookup():
    for fill in FILLS:
        yield 21, 255, panels(1024, fill), 527, room(21)


def narrow_tiles(bits, tiles, fill):
    """The first 16 have every grid. Each code is one that gives an int8."""
    grids = (np.arange(16 * tiles) * 37 % 256).astype("u1")
    steps, centres = steps_and_centres(grids, bits)
    codes = values(256 * tiles, bits - 1, fill).reshape(16, -1)
    codes = np.clip(codes, -((127 + centres) // steps), (127 - centres) // steps)
    matrix = NarrowMatrix((codes * steps + centres).astype("i1"), scales(16), 0, grids[None], bits)
    return np.frombuffer(matrix.stored_weights(), "u1").copy()


def decode():
    for bits, (fill, tiles) in itertools.product((4, 5), [("noise", 2), ("ends", 16), ("zero", 1)]):
        yield narrow_tiles(bits, tiles, fill), room(64 * tiles), tiles, bits


def dots():
    for fill, (width, bits) in itertools.product(FILLS, [(2, 12), (8, 12), (16, 11), (63, 9)]):
        yield rows(3 * width, fill), values(2 * width, bits, fill), room(6), 3, width, 2


def mix():
    for fill, (width, add) in itertools.product(FILLS, [(1, True), (8, False), (11, True)]):
        out = values(2 * width + 3, 30, fill, high=2**30 - 1)
        yield rows(7 * width, fill), out, 3, values(14, 12, fill), 7, width, 2, add


def outer():
    for fill in FILLS:
        yield values(15, 30, fill), values(5, 12, fill), values(3, 12, fill), 3, 5
        yield values(5, 29, fill), values(5, 29, fill), np.array([1], "<i4"), 1, 5  # a sum of parts
    yield (own := np.array([32768, 1, 0, 777, 32768], "<i4")), own, np.array([16383], "<i4"), 1, 5


def masters(count, fill):
    return np.clip(rows(count, fill), 256, 65280)


def scale():
    for fill, (rate, clip) in itertools.product(FILLS, [(1, 1), (65535, 16)]):
        yield 33, rate, values(33, 10, fill), clip, 2, room(1)
    yield 64, 65535, np.array([32768, -32768] + [0] * 62, "<i4"), 16, 2, room(1)


def consolidate():
    for fill, pull in itertools.product(FILLS, (-1, 0, 9, 65535)):
        importance = np.maximum(masters(33, fill), 32768).astype("<u2")
        steps = values(33, 22 if pull < 0 else 30, fill)
        yield 33, pull, masters(33, fill), steps, masters(33, "ends"), importance


def descend():
    for fill, decay in itertools.product(FILLS, (0, 65535)):
        yield 33, decay, masters(33, fill), values(33, 30, "ends" if decay else fill)


def pack():
    for fill, bits in itertools.product(FILLS, (4, 30)):
        yield 9, -20, values(9, bits, fill), packed(9, "noise", 0), False
    for fill, exponent in itertools.product(FILLS, (-200, -28, 200)):
        yield 9, exponent, values(9, 31, fill), packed(9, fill, -12), True


def unpack():
    for fill, exponent in zip(FILLS, (-14, 32767, -32768, 0, 1), strict=True):
        yield 5, packed(5, fill, exponent), room(5)


def copy():
    for count, fill in enumerate(FILLS):
        yield count, packed(5, fill, -14), packed(5, "noise", 3)
    yield 5, 0, packed(5, "noise", 3)


def multiply():
    for fill in FILLS:
        yield 5, packed(5, fill, -3000), packed(5, "lowest", 7), room(5)


def narrow():
    for fill, (count, bits) in itertools.product(FILLS, [(2, 3), (300, 31)]):
        yield count, LOWEST, values(count + 1, bits, fill), 1, room(count), 12, 15
        yield count, LOWEST, values(count + 1, bits, fill), 1, room(count), 16, 60
    for least in (0, 1, 32, 33, -LOWEST):
        yield 8, least, (in_place := values(8, 31)), 0, in_place, 29, 60
    yield 0, 5, room(1), 0, room(1), 30, 60


def largest():
    for fill in FILLS:
        yield 40, values(40, 31, fill)
    yield 1, values(1, 31)


def normalise():
    settings = [(1, 0, ONE), (64, -14, ONE), (37, -24, 1 << 28), (37, -300, ONE), (37, 300, ONE)]
    for fill, (count, exponent, factor) in itertools.product(FILLS, settings):
        gain = packed(count, fill, -14, 32767, -46, (count - 1).bit_length())
        yield count, factor, packed(count, fill, exponent), gain, packed(count, fill, 1, 2, 3), room(count)


def normalise_backward():
    for arguments in normalise():
        twins.normalise(*arguments)
        count, unit = arguments[0], arguments[4]
        yield count, (count - 1).bit_length(), packed(count, "ends", -40), unit, room(count)


def swiglu():
    for fill, exponent in itertools.product(FILLS, (-90, -11, 90)):
        gate, up = packed(40, fill, exponent), packed(40, "ends", -1)
        yield 40, exponent != 90, gate, up, room(40), SIGMOIDS.astype("<u2")


def relu():
    for fill in FILLS:
        yield 9, packed(9, fill, -14), 0, room(9)
        yield 9, packed(9, fill, 0), packed(9, "ends", -1), room(9)
        yield 9, packed(9, "noise", 7), packed(9, fill, -30), room(9)


def rotate():
    steps = np.array([170891319, 17089132, 1], "<i4")
    for fill, position in itertools.product(FILLS, (0, 8191, -37)):
        yield values(12, 31, fill), position, steps, 6, 12


def remember():
    for fill, (shift, bits) in itertools.product(FILLS, [(-3, 30), (1, 30), (15, 30), (99, 31)]):
        yield 6, shift, values(8, bits, fill), 2, rows(18, "noise"), 2


def softmax():
    settings = [(1, -20, 15), (9, 20, 15), (9, -99, 15), (700, -26, 29), (90, -26, 0)]
    for fill, (count, exponent, bits) in itertools.product(FILLS, settings):
        yield count, exponent, values(2 * count, 30, fill, high=2**30), 2, POWERS.astype("<u2"), bits, False
    for fill, exponent in itertools.product(FILLS, (-26, -29)):
        yield 700, exponent, values(700, 30, fill, high=2**30), 1, POWERS.astype("<u2"), 29, True


def spread():
    """Sums that are new, crowded, far coarser than the terms, or complete."""
    states = [(5, 0, 0), (5, 32768 - 9, 1), (5, 32768 - 30, 0), (5, 32768 + 99, 0), (1, 32768 - 7, 0)]
    for fill, (count, exponent, crowded) in itertools.product(FILLS, states):
        sums = np.append([exponent, crowded], values(20, 14, fill) + 32768).astype("<u2")
        yield 4, -20, values(2 * count, 15, fill, high=2**15), values(8, 12, fill), count, 2, sums
    yield 2, -30000, values(3, 3), values(6, 3), 1, 3, np.zeros(4, "<u2")
    yield 2, 0, values(32, 15, "lowest"), values(32, 11, "lowest"), 2, 16, np.zeros(6, "<u2")


def recall():
    for fill, shift in itertools.product(FILLS, (0, 3, 99, -3, LOWEST)):
        yield 4, shift, rows(14, fill), 2, room(12), 5


def softmax_backward():
    probabilities = np.array([32768, 0, 0, 0, 8193, 8192, 1, 16384], "<i4")
    for fill in FILLS:
        yield 4, 2, probabilities, values(8, 30, fill, high=2**30)


def tally():
    for fill, by_mass in itertools.product(FILLS, (False, True)):
        yield 9, 18, values(9, 31, fill), 0, by_mass
        yield 9, 0, values(9, 26, fill), 1 << 25, by_mass


def draw():
    free = np.zeros(3, "<i4")
    for seed, stream, position in [(0, 0, 0), (2**30 - 1, 255, 8191), (12345, 1, 2)]:
        for probability in (1 << 20, 77777, 1):
            yield 512, seed, np.full(512, probability, "<i4"), 512 * probability, stream, position, free
    yield 3, 7, values(3, 0, "zero"), 1 << 29, 0, 0, free
    probabilities = np.array([5, 9, 5, 0, 5, 9], "<i4") << 20
    for seed, (before, least, ties) in itertools.product(range(4), [(0, 5, 1), (9, 5, 2), (0, 9, 0)]):
        yield 6, seed, probabilities, 30 << 20, 0, 0, np.array([before << 20, least << 20, ties], "<i4")
