"""The integer steps, one function for each kernel, on many tokens at once.

The last axis is a vector and the ones before it count vectors. An exponent has a last axis of length 1.
Values are held in int64, and `word` asserts that they would fit a board's 32 bits.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from espflock.models.adapter import MASTER_LIMIT

if TYPE_CHECKING:
    from espflock.models.stages.norm import Norm

Ints = NDArray[np.int64]
Amount = Ints | int

LOWEST = -(1 << 20)
NOTHING = -16384  # The exponent of a gradient of zeros: below any real one, with room to fall in an int16.
ONE = (1 << 29) - 1

_MAX_GAP = 256 << 12

# No entry lies near enough to a half for the platform's `exp` to matter.
POWERS: Ints = np.rint(32768 * np.exp2(-np.arange(256) / 256)).astype(np.int64)
SIGMOIDS: Ints = np.rint(32768 / (1 + np.exp(-np.arange(129) / 8))).astype(np.int64) - 16384


class Vector(NamedTuple):
    """Stands for `values * 2**exponent`."""

    values: Ints
    exponent: Ints


def ceil_log2(count: int) -> int:
    return (count - 1).bit_length()


def word(values: Ints, bits: int = 31) -> Ints:
    if values.size:  # on short arrays, argmin takes a fraction of the time of min
        lowest, highest = values.item(values.argmin()), values.item(values.argmax())
        assert -(1 << bits) <= lowest and highest < 1 << bits, "overflow"
    return values


def exact_product(a: NDArray[Any], b: NDArray[Any]) -> Ints:
    """float64 carries these sums exactly, and is much faster than numpy's integer product."""
    return word((a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False)).astype(np.int64))


def total(values: Ints) -> Ints:
    return word(values.sum(axis=-1, keepdims=True))


def bit_length(values: Amount) -> Ints:
    return np.asarray(np.frexp(values)[1], np.int64)


def magnitude(values: Ints) -> Ints:
    """One less than the absolute value of a negative number, so -2**n has n bits."""
    return values ^ (values >> 63)


def peak_bits(values: Ints) -> Ints:
    return bit_length(word(magnitude(values).max(axis=-1, keepdims=True, initial=0)))


def down(values: Ints, shift: Amount) -> Ints:
    return values >> np.minimum(shift, 31)


def rounded(values: Ints, shift: Amount) -> Ints:
    """`values / 2**shift`, with halves rounded up. The shift may be negative."""
    return word((values << np.maximum(1 - shift, 0) >> np.minimum(np.maximum(shift - 1, 0), 31)) + 1) >> 1


def add(wide: Vector, x: Vector) -> Vector:
    exponent = np.maximum(wide.exponent + 1, x.exponent - 15)
    values = down(wide.values, exponent - wide.exponent) + down(x.values << 15, exponent - x.exponent + 15)
    return Vector(word(values), exponent)


def pack(wide: Vector, onto: Vector | None = None) -> Vector:
    """Rounds `wide`, or its sum with a packed vector, to 16 bits."""
    values, exponent = wide if onto is None else add(wide, onto)
    shift = peak_bits(values) - 15
    return Vector(np.minimum(rounded(values, shift), 32767), word(exponent + shift, 15))


def unpack(x: Vector) -> Vector:
    return Vector(x.values << 15, x.exponent - 15)


def multiply(a: Vector, b: Vector) -> Vector:
    return Vector(word(a.values * b.values), a.exponent + b.exponent)


def narrowing(values: Ints, bits: int = 12, mass: int = 15, count: Amount | None = None) -> Ints:
    """The shift that brings each magnitude within 2**bits, and their sum within 2**mass.

    `count` is the number of elements, where the rest are zeros that a board never sees.
    """
    magnitudes = magnitude(values)
    peak = bit_length(word(magnitudes.max(axis=-1, keepdims=True, initial=0)))
    coarse = np.maximum(peak - 13, 0)
    bound = word(total(magnitudes >> coarse) + (values.shape[-1] if count is None else count))
    return np.maximum(peak - bits, bit_length(bound) + coarse - mass)


def narrow(wide: Vector) -> Vector:
    shift = narrowing(wide.values)
    return Vector(rounded(wide.values, shift), wide.exponent + shift)


