"""Xtensa instructions as bytes, with operands in the assembler's order.

A branch takes the distance in bytes from its own first byte to its target. An instruction that has a
narrow form takes it where the operands allow.
"""

from espflock.devices.native.bitfields import signed, unsigned, wrapped

A0, A1, A2, A3, A4, A5, A6, A7, A8, A9, A10, A11, A12, A13, A14, A15 = range(16)
SIZE = 3  # Bytes an instruction, unless it is narrow.
_ACCLO = 16  # The special register with the low 32 bits of MAC16's accumulator.


def _word(bits: int) -> bytes:
    return bits.to_bytes(SIZE, "little")


def _rrrn(op0: int, r: int, s: int, t: int) -> bytes:
    return (r << 12 | s << 8 | t << 4 | op0).to_bytes(2, "little")


def _rrr(op2: int, op1: int, r: int, s: int, t: int, op0: int = 0) -> bytes:
    return _word(op2 << 20 | op1 << 16 | r << 12 | s << 8 | t << 4 | op0)


def _rri8(imm8: int, r: int, s: int, t: int, op0: int = 0b0010) -> bytes:
    return _word(imm8 << 16 | r << 12 | s << 8 | t << 4 | op0)


def _bri12(imm12: int, s: int, m: int, n: int) -> bytes:
    return _word(imm12 << 12 | s << 8 | m << 6 | n << 4 | 0b0110)


def add(target: int, left: int, right: int) -> bytes:
    return _rrrn(0b1010, target, left, right)


def sub(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1100, 0, target, left, right)


def xor(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0011, 0, target, left, right)


def quos(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1101, 2, target, left, right)


def rems(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1111, 2, target, left, right)


def addx2(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1001, 0, target, left, right)


def addx4(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1010, 0, target, left, right)


def and_(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0001, 0, target, left, right)


def or_(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0010, 0, target, left, right)


def mull(target: int, left: int, right: int) -> bytes:
    return _rrr(0b1000, 2, target, left, right)


def min_(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0100, 3, target, left, right)


def max_(target: int, left: int, right: int) -> bytes:
    return _rrr(0b0101, 3, target, left, right)


def mov(target: int, source: int) -> bytes:
    return _rrrn(0b1101, 0, source, target)


def neg(target: int, source: int) -> bytes:
    return _rrr(0b0110, 0, target, 0, source)


def ssr(shift: int) -> bytes:
    """Sets the amount for `sra` and `srl`."""
    return _rrr(0b0100, 0, 0, shift, 0)


def ssl(shift: int) -> bytes:
    """Sets the amount for `sll`."""
    return _rrr(0b0100, 0, 1, shift, 0)


def sra(target: int, source: int) -> bytes:
    return _rrr(0b1011, 1, target, 0, source)


def srl(target: int, source: int) -> bytes:
    return _rrr(0b1001, 1, target, 0, source)


def sll(target: int, source: int) -> bytes:
    return _rrr(0b1010, 1, target, source, 0)


def srai(target: int, source: int, shift: int) -> bytes:
    high, low = divmod(unsigned(shift, 5), 16)
    return _rrr(0b0010 | high, 1, target, low, source)


def extui(target: int, source: int, shift: int, bits: int) -> bytes:
    high, low = divmod(unsigned(shift, 5), 16)
    return _rrr(unsigned(bits - 1, 4), 0b0100 | high, target, low, source)


def slli(target: int, source: int, shift: int) -> bytes:
    high, low = divmod(unsigned(32 - shift, 5), 16)
    return _rrr(high, 1, target, source, low)


def addi(target: int, source: int, value: int) -> bytes:
    if value == -1 or 0 < value < 16:
        return _rrrn(0b1011, target, source, max(value, 0))
    return _rri8(signed(value, 8), 0b1100, source, target)


def movi(target: int, value: int) -> bytes:
    if -32 <= value < 96:
        return _rrrn(0b1100, value & 15, target, value >> 4 & 7)
    high, low = divmod(signed(value, 12), 256)
    return _rri8(low, 0b1010, high, target)


def addmi(target: int, source: int, value: int) -> bytes:
    return _rri8(unsigned(signed(value, 16), 8, scale=256), 0b1101, source, target)


def l8ui(target: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8), 0b0000, base, target)


def l16ui(target: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8, scale=2), 0b0001, base, target)


def l16si(target: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8, scale=2), 0b1001, base, target)


def s8i(source: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8), 0b0100, base, source)


def s16i(source: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8, scale=2), 0b0101, base, source)


def l32i(target: int, base: int, offset: int) -> bytes:
    if offset < 64:
        return _rrrn(0b1000, unsigned(offset, 4, scale=4), base, target)
    return _rri8(unsigned(offset, 8, scale=4), 0b0010, base, target)


def s32i(source: int, base: int, offset: int) -> bytes:
    if offset < 64:
        return _rrrn(0b1001, unsigned(offset, 4, scale=4), base, source)
    return _rri8(unsigned(offset, 8, scale=4), 0b0110, base, source)


def beq(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b0001, left, right, 0b0111)


def bne(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b1001, left, right, 0b0111)


def blt(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b0010, left, right, 0b0111)


def bge(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b1010, left, right, 0b0111)


def bltu(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b0011, left, right, 0b0111)


def bgeu(left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), 0b1011, left, right, 0b0111)


def j(distance: int) -> bytes:
    return _word(signed(distance - 4, 18) << 6 | 0b0110)


def loopnez(count: int, distance: int) -> bytes:
    """Repeats all that lies before its target, with no instruction spent on looping."""
    return _rri8(unsigned(distance - 4, 8), 0b1001, count, 0b0111, 0b0110)


def bnez(source: int, distance: int) -> bytes:
    return _bri12(signed(distance - 4, 12), source, 0b01, 0b01)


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


def nop() -> bytes:
    return _rrrn(0b1101, 0b1111, 0, 0b0011)


# MAC16. `half` picks the signed 16 bits of the first factor: 0 the low, 1 the high. Of the second, the low.


def write_accumulator(source: int) -> bytes:
    return _rrr(1, 3, *divmod(_ACCLO, 16), source)


def read_accumulator(target: int) -> bytes:
    return _rrr(0, 3, *divmod(_ACCLO, 16), target)


def mula_aa(first: int, second: int, half: int) -> bytes:
    return _rrr(0b0111, 0b1000 | half, 0, first, second, 0b0100)


def mula_da(second: int, m: int, half: int) -> bytes:
    """The first factor is in register m0 or m1."""
    return _rrr(0b0110, 0b1000 | half, m << 2, 0, second, 0b0100)


def ldinc(pointer: int, m: int) -> bytes:
    """Moves `pointer` on by a word, and loads that word into the register `m`."""
    return _rrr(0b1000, 0, m, pointer, 0, 0b0100)


def mula_da_ldinc(pointer: int, second: int, m: int, half: int) -> bytes:
    return _rrr(0b0100, 0b1000 | half, m << 2 | m, pointer, second, 0b0100)


def load_constant(target: int, value: int) -> bytes:
    """Any 32-bit value, with no literal pool: the code then reads nothing from instruction memory."""
    value = wrapped(value, 32)
    if value == wrapped(value, 12):
        return movi(target, value)
    low = wrapped(value, 8)
    if value - low == wrapped(value - low, 16):
        return movi(target, low) + addmi(target, target, value - low)
    if low:
        return load_constant(target, value - low) + addi(target, target, low)
    zeros = (value & -value).bit_length() - 1
    return load_constant(target, value >> zeros) + slli(target, target, zeros)
