"""RV32IM instructions as bytes, with operands in the assembler's order.

A branch takes the distance in bytes from its own first byte to its target.
"""

from espflock.devices.native.bitfields import signed, unsigned, wrapped

ZERO, RA, SP = range(3)
T0, T1, T2 = range(5, 8)
A0, A1, A2, A3, A4, A5, A6, A7 = range(10, 18)
SIZE = 4  # Bytes an instruction; the compressed forms are not used.


def _word(bits: int) -> bytes:
    return bits.to_bytes(SIZE, "little")


def _r_type(funct7: int, funct3: int, rd: int, rs1: int, rs2: int) -> bytes:
    return _word(funct7 << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | 0b0110011)


def _i_type(opcode: int, funct3: int, rd: int, rs1: int, immediate: int) -> bytes:
    return _word(signed(immediate, 12) << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | opcode)


def _s_type(funct3: int, rs1: int, rs2: int, offset: int) -> bytes:
    high, low = divmod(signed(offset, 12), 32)
    return _word(high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0b0100011)


def _b_type(funct3: int, rs1: int, rs2: int, distance: int) -> bytes:
    halves = unsigned(signed(distance, 13), 12, scale=2)
    high = halves >> 11 << 6 | halves >> 4 & 0x3F
    low = (halves & 0xF) << 1 | halves >> 10 & 1
    return _word(high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0b1100011)


def add(target: int, left: int, right: int) -> bytes:
    return _r_type(0, 0b000, target, left, right)


def sub(target: int, left: int, right: int) -> bytes:
    return _r_type(0b0100000, 0b000, target, left, right)


def xor(target: int, left: int, right: int) -> bytes:
    return _r_type(0, 0b100, target, left, right)


def div(target: int, left: int, right: int) -> bytes:
    return _r_type(1, 0b100, target, left, right)


def rem(target: int, left: int, right: int) -> bytes:
    return _r_type(1, 0b110, target, left, right)


def addi(target: int, source: int, value: int) -> bytes:
    return _i_type(0b0010011, 0b000, target, source, value)


def lui(target: int, upper: int) -> bytes:
    return _word(unsigned(upper, 20) << 12 | target << 7 | 0b0110111)


def sw(source: int, base: int, offset: int) -> bytes:
    return _s_type(0b010, base, source, offset)


def beq(left: int, right: int, distance: int) -> bytes:
    return _b_type(0b000, left, right, distance)


def blt(left: int, right: int, distance: int) -> bytes:
    return _b_type(0b100, left, right, distance)


def bge(left: int, right: int, distance: int) -> bytes:
    return _b_type(0b101, left, right, distance)


def jalr(link: int, base: int) -> bytes:
    return _i_type(0b1100111, 0b000, link, base, 0)


def ret() -> bytes:
    return jalr(ZERO, RA)


def ecall() -> bytes:
    return _i_type(0b1110011, 0b000, ZERO, ZERO, 0)


def load_constant(target: int, value: int) -> bytes:
    """Any 32-bit value."""
    low = wrapped(value, 12)
    if value == low:
        return addi(target, ZERO, value)
    return lui(target, (value - low) % 2**32 >> 12) + addi(target, target, low)
