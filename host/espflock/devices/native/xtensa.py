"""Xtensa instructions as bytes, with operands in the assembler's order.

A branch takes the distance in bytes from its own first byte to its target. An instruction that has a
narrow form takes it where the operands allow.
"""

from functools import partial

from espflock.devices.native.instructions import Encoder, InstructionSet, signed, unsigned, wrapped

A0, A1, A2, A3, A4, A5, A6, A7, A8, A9, A10, A11, A12, A13, A14, A15 = range(16)
SIZE = 3  # Bytes an instruction, unless it is narrow.
BRANCH_CONSTANTS = (-1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32, 64, 128, 256)
_ACCLO = 16  # The special register with the low 32 bits of MAC16's accumulator.


def _word(bits: int) -> bytes:
    return bits.to_bytes(SIZE, "little")


def _rrrn(op0: int, r: int, s: int, t: int) -> bytes:
    return (r << 12 | s << 8 | t << 4 | op0).to_bytes(2, "little")


def _rrr(op2: int, op1: int, r: int, s: int, t: int, op0: int = 0) -> bytes:
    return _word(op2 << 20 | op1 << 16 | r << 12 | s << 8 | t << 4 | op0)


def _rt(op2: int, op1: int, target: int, source: int) -> bytes:
    """RRR with its source in the field t, and nothing in s."""
    return _rrr(op2, op1, target, 0, source)


def _rri8(imm8: int, r: int, s: int, t: int, op0: int = 0b0010) -> bytes:
    return _word(imm8 << 16 | r << 12 | s << 8 | t << 4 | op0)


def _bri12(imm12: int, s: int, m: int, n: int) -> bytes:
    return _word(imm12 << 12 | s << 8 | m << 6 | n << 4 | 0b0110)


def _access(r: int, size: int, register: int, base: int, offset: int) -> bytes:
    return _rri8(unsigned(offset, 8, scale=size), r, base, register)


def _word_access(narrow_op0: int, r: int, register: int, base: int, offset: int) -> bytes:
    if offset < 64:
        return _rrrn(narrow_op0, unsigned(offset, 4, scale=4), base, register)
    return _access(r, 4, register, base, offset)


def _branch(r: int, left: int, right: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), r, left, right, 0b0111)


def _branch_on_zero(m: int, source: int, distance: int) -> bytes:
    return _bri12(signed(distance - 4, 12), source, m, 0b01)


def _branch_on_constant(m: int, source: int, value: int, distance: int) -> bytes:
    return _rri8(signed(distance - 4, 8), BRANCH_CONSTANTS.index(value), source, m << 2 | 0b10, 0b0110)


def _shift(set_amount: Encoder, shift: Encoder, target: int, source: int, amount: int) -> bytes:
    return set_amount(amount) + shift(target, source)


add = partial(_rrrn, 0b1010)
sub = partial(_rrr, 0b1100, 0)
addx2 = partial(_rrr, 0b1001, 0)
addx4 = partial(_rrr, 0b1010, 0)
and_ = partial(_rrr, 0b0001, 0)
or_ = partial(_rrr, 0b0010, 0)
xor = partial(_rrr, 0b0011, 0)
mull = partial(_rrr, 0b1000, 2)
quos = partial(_rrr, 0b1101, 2)
rems = partial(_rrr, 0b1111, 2)
min_ = partial(_rrr, 0b0100, 3)
max_ = partial(_rrr, 0b0101, 3)
neg = partial(_rt, 0b0110, 0)
src = partial(_rrr, 0b1000, 1)  # The low word of two registers, shifted down as one.

ssr = partial(_rrr, 0b0100, 0, 0, t=0)  # Sets the amount for `sra` and `srl`.
ssl = partial(_rrr, 0b0100, 0, 1, t=0)  # Sets the amount for `sll`.
sra = partial(_rt, 0b1011, 1)
srl = partial(_rt, 0b1001, 1)
sll = partial(_rrr, 0b1010, 1, t=0)
shift_left = partial(_shift, ssl, sll)
shift_right = partial(_shift, ssr, sra)
shift_right_unsigned = partial(_shift, ssr, srl)