def make_room(sums: Vector, weights: Vector, count: Amount | None = None) -> tuple[Vector, Ints]:
    """`sums` at an exponent that the narrowed `weights` can share, and those weights."""
    exponent = np.maximum(sums.exponent, weights.exponent + narrowing(weights.values, count=count))
    raised = np.where(
        exponent > sums.exponent, rounded(sums.values, np.maximum(exponent - sums.exponent, 1)), sums.values
    )
    return Vector(raised, exponent), rounded(weights.values, exponent - weights.exponent)


def prepare(wide: Vector, bits: int) -> Vector:
    """Rounds to the nearest odd number. Ties go up at even places and down at odd ones."""
    shift = peak_bits(wide.values) - bits
    values = (wide.values << np.maximum(-shift, 0)) - (np.arange(wide.values.shape[-1]) & 1)
    return Vector(word(values) >> np.maximum(shift, 0) | 1, wide.exponent + shift)


def normalise(x: Vector, norm: "Norm", factor: int = ONE) -> tuple[Vector, Vector]:
    """The unit vector, times `factor / 2**29`, and the number that `x` was multiplied by."""
    squares = total(x.values * x.values >> ceil_log2(x.values.shape[-1]))
    gap = 2 * x.exponent - norm.epsilon_exponent
    lift = np.maximum(1 - gap >> 1, 0)
    squares = word(down(squares, 2 * lift) + down(np.array(norm.epsilon << 15), gap + 2 * lift)) >> 2 | 1
    spare = 30 - bit_length(squares) >> 1
    inverse = factor // np.sqrt(squares << 2 * spare).astype(np.int64)
    lift += 1 - spare
    unit = word(x.values * inverse + 16384 >> 15, 15)
    return Vector(unit, -14 - lift), Vector(inverse, word(-29 - lift - x.exponent, 15))


def normalise_backward(gradient: Vector, unit: Vector, inverse: Vector) -> Vector:
    shift = ceil_log2(gradient.values.shape[-1])
    along = down(total(gradient.values * unit.values >> shift), -unit.exponent)
    across = gradient.values - down(word(unit.values * along), -unit.exponent)
    coarse = shift + 3 >> 1
    return Vector(word(across * (inverse.values >> coarse)), gradient.exponent + inverse.exponent + coarse)


def swiglu(gate: Vector, up: Vector) -> tuple[Vector, Vector, Vector]:
    """silu(gate) * up, its gradient by `up`, and its gradient by `gate`."""
    sign = np.where(gate.values < 0, -1, 1)
    z = np.minimum(np.abs(gate.values) << 15 >> np.clip(5 - gate.exponent, 0, 31), 16383)  # Q10
    low, high = SIGMOIDS[z >> 7], SIGMOIDS[(z >> 7) + 1]
    sigmoid = 16384 + sign * (low + ((high - low) * (z & 127) >> 7))
    silu = Vector(word(gate.values * sigmoid + 16384 >> 15, 15), gate.exponent)
    gradient = ((sign * z * sigmoid >> 15) * (32768 - sigmoid) >> 11) + (sigmoid >> 1)  # Q14
    return multiply(silu, up), silu, Vector(word(gradient * up.values + 16384 >> 15, 15), up.exponent + 1)


def _cosine(phase: Ints) -> Ints:
    """From 2**-17 turns to Q14."""
    x = np.abs(phase % 0x20000 - 0x10000) - 0x8000
    square = x * x >> 15
    return word((51455 + (((2355 * square >> 15) - 21041) * square >> 15)) * x + 32768) >> 16


def _split_product(a: Ints, b: Ints) -> Ints:
    """`a * b / 2**15`, rounded down. A board gets it exactly by splitting `a` in two."""
    return word(word(a) * b >> 15)


def rotate(wide: Vector, steps: Ints, positions: Ints) -> Vector:
    """`wide` is (..., tokens, width), and `positions` is (tokens, 1)."""
    phase = (positions * steps >> 13)[:, None]
    cosine, sine = _cosine(phase), _cosine(phase - 0x8000)
    pairs = word(wide.values).reshape(*wide.values.shape[:-1], -1, len(steps), 2)
    a, b = pairs[..., 0], pairs[..., 1]
    turned = word(np.stack([a * cosine - b * sine, a * sine + b * cosine], -1) >> 15)  # as `_split_product`
    return Vector(turned.reshape(wide.values.shape), wide.exponent + 1)


