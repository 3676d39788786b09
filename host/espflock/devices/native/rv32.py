"""RV32IMC instructions as bytes, with operands in the assembler's order.

A branch takes the distance in bytes from its own first byte to its target. The commonest instructions
take their compressed form where the operands allow.
"""

from functools import partial

from espflock.devices.native.instructions import Encoder, InstructionSet, signed, unsigned, wrapped

ZERO, RA, SP = range(3)
T0, T1, T2, S0, S1 = range(5, 10)
A0, A1, A2, A3, A4, A5, A6, A7 = range(10, 18)
_LOAD, _WITH_IMMEDIATE = 0b0000011, 0b0010011  # Opcodes.
_SHORT = range(S0, A5 + 1)  # The registers that fit the three bits of some compressed forms.


def _word(bits: int) -> bytes:
    return bits.to_bytes(4, "little")


def _compressed(funct3: int, register: int, field: int, quadrant: int) -> bytes:
    """The formats CI and CR: bit 5 of `field` lies apart from the rest."""
    bits = funct3 << 13 | field >> 5 << 12 | register << 7 | (field & 31) << 2 | quadrant
    return bits.to_bytes(2, "little")


def _r_type(funct7: int, funct3: int, rd: int, rs1: int, rs2: int) -> bytes:
    return _word(funct7 << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | 0b0110011)


def _i_type(opcode: int, funct3: int, rd: int, rs1: int, immediate: int) -> bytes:
    return _word(signed(immediate, 12) << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | opcode)


def _s_type(funct3: int, rs2: int, rs1: int, offset: int) -> bytes:
    high, low = divmod(signed(offset, 12), 32)
    return _word(high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0b0100011)


def _b_type(funct3: int, rs1: int, rs2: int, distance: int) -> bytes:
    halves = unsigned(signed(distance, 13), 12, scale=2)
    high = halves >> 11 << 6 | halves >> 4 & 0x3F
    low = (halves & 0xF) << 1 | halves >> 10 & 1
    return _word(high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0b1100011)


def _arithmetic(funct7: int, funct3: int, funct2: int, target: int, left: int, right: int) -> bytes:
    """`funct2` is its code in the format CA. Only subtraction, whose code is 0, minds the operands' order."""
    first, second = (right, left) if funct2 and target == right else (left, right)
    if target == first and first in _SHORT and second in _SHORT:
        return _compressed(0b100, 0b11000 | target & 7, funct2 << 3 | second & 7, 0b01)
    return _r_type(funct7, funct3, target, left, right)


def _short_access(funct3: int, register: int, base: int, offset: int) -> bytes:
    """The formats CL and CS, or nothing if the operands do not fit them."""
    if register not in _SHORT or base not in _SHORT or offset not in range(0, 128, 4):
        return b""
    low = offset >> 1 & 2 | offset >> 6
    return _compressed(funct3, offset & 0x18 | base & 7, offset & 32 | low << 3 | register & 7, 0b00)


sub = partial(_arithmetic, 0b0100000, 0b000, 0b00)
xor = partial(_arithmetic, 0, 0b100, 0b01)
and_ = partial(_arithmetic, 0, 0b111, 0b11)
or_ = partial(_arithmetic, 0, 0b110, 0b10)
sll = partial(_r_type, 0, 0b001)
srl = partial(_r_type, 0, 0b101)
sra = partial(_r_type, 0b0100000, 0b101)
mul = partial(_r_type, 1, 0b000)
div = partial(_r_type, 1, 0b100)
rem = partial(_r_type, 1, 0b110)

ori = partial(_i_type, _WITH_IMMEDIATE, 0b110)
xori = partial(_i_type, _WITH_IMMEDIATE, 0b100)

lbu = partial(_i_type, _LOAD, 0b100)
lhu = partial(_i_type, _LOAD, 0b101)
lh = partial(_i_type, _LOAD, 0b001)
sb = partial(_s_type, 0b000)
sh = partial(_s_type, 0b001)

beq = partial(_b_type, 0b000)
bne = partial(_b_type, 0b001)
blt = partial(_b_type, 0b100)
bge = partial(_b_type, 0b101)
bltu = partial(_b_type, 0b110)
bgeu = partial(_b_type, 0b111)


def add(target: int, left: int, right: int) -> bytes:
    if target in (left, right) and left and right:
        return _compressed(0b100, target, 32 | (right if target == left else left), 0b10)
    return _r_type(0, 0b000, target, left, right)


