"""The vector unit's part of loops in the kernels' viper source. The translated loop does what is left.

Each function's parameters name the kernel's variables that it needs. One for a loop that counts down also
gets `left`, the number of elements. It takes some from the start, and lowers that number.
"""

import functools
import operator
from collections.abc import Callable

from espflock.devices.native import pie
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Test, Value
from espflock.devices.native.vector_decoding import decode
from espflock.devices.native.vector_function import BLOCK, LANES, A, B, C, VectorFunction


def find_peak(f: VectorFunction, left: Value, source: Value, peak: Value) -> None:
    """Only the highest bit of `peak` matters, so the largest magnitudes can stand for all."""
    highest, lowest = 3, 4
    with f.aligned(source):
        word = f.variable(source)
        f.q(pie.zero_q, highest)
        f.q(pie.zero_q, lowest)
        with f.blocks(left):
            f.load_wide(word)
            for each in (A, B):
                f.q(pie.vmax_32, highest, highest, each)
                f.q(pie.vmin_32, lowest, lowest, each)
        f.q(pie.notq, lowest, lowest)
        f.q(pie.vmax_32, highest, highest, lowest)
        peak.set(functools.reduce(operator.or_, f.words(highest)) << 1 | peak)


def _load_raised(f: VectorFunction, word: Value) -> None:
    """A and B get eight elements, shifted up by SAR, which must bring none beyond 32 bits."""
    f.load_wide(word)
    for each in (A, B):
        f.q(pie.vsl_32, each, each)


def _begin_rounding(f: VectorFunction, half: int, signs: int, shift: Value) -> None:
    """Fills two registers for `_round`. A shift may be up to 16, whose half only fits as a negative."""
    f.broadcast(half, (f.held(1) << shift >> 1) * -1)
    f.broadcast(signs, 0x1FFFF, bits=32)  # -1 and 1


def _round(f: VectorFunction, values: int, half: int, signs: int, shift: Value) -> None:
    f.q(pie.zero_qacc)
    f.q(pie.vsmulas, half, signs, 0)
    f.q(pie.vsmulas, values, signs, 1)
    f.q(pie.srcmb, values, shift, 0)


def _weigh(f: VectorFunction, left: Value, source: Value, up: Value, down: Value, total: Value) -> None:
    """`narrow` counts at most 13 bits of an element, so they lie in its upper half once it is raised."""
    zero, ones, counted = range(3, 6)
    with f.aligned(source):
        word, dropped = f.variable(source), up + down - 16
        f.q(pie.zero_q, zero)
        f.broadcast(ones, 1)
        f.broadcast(counted, f.held(-1) << dropped)
        f.q(pie.zero_accx)
        f.emit(xt.ssr, up)
        with f.blocks(left):
            _load_raised(f, word)
            f.q(pie.vunzip_16, A, B)
            f.q(pie.less_16, A, B, zero)
            f.q(pie.xorq, B, B, A)
            f.q(pie.andq, B, B, counted)
            f.q(pie.dot, B, ones)
        total.set(total + f.binary(">>u", f.read(pie.read_accx), dropped))


def _narrow(f: VectorFunction, left: Value, source: Value, out: Value, up: Value, down: Value) -> None:
    with f.aligned(source, out):
        word, result = f.variable(source), f.variable(out)
        with f.when(Test(down, ">=", 16)):
            _narrow_to_halves(f, left, word, result, up, down - 15)
        with f.otherwise():
            _narrow_to_words(f, left, word, result, up, down)


def _narrow_to_halves(
    f: VectorFunction, left: Value, word: Value, out: Value, up: Value, shift: Value
) -> None:
    """No bit of a raised element's lower half matters."""
    zero, half, signs = range(3, 6)
    f.q(pie.zero_q, zero)
    _begin_rounding(f, half, signs, shift)
    f.emit(xt.ssr, up)
    with f.blocks(left):
        _load_raised(f, word)
        f.q(pie.vunzip_16, A, B)
        _round(f, B, half, signs, shift)
        f.q(pie.less_16, A, B, zero)
        f.q(pie.vzip_16, B, A)
        f.store_wide(out, B, A)


def _narrow_to_words(f: VectorFunction, left: Value, word: Value, out: Value, up: Value, down: Value) -> None:
    """Rounding adds the last bit that the shift drops."""
    last_bit, one, *registers = range(3, 7)
    f.broadcast(last_bit, f.held(1) << down, bits=32)
    f.broadcast(one, 1, bits=32)
    shift_down = f.shifter(down + 1, *registers)
    with f.repeat((left >> 3) * 2):
        f.q(pie.vld, A, word, BLOCK)
        f.emit(xt.ssr, up)
        f.q(pie.vsl_32, A, A)
        f.q(pie.andq, B, A, last_bit)
        f.q(pie.vmin_32, B, B, one)
        shift_down(A)
        f.q(pie.vadds_32, A, A, B)
        f.q(pie.vst, A, out, BLOCK)
    left.set(left & LANES - 1)


