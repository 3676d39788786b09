"""The vector unit's part of each product. It moves the variables on, and products.py does what is left."""

from collections.abc import Iterator

from espflock.devices.native import pie
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Test, Value
from espflock.devices.native.vector_function import BLOCK, LANES, QACC_BYTES, A, B, C, VectorFunction

_PANEL = 16  # Rows, and so a column is one vector.


def prepare(f: VectorFunction, left: Value, source: Value, t: Value, down: Value, total: Value) -> None:
    """For inputs that are not shifted up. It takes an even number of them."""
    ties, mask, sign, undo, ones = range(3, 8)
    with f.aligned(source, t):
        # Of a shifted input's low half, only the bits from below the input's own sign count.
        kept = f.variable(f.held(31) - down)
        f.limit(kept, 15, above=True)
        top = f.held(1) << kept
        f.broadcast(mask, top + top - 2)
        f.broadcast(sign, top & 0x7FFF)
        f.broadcast(undo, f.held(1) - (top & 0x7FFF))  # It also makes the result odd.
        f.broadcast(ones, 1)
        f.q(pie.zero_q, ties)
        f.q(pie.notq, A, ties)
        f.q(pie.vzip_16, ties, A)
        f.q(pie.vzip_16, ties, A)  # 0, -1, 0, -1
        f.q(pie.zero_accx)
        f.emit(xt.ssr, down)
        with f.blocks(left):
            f.load_wide(source)
            for each in (A, B):
                f.q(pie.vadds_32, each, each, ties)
                f.q(pie.vsr_32, each, each)
            f.q(pie.vunzip_16, A, B)
            f.q(pie.andq, A, A, mask)
            f.q(pie.xorq, A, A, sign)
            f.q(pie.vadds_16, A, A, undo)
            f.q(pie.dot, A, ones)
            f.q(pie.vst, A, t, BLOCK)
        total.set(total + f.read(pie.read_accx))