def remember(wide: Vector, exponent: int) -> Ints:
    """Only an adapter that has diverged can saturate it, or ask for a shift below 1."""
    return np.clip(rounded(wide.values, np.maximum(exponent - wide.exponent, 1)), -32768, 32767)


def powers_of(scores: Vector, seen: NDArray[np.bool_] | bool = True) -> Ints:
    """2**(score - top score) in Q30."""
    shift = np.clip(-8 - scores.exponent, 1, 31)
    top = np.where(seen, scores.values, -(1 << 31)).max(axis=-1, keepdims=True)
    gap = np.minimum(word(top - scores.values + (1 << shift - 1), 32) >> shift, 8191)  # Q8
    gap = np.where(seen, gap, 8191)
    powers: Ints = POWERS[gap & 255] << 15 >> (gap >> 8)
    return powers


def softmax(
    scores: Vector, bits: int, seen: NDArray[np.bool_] | bool = True, fine: bool = False
) -> tuple[Ints, Ints]:
    """Probabilities in Q`bits` of the `seen` scores, and the sum of 2**(score - top score) in Q14.

    Only `fine` ones count the powers' bits below 2**-15. They are most of a learned task's gradient.
    """
    powers = powers_of(scores, seen)
    mass = np.minimum(powers.sum(axis=-1, keepdims=True) >> 15, 65535 << 15)  # which only more scores exceed
    halvings = np.maximum(bit_length(mass - 1) - 16, 0)
    inverse = (1 << 29) // -(-mass >> halvings)
    drop = 29 - bits + halvings
    probabilities = _split_product(powers, inverse) if fine else (powers >> 15) * inverse
    return word(probabilities + (1 << drop >> 1)) >> drop, mass >> 1


def softmax_backward(probabilities: Ints, gradients: Vector) -> Vector:
    halved = gradients.values >> 1
    mean = total(_split_product(halved, probabilities))
    by_base_2 = probabilities * 22713 + 16384 >> 15  # ln 2
    return Vector(_split_product(halved - mean, by_base_2), gradients.exponent + 1)


def spread_exponent(weights: Ints, vectors: Ints, exponent: Ints) -> Ints:
    """One that keeps within 2**13 the sums, over the last axis but one, of each weight times its vector."""
    bound = word((np.abs(weights).max(axis=-1) * np.abs(vectors).max(axis=-1)).sum(axis=-1))
    return np.maximum(exponent + np.maximum(bit_length(bound) - 13, 0)[..., None, None], NOTHING)


def add_terms(sums: Vector, crowded: Ints, terms: Vector, needed: Ints) -> tuple[Vector, Ints]:
    """Rows of 16-bit sums under one rising exponent, and 1 if they are so large that it must rise next."""

    def at(exponent: Ints, vector: Vector) -> Ints:
        shift = np.minimum(exponent - vector.exponent, 30)
        values: Ints = vector.values + (1 << shift >> 1) >> shift
        return values

    raised = np.maximum(needed, sums.exponent + crowded)
    values = at(raised, sums) + at(raised, terms)
    return Vector(values, raised), word(magnitude(values).max(axis=(-2, -1), keepdims=True), 15) >> 14


def spread(weights: Vector, vectors: Vector) -> Vector:
    """The gradients of a window's keys or values, as (..., KV heads, tokens, head size).

    Each query, last first, adds its heads' `vectors`, times their `weights` for a position, to that
    position's sums. Both are (..., KV heads, tokens, heads that share one, positions or head size).
    """
    *heads, tokens, _, size = vectors.values.shape
    offered = weights.exponent + vectors.exponent
    needed = spread_exponent(weights.values, vectors.values, offered)
    by_position, by_head = weights.values.swapaxes(-2, -1).astype(float), vectors.values.astype(float)
    rows = Vector(np.zeros((*heads, tokens, size), np.int64), np.zeros((*heads, tokens, 1), np.int64))
    sums, crowded = Vector(rows.values, np.full((*heads, 1, 1), -32768)), np.zeros((*heads, 1, 1), np.int64)
    for token in reversed(range(tokens)):
        own = np.s_[..., token, :, :]
        terms = (by_position[..., token, : token + 1, :] @ by_head[own]).astype(np.int64)
        seen = Vector(sums.values[..., : token + 1, :], sums.exponent)
        sums, crowded = add_terms(seen, crowded, Vector(terms, offered[own]), needed[own])
        rows.values[..., token, :], rows.exponent[..., token, :] = (each[..., -1, :] for each in sums)
    return rows


