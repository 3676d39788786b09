"""The products, scheduled by hand. flock/kernels/products.py describes their arguments.

There are no ratios here. `prepare` leaves in `t` the odd inputs as int16, padded with ones, and then a word
that cancels the weights' 128s. Between pieces, the `out` of `transposed` holds plain sums.
"""

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from espflock.devices.native import vector_loops, vector_products
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Function, Test, Value
from espflock.devices.native.vector_function import LANES, VectorFunction
from espflock.devices.native.xtensa_function import XtensaFunction

_PANEL = 16  # Rows.
_LOW = 0  # The half of a register that MAC16 multiplies.


def _ahead(values: Iterable[Value], distance: int) -> Iterator[Value]:
    """Emits each value's instructions `distance` values before its use, so that the chip need not wait."""
    waiting: deque[Value] = deque()
    for value in values:
        waiting.append(value)
        if len(waiting) > distance:
            yield waiting.popleft()
    yield from waiting


def _loads(f: Function, kind: str, pointer: Value, indices: Iterable[int]) -> Iterator[Value]:
    return (f.load(kind, pointer, index) for index in indices)


def _total(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _clear(f: Function, out: Value, count: Value) -> None:
    word, left = f.variable(out), f.variable(count)
    if isinstance(f, VectorFunction):
        with f.when(Test(left, ">=", LANES)):
            f.clear(word, left)
    with f.sweep(word, 4, left):
        f.store("ptr32", word, 0, 0)


def _products(loads: Iterable[Value], factors: Iterable[Value]) -> Iterator[Value]:
    return _ahead((load * factor for load, factor in zip(_ahead(loads, 1), factors, strict=True)), 1)


def _add_products(sums: Sequence[Value], loads: Iterable[Value], factor: Value) -> None:
    for total, term in zip(sums, _products(loads, [factor] * len(sums)), strict=True):
        total.set(total + term)


def prepare(f: Function) -> None:
    count, bits, source, scales, t = f.parameters
    peak, left = f.variable(1), f.variable(count)
    with f.when(Test(scales, "!=", 0)):
        scaled = f.variable(t)
        with f.sweep(source, 4, count):
            value, scale = f.load("ptr32", source), f.load("ptr8", scales)
            scales.set(scales + 1)
            value = (value >> 8) * scale
            f.store("ptr32", scaled, 0, value)
            scaled.set(scaled + 4)
            if not isinstance(f, VectorFunction):  # which finds the peak sooner in a pass of its own
                peak.set(value + value ^ value | peak)
        with f.when(Test(bits, "==", 0)):
            f.leave(0)
        source.set(t)
        left.set(count if isinstance(f, VectorFunction) else 0)
    word = f.variable(source)
    if isinstance(f, VectorFunction):
        vector_loops.find_peak(f, left, source, peak)
        word.set(f.element(source, count - left, 4))
    with f.sweep(word, 4, left):
        value = f.load("ptr32", word)
        peak.set(value + value ^ value | peak)
    shift = f.variable(f.held(31) - bits)
    f.shift_to_top(peak, shift)
    up, down = f.variable(shift * -1), f.variable(shift)
    f.limit(up, 0, above=False)
    f.limit(down, 0, above=False)
    padding = f.variable(count * -1 & _PANEL - 1)
    total, odd_place = f.variable(padding), f.variable(0)
    if isinstance(f, VectorFunction):
        with f.when(Test(up, "==", 0)):
            vector_products.prepare(f, count, source, t, down, total)
    with f.sweep(source, 4, count):
        value = (f.load("ptr32", source) << up) - odd_place >> down | 1
        f.store("ptr16", t, 0, value)
        t.set(t + 2)
        total.set(total + value)
        odd_place.set(odd_place ^ 1)
    with f.sweep(t, 2, padding):
        f.store("ptr16", t, 0, 1)
    f.store("ptr32", t, 0, total * -128)
    f.leave(shift)


def _begin_product(f: Function) -> Value:
    """Moves `out` and `scales` to the first row and `last` to the end of the scales. Gives a sum's start."""
    _, t, out, scales, row, last, columns = f.parameters
    out.set(f.element(out, row, 4))
    last.set(scales + last)
    scales.set(scales + row)
    return f.load("ptr32", f.element(t, columns, 2))


def product_mac16(f: Function) -> None:
    """A row at a time. A term is a load and a multiply-accumulate, which also fetches the inputs."""
    w, t, out, scales, _, last, columns = f.parameters
    start = _begin_product(f)
    if isinstance(f, VectorFunction):
        vector_products.product(f, start)
    tiles, back = columns >> 4, columns * _PANEL - 1
    with f.loop(lambda: Test(scales, "!=", last)):
        stop = f.variable(scales + _PANEL)
        f.limit(stop, last, above=True)
        with f.loop(lambda: Test(scales, "!=", stop)):
            inputs = f.variable(t - 4)
            for m in (0, 1):
                f.emit(lambda _, pointer, m: xt.ldinc(pointer, m), inputs, m, result=inputs)
            f.emit(xt.write_accumulator, start)
            with f.sweep(w, 16 * _PANEL, tiles):
                for column, weight in enumerate(_ahead(_loads(f, "ptr8", w, range(0, 256, _PANEL)), 2)):
                    m, half = column // 2 % 2, column % 2
                    if half == _LOW:
                        f.emit(xt.mula_da, weight, m, half)
                    else:
                        f.emit(
                            lambda _, *rest: xt.mula_da_ldinc(*rest), inputs, weight, m, half, result=inputs
                        )
            scale = f.load("ptr8", scales)
            w.set(w - back)
            scales.set(scales + 1)
            f.store("ptr32", out, 0, (f.read(xt.read_accumulator) >> 8) * scale)
            out.set(out + 4)
        w.set(w + back - (_PANEL - 1))


def product_blocked(f: Function) -> None:
    """A panel at a time, with its 16 sums in registers. A term is a load, a multiply and an add."""
    w, t, out, scales, _, last, columns = f.parameters
    start = _begin_product(f)
    with f.loop(lambda: Test(scales, "!=", last)):
        sums, inputs = [f.variable(start) for _ in range(_PANEL)], f.variable(t)
        with f.sweep(w, 2 * _PANEL, columns >> 1):
            for column in range(2):
                x, first = f.load("signed16", inputs, column), column * _PANEL
                _add_products(sums, _loads(f, "ptr8", w, range(first, first + _PANEL)), x)
            inputs.set(inputs + 4)
        for row, total in enumerate(sums):
            scale = f.load("ptr8", scales)
            scales.set(scales + 1)
            f.store("ptr32", out, row, (total >> 8) * scale)
            f.leave_if(Test(scales, "==", last))
        out.set(out + 4 * _PANEL)


def transposed(f: Function) -> None:
    """A panel at a time, with its 16 inputs in registers: two to a register for MAC16."""
    w, t, out, row, last, columns = f.parameters
    with f.when(Test(row, "==", 0)):
        _clear(f, out, columns)
    if isinstance(f, VectorFunction):
        vector_products.transposed(f)
    with f.loop(lambda: Test(row, "<", last)):
        first, word = f.element(t, row, 2), f.variable(out)
        if isinstance(f, XtensaFunction):
            excess = _total(_ahead(_loads(f, "signed16", first, range(_PANEL)), 1)) << 7
            inputs = list(_loads(f, "ptr32", first, range(_PANEL // 2)))
        else:
            inputs = list(_loads(f, "signed16", first, range(_PANEL)))
            excess = _total(inputs) << 7
        with f.sweep(w, _PANEL, columns):
            total, weights = f.load("ptr32", word) - excess, _loads(f, "ptr8", w, range(_PANEL))
            if isinstance(f, XtensaFunction):
                f.emit(xt.write_accumulator, total)
                for index, weight in enumerate(_ahead(weights, 2)):
                    f.emit(xt.mula_aa, inputs[index // 2], weight, index % 2)
                total = f.read(xt.read_accumulator)
            else:
                total = sum(_products(weights, inputs), total)
            f.store("ptr32", word, 0, total)
            word.set(word + 4)
        row.set(row + _PANEL)


def _blocks(f: Function, column: Value, width: Value, sizes: Sequence[int]) -> Iterator[int]:
    """Moves `column` on up to `width`, by the largest blocks that fit. Gives a block's size."""
    for size in sizes:
        with f.loop(lambda: Test(width, ">=", column + size)):  # noqa: B023
            yield size
            column.set(column + size)


def dots(f: Function) -> None:
    """A block of `x`, which is narrowed and so fits 16 bits, stays in registers while the rows go by."""
    rows, x, out, count, width, vectors = f.parameters
    _clear(f, out, count * vectors)
    stride = width * 2
    with f.loop(lambda: Test(vectors, "!=", 0)):
        column = f.variable(0)
        if isinstance(f, VectorFunction):
            vector_products.dots(f, column, stride)
        for size in _blocks(f, column, width, (8, 1)):
            row, word = f.variable(f.element(rows, column, 2)), f.variable(out)
            inputs = list(_loads(f, "ptr32", x, range(size)))
            with f.sweep(word, 4, count):
                total, values = f.load("ptr32", word), _loads(f, "ptr16", row, range(size))
                if isinstance(f, XtensaFunction):
                    f.emit(xt.write_accumulator, total)
                    for value, factor in zip(_ahead(values, 1), inputs, strict=True):
                        f.emit(xt.mula_aa, factor, value - 32768, _LOW)
                    total = f.read(xt.read_accumulator)
                else:
                    total = sum(_products(values, inputs), total - (_total(inputs) << 15))
                f.store("ptr32", word, 0, total)
                row.set(row + stride)
            x.set(x + 4 * size)
        out.set(f.element(out, count, 4))
        vectors.set(vectors - 1)


def mix(f: Function) -> None:
    """A block of `out` stays in registers while the rows go by. A share can be 32768, too much for MAC16."""
    rows, out, first, weights, count, width, vectors, add = f.parameters
    out.set(f.element(out, first, 4))
    with f.when(Test(add, "==", 0)):
        _clear(f, out, width * vectors)
    stride = width * 2
    with f.loop(lambda: Test(vectors, "!=", 0)):
        column = f.variable(0)
        if isinstance(f, VectorFunction):
            with f.when(Test(width, ">=", LANES)):
                vector_products.mix(f, column, stride)
        excess, word = f.variable(0), f.variable(weights)
        with f.when(Test(column, "!=", width)), f.sweep(word, 4, count):
            excess.set(excess + f.load("ptr32", word))
        excess.set(excess << 15)
        for size in _blocks(f, column, width, (4, 1)):
            row = f.variable(f.element(rows, column, 2))
            word.set(weights)
            sums = [f.variable(value - excess) for value in _ahead(_loads(f, "ptr32", out, range(size)), 1)]
            with f.sweep(word, 4, count):
                _add_products(sums, _loads(f, "ptr16", row, range(size)), f.load("ptr32", word))
                row.set(row + stride)
            for index, total in enumerate(sums):
                f.store("ptr32", out, index, total)
            out.set(out + 4 * size)
        weights.set(f.element(weights, count, 4))
        vectors.set(vectors - 1)


def outer(f: Function) -> None:
    total, x, weights, count, width = f.parameters
    with f.loop(lambda: Test(count, "!=", 0)):
        weight, word = f.load("ptr32", weights), f.variable(x)
        for size, trips in ((4, width >> 2), (1, width & 3)):
            with f.sweep(word, 4 * size, trips):
                for index, term in enumerate(
                    _products(_loads(f, "ptr32", word, range(size)), [weight] * size)
                ):
                    f.store("ptr32", total, index, f.load("ptr32", total, index) + term)
                total.set(total + 4 * size)
        weights.set(weights + 4)
        count.set(count - 1)


def product(f: Function) -> None:
    (product_mac16 if isinstance(f, XtensaFunction) else product_blocked)(f)


GENERATORS: dict[str, Callable[[Function], None]] = {
    each.__name__: each for each in (prepare, product, transposed, dots, mix, outer)
}
