"""Functions for the RISC-V chips, in RV32IMC with the standard calling convention."""

from collections.abc import Sequence
from types import MappingProxyType

from espflock.devices.native import function
from espflock.devices.native import rv32 as rv
from espflock.devices.native.bitfields import wrapped
from espflock.devices.native.function import Function, Operand, Value

_ALWAYS_SAVED = (rv.RA, rv.S0, rv.S1)  # The prologue makes calls.
_SAVED_IF_USED = range(18, 28)  # s2 to s11
_WITH_IMMEDIATE = {"+": rv.addi, "&": rv.andi, "|": rv.ori, "^": rv.xori, "<<": rv.slli, ">>": rv.srai}


class RV32Function(Function):
    CHOICES = (*range(rv.A0, rv.A7 + 1), rv.T0, rv.T1, rv.T2, *range(28, 32), *_ALWAYS_SAVED, *_SAVED_IF_USED)
    STACK_POINTER = rv.SP
    OPERATIONS = MappingProxyType({
        "+": rv.add, "-": rv.sub, "*": rv.mul, "/": rv.div, "%": rv.rem,
        "&": rv.and_, "|": rv.or_, "^": rv.xor,
        "<<": rv.sll, ">>": rv.sra, ">>u": rv.srl,
    })  # fmt: skip
    BRANCHES = MappingProxyType(
        {"==": rv.beq, "!=": rv.bne, "<": rv.blt, ">=": rv.bge, "<u": rv.bltu, ">=u": rv.bgeu}
    )
    LOADS = MappingProxyType({"ptr8": rv.lbu, "ptr16": rv.lhu, "signed16": rv.lh, "ptr32": rv.lw})
    STORES = MappingProxyType({"ptr8": rv.sb, "ptr16": rv.sh, "ptr32": rv.sw})
    MOVE, CONSTANT, JUMP = staticmethod(rv.mv), staticmethod(rv.load_constant), staticmethod(rv.j)

    def __init__(self, types: Sequence[str], returns: bool, table_index: int) -> None:
        super().__init__(types, returns, table_index)
        self._zero = Value(self)
        self.fixed[self._zero] = rv.ZERO

    def held(self, value: Operand) -> Value:
        return self._zero if value == 0 else super().held(value)

    def immediate(self, symbol: str, left: Value, right: int) -> Value | None:
        if symbol in _WITH_IMMEDIATE and right == wrapped(right, 12):
            return self.compute(_WITH_IMMEDIATE[symbol], left, right)
        return None

    def hand_over(self, result: int) -> bytes:
        return rv.mv(rv.A0, result)

    def frame(self, size: int, used: set[int]) -> tuple[bytes, bytes]:
        table, count, keywords, arguments, convert = rv.T1, rv.A1, rv.A2, rv.S0, rv.S1
        saved = [*_ALWAYS_SAVED, *sorted(used.intersection(_SAVED_IF_USED))]
        slots = {register: size + 4 * index for index, register in enumerate(saved)}
        size += 4 * len(saved)
        size += -size % 16
        prologue = rv.addi(rv.SP, rv.SP, -size) + b"".join(rv.sw(r, rv.SP, at) for r, at in slots.items())
        prologue += rv.mv(table, rv.A0) + rv.mv(arguments, rv.A3)
        for offset in (*function.TO_CONSTANTS, 4 * self.table_index):
            prologue += rv.lw(table, table, offset)
        refuse = rv.mv(rv.A0, count) + rv.mv(rv.A1, keywords) + rv.load_constant(rv.A2, self.signature)
        refuse += rv.lw(rv.T2, table, function.WRONG_ARGUMENT_COUNT) + rv.jalr(rv.RA, rv.T2)
        prologue += rv.addi(rv.T2, count, -len(self.types)) + rv.or_(rv.T2, rv.T2, keywords)
        prologue += rv.beq(rv.T2, rv.ZERO, rv.SIZE + len(refuse)) + refuse
        prologue += rv.sw(table, rv.SP, 0) + rv.lw(convert, table, function.FROM_OBJECT)
        for index, kind in enumerate(self.types):
            prologue += rv.lw(rv.A0, arguments, 4 * index) + rv.load_constant(
                rv.A1, function.TYPE_CODES[kind]
            )
            prologue += rv.jalr(rv.RA, convert) + rv.sw(rv.A0, rv.SP, 4 + 4 * index)
        epilogue = rv.lw(table, rv.SP, 0)
        if self.returns:
            epilogue += rv.lw(table, table, function.TO_OBJECT) + rv.load_constant(
                rv.A1, function.TYPE_CODES["int"]
            )
            epilogue += rv.jalr(rv.RA, table)
        else:
            epilogue += rv.lw(rv.A0, table, function.NONE)
        epilogue += b"".join(rv.lw(r, rv.SP, at) for r, at in slots.items())
        return prologue, epilogue + rv.addi(rv.SP, rv.SP, size) + rv.ret()