l8ui = partial(_access, 0b0000, 1)
l16ui = partial(_access, 0b0001, 2)
l16si = partial(_access, 0b1001, 2)
l32i = partial(_word_access, 0b1000, 0b0010)
s8i = partial(_access, 0b0100, 1)
s16i = partial(_access, 0b0101, 2)
s32i = partial(_word_access, 0b1001, 0b0110)

beq = partial(_branch, 0b0001)
bne = partial(_branch, 0b1001)
blt = partial(_branch, 0b0010)
bge = partial(_branch, 0b1010)
bltu = partial(_branch, 0b0011)
bgeu = partial(_branch, 0b1011)
beqz = partial(_branch_on_zero, 0b00)
bnez = partial(_branch_on_zero, 0b01)
bltz = partial(_branch_on_zero, 0b10)
bgez = partial(_branch_on_zero, 0b11)
AGAINST_CONSTANT = {
    relation: partial(_branch_on_constant, m) for m, relation in enumerate(("==", "!=", "<", ">="))
}

callx8 = partial(_rrr, 0, 0, 0, t=0b1110)
jx = partial(_rrr, 0, 0, 0, t=0b1010)
retw = partial(_rrr, 0, 0, 0, 0, 0b1001)
syscall = partial(_rrr, 0, 0, 0b0101, 0, 0)
nop = partial(_rrrn, 0b1101, 0b1111, 0, 0b0011)


def mov(target: int, source: int) -> bytes:
    return _rrrn(0b1101, 0, source, target)


def abs_(target: int, source: int) -> bytes:
    return _rrr(0b0110, 0, target, 1, source)


def nsau(target: int, source: int) -> bytes:
    """Counts the zeros above the highest one."""
    return _rrr(0b0100, 0, 0b1111, source, target)


def ssai(amount: int) -> bytes:
    """As `ssr`, with a constant."""
    high, low = divmod(unsigned(amount, 5), 16)
    return _rrr(0b0100, 0, 0b0100, low, high)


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


def write_special(special: int, source: int) -> bytes:
    return _rrr(1, 3, *divmod(special, 16), source)


def read_special(special: int, target: int) -> bytes:
    return _rrr(0, 3, *divmod(special, 16), target)


def j(distance: int) -> bytes:
    return _word(signed(distance - 4, 18) << 6 | 0b0110)


def loopnez(count: int, distance: int) -> bytes:
    """Repeats all that lies before its target, with no instruction spent on looping."""
    return _rri8(unsigned(distance - 4, 8), 0b1001, count, 0b0111, 0b0110)


def entry(stack: int, frame_bytes: int) -> bytes:
    return _bri12(unsigned(frame_bytes, 12, scale=8), stack, 0b00, 0b11)


# MAC16. `half` picks the signed 16 bits of the first factor: 0 the low, 1 the high. Of the second, the low.

write_accumulator, read_accumulator = partial(write_special, _ACCLO), partial(read_special, _ACCLO)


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


ISA = InstructionSet(
    operations={
        "+": add, "-": sub, "*": mull, "/": quos, "%": rems,
        "&": and_, "|": or_, "^": xor,
        "<<": shift_left, ">>": shift_right, ">>u": shift_right_unsigned,
    },
    branches={"==": beq, "!=": bne, "<": blt, ">=": bge, "<u": bltu, ">=u": bgeu},
    against_zero={"==": beqz, "!=": bnez, "<": bltz, ">=": bgez},
    loads={"ptr8": l8ui, "ptr16": l16ui, "signed16": l16si, "ptr32": l32i},
    stores={"ptr8": s8i, "ptr16": s16i, "ptr32": s32i},
    add_immediate=addi, shift_down=srai, move=mov, constant=load_constant, jump=j, call=callx8,
    stack_pointer=A1, outgoing=(A10, A11, A12, A13), incoming=(A2, A3, A4, A5), spare=A8,
)  # fmt: skip
