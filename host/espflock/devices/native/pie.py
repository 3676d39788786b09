"""The ESP32-S3's vector instructions (PIE) as bytes, with operands in the assembler's order.

Only those that the kernels use are here. A vector register is a number from 0 to 7. An instruction that
takes an address moves that register on afterwards: by a constant (ip), by a register (xp) or by 16 (incp).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from espflock.devices.native.instructions import signed, unsigned


class Field(NamedTuple):
    bits: Sequence[int]  # Where each of the operand's bits lies in the instruction, the lowest first.
    unit: int = 0  # Of a step in bytes. Its top bit is a sign, unless it has 7 bits.


@dataclass(frozen=True, eq=False)
class Encoding:
    name: str
    opcode: int
    fields: Sequence[Field]

    def __call__(self, *operands: int) -> bytes:
        word = self.opcode
        for operand, (bits, unit) in zip(operands, self.fields, strict=True):
            if unit and len(bits) != 7:
                operand = unsigned(signed(operand, len(bits) + unit.bit_length() - 1), len(bits), unit)
            else:
                operand = unsigned(operand, len(bits), unit or 1)
            word |= sum((operand >> index & 1) << bit for index, bit in enumerate(bits))
        return word.to_bytes(4 if word >> 24 else 3, "little")


def _ee(name: str, opcode: int, *fields: Field) -> Encoding:
    return Encoding("ee." + name, opcode, fields)


def _step(unit: int) -> Field:
    return Field((*range(8, 15), 22), unit)


ADDRESS, _STRIDE = Field(range(4, 8)), Field(range(8, 12))
_Q, _LOW_Q, _HIGH_Q = Field((15, 20, 21)), Field((4, 5, 6)), Field((12, 13, 14))
_X_Y = Field((8, 9, 10)), Field((11, 12, 14))
_LOGIC = _Q, Field((4, 6, 7)), Field((5, 10, 11))
_WIDE_Q, _WIDE_X_Y = Field((19, 24, 25)), (Field((14, 15, 0)), Field((23, 12, 13)))  # In the four-byte forms.

# These ignore an address's low four bits. `usar` keeps them, as the amount by which `src_q` shifts.
vld = _ee("vld.128.ip", 0x830004, _Q, ADDRESS, _step(16))
vld_xp = _ee("vld.128.xp", 0x8D2004, _Q, ADDRESS, _STRIDE)
vst = _ee("vst.128.ip", 0x8A0004, _Q, ADDRESS, _step(16))
vst_xp = _ee("vst.128.xp", 0x8D7004, _Q, ADDRESS, _STRIDE)
usar = _ee("ld.128.usar.ip", 0x810004, _Q, ADDRESS, _step(16))
usar_xp = _ee("ld.128.usar.xp", 0x8D0004, _Q, ADDRESS, _STRIDE)
write_sar_byte = Encoding("wur.sar_byte", 0xF30D00, [ADDRESS])
src_q = _ee("src.q", 0xCC0304, _LOW_Q, _HIGH_Q, _Q)
src_q_qup = _ee("src.q.qup", 0xCC0704, _LOW_Q, _HIGH_Q, _Q)  # The third register then replaces the second.

# One number into every lane.
vldbc_8 = _ee("vldbc.8.ip", 0xC50004, _Q, ADDRESS, Field(range(8, 15), 1))
vldbc_16 = _ee("vldbc.16.ip", 0x850004, _Q, ADDRESS, Field(range(8, 15), 2))
vldbc_16_xp = _ee("vldbc.16.xp", 0x8D4004, _Q, ADDRESS, _STRIDE)
vldbc_32 = _ee("vldbc.32.ip", 0x820004, _Q, ADDRESS, _step(4))
read_lane = _ee("movi.32.a", 0xCD7104, _Q, ADDRESS, Field((10, 11)))

zero_q = _ee("zero.q", 0xCD7FA4, _Q)
notq = _ee("notq", 0xCD7F04, *_LOGIC[:2])
andq = _ee("andq", 0xCD3004, *_LOGIC)
orq = _ee("orq", 0xCD7004, *_LOGIC)
xorq = _ee("xorq", 0xCD3104, *_LOGIC)
vadds_8 = _ee("vadds.s8", 0x8E0084, _Q, *_X_Y)
vadds_16 = _ee("vadds.s16", 0x8E0064, _Q, *_X_Y)
vadds_32 = _ee("vadds.s32", 0x8E0074, _Q, *_X_Y)
vmax_32 = _ee("vmax.s32", 0x8E2034, _Q, *_X_Y)
vmin_32 = _ee("vmin.s32", 0x8E2064, _Q, *_X_Y)
less_16 = _ee("vcmp.lt.s16", 0x8E00F4, _Q, *_X_Y)  # -1 in each lane where it holds.
vsl_32 = _ee("vsl.32", 0xCD3F04, _LOW_Q, _Q)  # Both shift by SAR.
vsr_32 = _ee("vsr.32", 0xCD3F84, _LOW_Q, _Q)
vmul_8 = _ee("vmul.s8", 0x8E2094, _Q, *_X_Y)  # Both keep the low bits of a product, shifted down by SAR.
vmul_unsigned_16 = _ee("vmul.u16", 0x8E20A4, _Q, *_X_Y)
vzip_8 = _ee("vzip.8", 0xCC03D4, _HIGH_Q, _Q)
vzip_16 = _ee("vzip.16", 0xCC03B4, _HIGH_Q, _Q)
vunzip_16 = _ee("vunzip.16", 0xCC0384, _HIGH_Q, _Q)

# ACCX is one sum of 40 bits.
zero_accx = _ee("zero.accx", 0x250804)
dot = _ee("vmulas.s16.accx", 0x1A0084, *_X_Y)
dot_ld = _ee(
    "vmulas.s16.accx.ld.ip", 0xF000000E, _WIDE_Q, ADDRESS, Field((8, 9, 10, 11, 26, 27), 16), *_WIDE_X_Y
)
read_accx = Encoding("rur.accx_0", 0xE30000, [Field(range(12, 16))])

# QACC is eight such sums. `vsmulas` multiplies by one lane of its second factor.
zero_qacc = _ee("zero.qacc", 0x250844)
vmulas = _ee("vmulas.s16.qacc", 0x1A2084, *_X_Y)
vsmulas = _ee("vsmulas.s16.qacc", 0x8E20C4, *_X_Y, _Q)
vsmulas_ld = _ee("vsmulas.s16.qacc.ld.incp", 0xE0700C0E, _WIDE_Q, ADDRESS, *_WIDE_X_Y, Field((16, 17, 18)))
srcmb = _ee("srcmb.s16.qacc", 0xCD7204, _Q, ADDRESS, Field((10,)))  # Each sum, shifted down by a register.
# Each half of QACC moves as 16 bytes and then 4.
_QACC_PARTS = (("l.l.128", 16), ("l.h.32", 4), ("h.l.128", 16), ("h.h.32", 4))
STORE_QACC, LOAD_QACC = (
    tuple(
        _ee(f"{verb}.qacc_{part}.ip", opcode << 16 | 4, ADDRESS, _step(unit))
        for (part, unit), opcode in zip(_QACC_PARTS, opcodes, strict=True)
    )
    for verb, opcodes in (("st", (0x0C, 0x1D, 0x0D, 0x12)), ("ld", (0x00, 0x16, 0x06, 0x1E)))
)
