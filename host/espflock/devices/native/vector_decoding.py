"""The vector unit's part of `decode`, which flock/kernels/narrow_weights.py describes. A column is a vector.

A product of bytes is shifted down by 4 before it is cut. So a signed code in a byte's high bits, times its
step, is exact. Every other shift is such a product too, and the shift register never changes.
"""

from espflock.devices.native import pie
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Test, Value
from espflock.devices.native.vector_function import BLOCK, A, B, C, VectorFunction

_HIGH_HALVES, _TOP_BITS, _UP, _LOWEST, _EIGHTS = range(3, 8)


def decode(f: VectorFunction, w: Value, out: Value, tiles: Value, bits: Value) -> None:
    """It takes all tiles, or none."""

    def fill(target: int, byte: int) -> None:
        f.broadcast(target, byte * 0x101)

    def begin_tile(width: int) -> tuple[Value, Value]:
        """Where its columns' steps and centres then lie. A step is doubled if a code takes a bit more."""
        steps, centres = f.variable(room), f.variable(room + BLOCK)
        f.q(pie.vld, A, w, BLOCK)
        fill(B, 4)
        f.q(pie.vmul_8, B, A, B)
        f.q(pie.vst, B, centres, 0)
        fill(B, 255 >> width)
        f.q(pie.andq, A, A, B)
        fill(B, 1)
        f.q(pie.vadds_8, A, A, B)
        if width == 5:
            f.q(pie.vadds_8, A, A, A)
        f.q(pie.vst, A, steps, 0)
        tiles.set(tiles - 1)
        return steps, centres

    def two_columns(width: int, steps: Value, centres: Value) -> None:
        f.q(pie.vld, A, w, BLOCK)
        f.q(pie.vmul_unsigned_16, B, A, _UP)
        for codes in (B, A):
            f.q(pie.andq, codes, codes, _HIGH_HALVES)
            if width == 5:
                f.q(pie.vmul_8, _LOWEST, _LOWEST, _EIGHTS)  # the next bit comes to be worth 8
                f.q(pie.andq, C, _LOWEST, _EIGHTS)
                f.q(pie.orq, codes, codes, C)
            f.q(pie.vldbc_8, C, steps, 1)
            f.q(pie.vmul_8, codes, codes, C)
            f.q(pie.vldbc_8, C, centres, 1)
            f.q(pie.vadds_8, codes, codes, C)
            f.q(pie.xorq, codes, codes, _TOP_BITS)
            f.q(pie.vst, codes, out, BLOCK)

    with f.aligned(w, out):
        room = f.room(2 * BLOCK)
        fill(_HIGH_HALVES, 0xF0)
        fill(_TOP_BITS, 0x80)
        f.broadcast(_UP, 256)
        f.emit(xt.ssai, 4)
        with f.when(Test(bits, "==", 4)), f.loop(lambda: Test(tiles, "!=", 0)):
            places = begin_tile(4)
            with f.repeat(f.held(8)):
                two_columns(4, *places)
        fill(_EIGHTS, 8)
        with f.loop(lambda: Test(tiles, "!=", 0)):
            places = begin_tile(5)
            lowest = f.variable(w + 8 * BLOCK)
            end = lowest + 2 * BLOCK
            with f.loop(lambda: Test(lowest, "!=", end)):
                for step in (0, BLOCK):
                    f.q(pie.vld, _LOWEST, lowest, step)
                    if not step:
                        f.q(pie.vmul_unsigned_16, _LOWEST, _LOWEST, _UP)
                    with f.repeat(f.held(2)):
                        two_columns(5, *places)
            w.set(end)