def _upper_words(f: VectorFunction, half: Value) -> Iterator[list[Value]]:
    """For each of the four sums in a half of two stored QACCs: bits 8 to 39 in both."""
    words = [f.load("ptr32", half, at) for at in (0, QACC_BYTES // 4)]
    for lane in range(1, 4):
        lower, words = words, [f.load("ptr32", half, at + lane) for at in (0, QACC_BYTES // 4)]
        f.emit(xt.ssai, 8 * lane)
        yield [f.read(xt.src, high, low) for high, low in zip(words, lower, strict=True)]
    yield [f.load("ptr32", half, at + 4) for at in (0, QACC_BYTES // 4)]


def product(f: VectorFunction, start: Value) -> None:
    """A lane holds two rows' weights. One pass sums the even row alone, and one adds 256 times the odd.

    The loads of inputs run 32 bytes ahead, for which `t` has room.
    """
    w, t, out, scales, _, last, columns = f.parameters
    low_bytes, top_bits, *inputs = range(3, 7)
    with f.aligned(w, t):
        f.broadcast(low_bytes, 0xFF)
        f.broadcast(top_bits, -0x8000)
        room, start = f.room(2 * QACC_BYTES), start >> 8  # An even number of odd inputs leaves no remainder.
        with f.loop(lambda: Test(scales, "<u", last)):
            passes = (f.variable(w), pie.andq, low_bytes, QACC_BYTES), (w, pie.xorq, top_bits, -QACC_BYTES)
            for weights, logic, mask, step in passes:
                word = f.variable(t)
                f.q(pie.zero_qacc)
                f.load_wide(word, *inputs)
                with f.repeat(columns >> 4):
                    f.load_wide(weights)
                    for column in range(16):
                        held = (A, B)[column % 2]
                        ahead = (held, weights) if column < 14 else (inputs[column % 2], word)
                        f.q(logic, C, held, mask)
                        f.q(pie.vsmulas_ld, *ahead, C, inputs[column // LANES], column % LANES)
                f.move_sums(pie.STORE_QACC, room, step)
            half, end = f.variable(room), room + QACC_BYTES
            with f.loop(lambda: Test(half, "!=", end)):
                left = last - scales
                for lane, (even, both) in enumerate(_upper_words(f, half)):
                    for row in (2 * lane, 2 * lane + 1):
                        with f.when(Test(left, ">=", row + 1)):
                            scale = f.load("ptr8", scales, row)
                            f.store(
                                "ptr32", out, row, (both - even >> 8 if row % 2 else even + start) * scale
                            )
                scales.set(scales + LANES)
                out.set(out + 4 * LANES)
                half.set(half + QACC_BYTES // 2)
        scales.set(last)


def transposed(f: VectorFunction) -> None:
    """A column at a time, down through all panels. As in `product`, the loads of inputs run ahead."""
    w, t, out, row, last, columns = f.parameters
    inputs, first = (3, 4), f.element(t, row, 2)
    with f.aligned(w, first):
        panels, stride, word = last - row + (_PANEL - 1) >> 4, columns * _PANEL, f.variable(first)
        f.broadcast(B, -128)
        f.q(pie.zero_accx)
        with f.repeat(panels + panels):
            f.q(pie.vld, A, word, BLOCK)
            f.q(pie.dot, A, B)
        start, end, sums = f.read(pie.read_accx), w + stride, f.variable(out)
        with f.loop(lambda: Test(w, "!=", end)):
            weights = f.variable(w)
            word.set(first)
            f.q(pie.zero_accx)
            f.load_wide(word, *inputs)
            with f.repeat(panels):
                f.q(pie.vld_xp, A, weights, stride)
                f.q(pie.zero_q, B)
                f.q(pie.vzip_8, A, B)
                for half, held in zip((A, B), inputs, strict=True):
                    f.q(pie.dot_ld, held, word, BLOCK, half, held)
            total = f.load("ptr32", sums)
            w.set(w + _PANEL)
            f.store("ptr32", sums, 0, total + start + f.read(pie.read_accx))
            sums.set(sums + 4)
        row.set(last)


def dots(f: VectorFunction, column: Value, stride: Value) -> None:
    """For one vector. Up to 32 of its elements stay in registers while the rows go by."""
    rows, x, out, count, width, _ = f.parameters
    offset, *inputs = range(3, 8)

    def columns(aligned: bool) -> None:
        for held in (inputs, inputs[:1]):
            with f.loop(lambda: Test(width - column, ">=", LANES * len(held))):  # noqa: B023
                for each in held:
                    f.load_wide(x, each, A)
                    f.q(pie.vunzip_16, each, A)
                row, word = f.variable(f.element(rows, column, 2)), f.variable(out)
                rest = stride - BLOCK * (len(held) - 1)
                with f.sweep(word, 4, count):
                    f.q(pie.zero_accx)
                    total = f.load("ptr32", word)
                    for values, each in zip(f.vectors(row, len(held), rest, aligned), held, strict=True):
                        f.q(pie.xorq, values, values, offset)
                        f.q(pie.dot, values, each)
                    f.store("ptr32", word, 0, total + f.read(pie.read_accx))
                column.set(column + LANES * len(held))

    with f.aligned(x):
        f.broadcast(offset, -0x8000)
        with f.aligned(rows, stride):
            columns(aligned=True)
        with f.otherwise():
            columns(aligned=False)


def mix(f: VectorFunction, column: Value, stride: Value) -> None:
    """For one vector. Eight of its sums stay in QACC while the rows go by."""
    rows, out, _, weights, count, width, *_ = f.parameters
    offset, ones, weight = range(3, 6)

    def add_rows(aligned: bool) -> None:
        with f.repeat(count):
            f.q(pie.vldbc_16, weight, word, 4)
            [values] = f.vectors(row, 1, stride, aligned)
            f.q(pie.xorq, values, values, offset)
            f.q(pie.vmulas, values, weight)

    with f.aligned(out), f.small_weights(weights, count):
        f.broadcast(offset, -0x8000)
        f.broadcast(ones, 1)
        room, end = f.room(QACC_BYTES), width & -LANES
        with f.loop(lambda: Test(column, "!=", end)):
            row, word = f.variable(f.element(rows, column, 2)), f.variable(weights)
            f.q(pie.zero_qacc)
            with f.aligned(rows, stride):
                add_rows(aligned=True)
            with f.otherwise():
                add_rows(aligned=False)
            f.widen_sums(room, offset, ones)
            for sums in (A, B):
                f.q(pie.vld, C, out, 0)
                f.q(pie.vadds_32, sums, sums, C)
                f.q(pie.vst, sums, out, BLOCK)
            column.set(column + LANES)