def addi(target: int, source: int, value: int) -> bytes:
    if source == SP and target in _SHORT and value in range(4, 1024, 4):
        return (_scattered(value, 5, 4, 9, 8, 7, 6, 2, 3) << 5 | (target & 7) << 2).to_bytes(2, "little")
    if target == source == SP and value and value in range(-512, 512, 16):
        field = value >> 4 & 32 | value & 16 | value >> 3 & 8 | value >> 6 & 6 | value >> 5 & 1
        return _compressed(0b011, SP, field, 0b01)
    if target and value == wrapped(value, 6):
        if source == ZERO:
            return _compressed(0b010, target, signed(value, 6), 0b01)
        if not value:
            return _compressed(0b100, target, source, 0b10)
        if source == target:
            return _compressed(0b000, target, signed(value, 6), 0b01)
    return _i_type(_WITH_IMMEDIATE, 0b000, target, source, value)


def andi(target: int, source: int, value: int) -> bytes:
    if target == source and target in _SHORT and value == wrapped(value, 6):
        return _compressed(0b100, 0b10000 | target & 7, signed(value, 6), 0b01)
    return _i_type(_WITH_IMMEDIATE, 0b111, target, source, value)


def slli(target: int, source: int, shift: int) -> bytes:
    if target == source and target and shift:
        return _compressed(0b000, target, unsigned(shift, 5), 0b10)
    return _i_type(_WITH_IMMEDIATE, 0b001, target, source, unsigned(shift, 5))


def srai(target: int, source: int, shift: int) -> bytes:
    if target == source and target in _SHORT and shift:
        return _compressed(0b100, 0b01000 | target & 7, unsigned(shift, 5), 0b01)
    return _i_type(_WITH_IMMEDIATE, 0b101, target, source, 0x400 | unsigned(shift, 5))


def lui(target: int, upper: int) -> bytes:
    if target not in (ZERO, SP) and 0 < upper < 32:
        return _compressed(0b011, target, upper, 0b01)
    return _word(unsigned(upper, 20) << 12 | target << 7 | 0b0110111)


def lw(target: int, base: int, offset: int) -> bytes:
    if base == SP and offset in range(0, 256, 4):
        return _compressed(0b010, target, offset & 0x3C | offset >> 6, 0b10)
    return _short_access(0b010, target, base, offset) or _i_type(_LOAD, 0b010, target, base, offset)


def sw(source: int, base: int, offset: int) -> bytes:
    if base == SP and offset in range(0, 256, 4):
        return _compressed(0b110, offset & 0x1C | offset >> 6, offset & 32 | source, 0b10)
    return _short_access(0b110, source, base, offset) or _s_type(0b010, source, base, offset)


def jalr(link: int, base: int) -> bytes:
    """`link` is RA or ZERO."""
    return _compressed(0b100, base, unsigned(link, 1) << 5, 0b10)


def load_constant(target: int, value: int) -> bytes:
    """Any 32-bit value."""
    low = wrapped(value, 12)
    if value == low:
        return addi(target, ZERO, value)
    return lui(target, (value - low) % 2**32 >> 12) + (addi(target, target, low) if low else b"")


def _scattered(value: int, *bits: int) -> int:
    """Those bits of `value`, the first of them highest."""
    return sum((value >> bit & 1) << place for place, bit in enumerate(reversed(bits)))


def _with_zero(branch: Encoder, short_funct3: int = 0) -> Encoder:
    def encode(source: int, distance: int) -> bytes:
        if not (short_funct3 and source in _SHORT and distance == wrapped(distance, 9)):
            return branch(source, ZERO, distance)
        high, low = _scattered(distance, 4, 3), _scattered(distance, 8, 7, 6, 2, 1, 5)
        return _compressed(short_funct3, high << 3 | source & 7, low, 0b01)

    return encode


def j(distance: int) -> bytes:
    """Within 4 kB, which is more than any kernel."""
    if distance != wrapped(distance, 12):
        return beq(ZERO, ZERO, distance)
    return _compressed(
        0b101, _scattered(distance, 4, 9, 8, 10, 6), _scattered(distance, 11, 7, 3, 2, 1, 5), 0b01
    )


mv = partial(addi, value=0)
ret = partial(jalr, ZERO, RA)
ecall = partial(_i_type, 0b1110011, 0b000, ZERO, ZERO, 0)

ISA = InstructionSet(
    operations={
        "+": add, "-": sub, "*": mul, "/": div, "%": rem,
        "&": and_, "|": or_, "^": xor,
        "<<": sll, ">>": sra, ">>u": srl,
    },
    branches={"==": beq, "!=": bne, "<": blt, ">=": bge, "<u": bltu, ">=u": bgeu},
    against_zero={
        "==": _with_zero(beq, 0b110), "!=": _with_zero(bne, 0b111),
        "<": _with_zero(blt), ">=": _with_zero(bge),
    },
    loads={"ptr8": lbu, "ptr16": lhu, "signed16": lh, "ptr32": lw},
    stores={"ptr8": sb, "ptr16": sh, "ptr32": sw},
    add_immediate=addi, shift_down=srai, move=mv, constant=load_constant, jump=j, call=partial(jalr, RA),
    stack_pointer=SP, outgoing=(A0, A1, A2, A3), incoming=(A0, A1, A2, A3), spare=A5,
)  # fmt: skip