def joined(heads: Ints) -> Ints:
    """From (..., KV heads, tokens, elements) to (..., tokens, the elements of all)."""
    return heads.swapaxes(-3, -2).reshape(*heads.shape[:-3], heads.shape[-2], -1)


def side_by_side(heads: Vector) -> Vector:
    """From the heads of `spread` to wide vectors, each at the exponent of its coarsest head."""
    exponent = heads.exponent.max(axis=-3, keepdims=True)
    return Vector(joined(down(heads.values << 15, exponent - heads.exponent)), joined(exponent) - 15)


def cross_entropy(logits: Vector, targets: Ints, fine: bool = False) -> tuple[Ints, Ints]:
    """Each row's loss in Q12 nats, and its probabilities in Q29. The logits are base 2."""
    gap = (logits.values.max(axis=1) >> 1) - (logits.values[np.arange(len(targets)), targets] >> 1)
    shift = -13 - logits.exponent[:, 0]
    gap = np.minimum(down(gap, np.maximum(shift, 0)) << np.clip(-shift, 0, 9), _MAX_GAP)
    probabilities, mass = softmax(logits, 29, fine=fine)
    bits = gap + _log2(mass[:, 0])
    return word(bits * 355, 30) - (bits * 7 >> 6) + 256 >> 9, probabilities  # times ln 2


def _log2(values: Ints) -> Ints:
    """From Q14 to Q12."""
    whole = bit_length(values) - 15
    fraction = (values >> whole) - 16384
    series = np.full_like(fraction, 1389)
    for coefficient in (5335, 11141, 23577):
        series = coefficient - (series * fraction >> 14)
    return word((whole << 12) + (series * fraction + 32768 >> 16))


def keep(probabilities: Ints, wanted: int, by_mass: bool) -> Ints:
    """The largest probabilities, the first of equals, until their number or their sum reaches `wanted`."""
    order = np.argsort(-probabilities, kind="stable")
    counted = probabilities[order] if by_mass else np.ones_like(probabilities)
    kept = probabilities.copy()
    kept[order[np.cumsum(counted) - counted >= wanted]] = 0
    return kept


def draw(probabilities: Ints, mass: int, seed: int, stream: int, position: int, otherwise: int) -> int:
    state = seed
    for salt in [stream + 0x1E3779B9] * 2 + [position + 0x297A2D39] * 4:
        state = ((state ^ state >> 15) * 0x2C1B3C6D + salt) % (1 << 30)
    high, low = divmod(state >> 1, 1 << 14)
    point = (high * mass >> 15) + (low * (mass >> 15) >> 14)
    index = int(np.searchsorted(np.cumsum(probabilities), point, side="right"))
    return index if index < len(probabilities) else otherwise


def scale(gradient: Ints, rate: int, clip: int) -> Ints:
    """Q14 steps: the rate for a gradient of mean magnitude, and at most `clip` times that."""
    mean = total(np.abs(gradient).ravel()).item() // gradient.size + 1
    return word(np.clip(gradient, -clip * mean, clip * mean) * ((rate << 10) // mean))


def gain_importance(importance: Ints, steps: Ints) -> Ints:
    return np.minimum(importance + (word(rounded(steps, 14) ** 2) + 32 >> 6), MASTER_LIMIT)


def pull_back(steps: Ints, moved: Ints, importance: Ints, pull: int) -> Ints:
    return word(steps + moved * np.clip(word(importance * pull) >> 8, 0, 8192))


def descend(masters: Ints, steps: Ints, decay: int) -> Ints:
    change = word(steps + (word(masters * decay) >> 6) + 8192) >> 14
    return np.clip(masters - change, -MASTER_LIMIT, MASTER_LIMIT)
