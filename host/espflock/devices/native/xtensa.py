"""Xtensa instructions as bytes, with operands in the assembler's order.

A branch takes the distance in bytes from its own first byte to its target.
"""

from espflock.devices.native.bitfields import signed, unsigned, wrapped

A0, A1, A2, A3, A4, A5, A6, A7, A8, A9, A10, A11, A12, A13, A14, A15 = range(16)
SIZE = 3  # Bytes an instruction; the narrow forms are not used.


def _word(bits: int) -> bytes:
    return bits.to_bytes(SIZE, "little")


def _rrr(op2: int, op1: int, r: int, s: int, t: int) -> bytes:
    return _word(op2 << 20 | op1 << 16 | r << 12 | s << 8 | t << 4)


def _rri8(imm8: int, r: int, s: int, t: int) -> bytes:
    return _word(imm8 << 16 | r << 12 | s << 8 | t << 4 | 0b0010)


def _bri12(imm12: int, s: int, m: int, n: int) -> bytes:
    return _word(imm12 << 12 | s << 8 | m << 6 | n << 4 | 0b0110)


def add(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1000, 0, target, left, right)


def sub(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1100, 0, target, left, right)


def xor(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0011, 0, target, left, right)


def quos(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1101, 2, target, left, right)


def rems(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1111, 2, target, left, right)


def slli(target: int, source: int, shift: int) -> bytes:
    high, low = divmod(unsigned(32 - shift, 5), 16)
    return _rrr(high, 1, target, source, low)


def addi(target: int, source: int, value: int) -> bytes:
    return _rri8(signed(value, 8), 0b1100, source, target)


def movi(target: int, value: int) -> bytes:
    high, low = divmod(signed(value, 12), 256)
    return _rri8(low, 0b1010, high, target)


def s32i(source: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8, scale=4), 0b0110, base, source)


def beqz(source: int, distance: int) -> bytes:
    return _bri12(signed(distance - 4, 12), source, 0b00, 0b01)


def bltz(source: int, distance: int) -> bytes:
    return _bri12(signed(distance - 4, 12), source, 0b10, 0b01)


def bgez(source: int, distance: int) -> bytes:
    return _bri12(signed(distance - 4, 12), source, 0b11, 0b01)


def entry(stack: int, frame_bytes: int) -> bytes:
    return _bri12(unsigned(frame_bytes, 12, scale=8), stack, 0b00, 0b11)


def callx8(address: int) -> bytes:
    return _rrr(0, 0, 0, address, 0b1110)


def retw() -> bytes:
    return _rrr(0, 0, 0, 0, 0b1001)


def syscall() -> bytes:
    return _rrr(0, 0, 0b0101, 0, 0)


def load_constant(target: int, value: int) -> bytes:
    """Any 32-bit value, a byte at a time, so that no literal pool is needed."""
    if value == wrapped(value, 12):
        return movi(target, value)
    low = wrapped(value, 8)
    return load_constant(target, (value - low) >> 8) + slli(target, target, 8) + addi(target, target, low)
