"""Functions for the RISC-V chips, in RV32IMC with the standard calling convention."""

from collections.abc import Sequence

from espflock.devices.native import rv32 as rv
from espflock.devices.native.function import Function, Operand, Value
from espflock.devices.native.instructions import Encoder, wrapped

_SAVED_IF_USED = range(18, 28)  # s2 to s11
_IN_THE_PROLOGUE = (rv.S0, rv.S1)  # which makes calls
_WITH_IMMEDIATE: dict[str, Encoder] = {
    "+": rv.addi, "&": rv.andi, "|": rv.ori, "^": rv.xori, "<<": rv.slli, ">>": rv.srai,
}  # fmt: skip


class RV32Function(Function):
    isa = rv.ISA
    choices = (*range(rv.S0, rv.A7 + 1), rv.T0, rv.T1, rv.T2, *range(28, 32), rv.RA, *_SAVED_IF_USED)
    lost_in_a_call = frozenset(choices) - {*_IN_THE_PROLOGUE, *_SAVED_IF_USED}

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

    def frame(self, size: int, used: set[int]) -> tuple[bytes, bytes]:
        saved = sorted({rv.RA, *_IN_THE_PROLOGUE, *used.intersection(_SAVED_IF_USED)})
        slots = {register: size + 4 * index for index, register in enumerate(saved)}
        size += 4 * len(saved)
        size += -size % 16
        prologue = rv.addi(rv.SP, rv.SP, -size) + b"".join(rv.sw(r, rv.SP, at) for r, at in slots.items())
        prologue += rv.mv(rv.S0, rv.A3) + self.take_arguments(*_IN_THE_PROLOGUE)
        epilogue = self.give_result() + b"".join(rv.lw(r, rv.SP, at) for r, at in slots.items())
        return prologue, epilogue + rv.addi(rv.SP, rv.SP, size) + rv.ret()