def _add_packed(f: VectorFunction, left: Value, source: Value, x: Value, down: Value, own: Value) -> None:
    """A packed element goes into the upper half of a word, which is one bit too high."""
    with f.aligned(source):
        word, halves, amount = f.variable(source), f.variable(x), f.variable(own + 1)
        f.limit(amount, 31, above=True)
        shift_wide, shift_packed = f.shifter(down, 3, 4), f.shifter(amount, 5, 6)
        with f.blocks(left):
            [packed] = f.vectors(halves, 1, BLOCK, aligned=False)
            f.q(pie.zero_q, B)
            f.q(pie.vzip_16, B, packed)
            shift_packed(B, packed)
            for each in (B, packed):
                f.q(pie.vld, C, word, 0)
                shift_wide(C)
                f.q(pie.vadds_32, C, C, each)
                f.q(pie.vst, C, word, BLOCK)


def _pack(f: VectorFunction, left: Value, source: Value, x: Value, up: Value) -> None:
    limit, half, previous = range(3, 6)
    with f.aligned(source), f.writing(x, previous) as write:
        word = f.variable(source)
        f.broadcast(limit, 0x7FFF)  # The most that does not round to 32768.
        f.broadcast(half, 0x8000, bits=32)
        f.emit(xt.ssr, up)
        with f.blocks(left):
            _load_raised(f, word)
            for each in (A, B):
                f.q(pie.vmin_32, each, each, limit)
                f.q(pie.vadds_32, each, each, half)
            f.q(pie.vunzip_16, A, B)
            write(B)


def _spread(
    f: VectorFunction,
    weights: Value, vectors: Value, count: Value, group: Value, width: Value, stride: Value,
    row: Value, last: Value, own: Value, down: Value, peak: Value,
) -> None:  # fmt: skip
    """It takes all rows, or none."""
    offset, half, signs, crowded, previous = range(3, 8)
    with f.aligned(vectors, width >> 1), f.small_weights(weights, count * group):
        # The terms' half has up to 30 bits, so it is a product.
        factors = (f.held(-1) << (down >> 1)), (f.held(1) << (down + 1 >> 1) >> 1) * -1
        shift = f.variable(own)
        f.limit(shift, 16, above=True)  # which already leaves only zeros
        _begin_rounding(f, half, signs, shift)
        f.broadcast(offset, -0x8000)
        f.q(pie.zero_q, crowded)
        rest, end = width - BLOCK, vectors + width
        f.emit(xt.ssai, 1)
        with f.writing(row, previous) as write, f.loop(lambda: Test(weights, "!=", last)):
            column = f.variable(vectors)
            with f.loop(lambda: Test(column, "!=", end)):
                [sums] = f.vectors(row, 1, BLOCK, aligned=False)
                f.q(pie.xorq, sums, sums, offset)
                _round(f, sums, half, signs, shift)
                f.q(pie.zero_qacc)
                for each, factor in zip((B, C), factors, strict=True):
                    f.broadcast(each, factor)
                f.q(pie.vmulas, B, C)
                x, weight = f.variable(column), f.variable(weights)
                with f.repeat(group):
                    f.q(pie.vld, B, x, BLOCK)
                    f.q(pie.vld_xp, C, x, rest)
                    f.q(pie.vunzip_16, B, C)
                    f.q(pie.vldbc_16_xp, C, weight, stride)
                    f.q(pie.vmulas, B, C)
                f.q(pie.srcmb, B, down, 0)
                f.q(pie.vadds_16, sums, sums, B)
                f.q(pie.vsr_32, B, sums)  # A sum has reached 2**14 where its two highest bits differ.
                f.q(pie.xorq, B, B, sums)
                f.q(pie.orq, crowded, crowded, B)
                f.q(pie.xorq, sums, sums, offset)
                write(sums)
                column.set(column + 4 * LANES)
            weights.set(weights + 4)
        both = functools.reduce(operator.or_, f.words(crowded))
        peak.set((both >> 16 | both) & 1 << 14)


# By the last statement of the loop.
LOOPS: dict[str, Callable[..., None]] = {
    "peak = v + v ^ v | peak": find_peak,
    "total = (v >> 31 ^ v) + total": _weigh,
    "out[i] = (source[i] << up >> down) + 1 >> 1": _narrow,
    "source[i] = (source[i] << spare >> down) + v": _add_packed,
    "x[i] = (v + 32768 >> 16) * -1 + v": _pack,
    "weights = ptr32(int(weights) + 4)": _spread,
    "tiles -= 1": decode,
}
