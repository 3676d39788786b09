"""Functions for the ESP32 and the S3: the windowed ABI, zero-overhead loops, `min`, `max` and division."""

import contextlib
from collections.abc import Callable, Iterator
from types import MappingProxyType

from espflock.devices.native import function
from espflock.devices.native import xtensa as xt
from espflock.devices.native.bitfields import wrapped
from espflock.devices.native.function import Function, Operand, Test, Value
from espflock.devices.native.instructions import Instruction, nothing

_SAVE_AREAS = 32  # The top of a frame takes registers that overflow the window: a caller's 4, and our 4.
_AGAINST_ZERO = {"==": xt.beqz, "!=": xt.bnez, "<": xt.bltz, ">=": xt.bgez}


def _shift_left(target: int, source: int, shift: int) -> bytes:
    return xt.ssl(shift) + xt.sll(target, source)


def _shift_right(target: int, source: int, shift: int) -> bytes:
    return xt.ssr(shift) + xt.sra(target, source)


def _shift_right_unsigned(target: int, source: int, shift: int) -> bytes:
    return xt.ssr(shift) + xt.srl(target, source)


def _power_of_two(target: int, shift: int) -> bytes:
    return xt.ssl(shift) + xt.movi(target, 1) + xt.sll(target, target)


_BY_SET_AMOUNT: dict[object, Callable[[int, int], bytes]] = {
    _shift_right: xt.sra,
    _shift_right_unsigned: xt.srl,
}


class XtensaFunction(Function):
    CHOICES = range(xt.A2, xt.A15 + 1)
    STACK_POINTER = xt.A1
    OPERATIONS = MappingProxyType({
        "+": xt.add, "-": xt.sub, "*": xt.mull, "/": xt.quos, "%": xt.rems,
        "&": xt.and_, "|": xt.or_, "^": xt.xor,
        "<<": _shift_left, ">>": _shift_right, ">>u": _shift_right_unsigned,
    })  # fmt: skip
    BRANCHES = MappingProxyType(
        {"==": xt.beq, "!=": xt.bne, "<": xt.blt, ">=": xt.bge, "<u": xt.bltu, ">=u": xt.bgeu}
    )
    LOADS = MappingProxyType({"ptr8": xt.l8ui, "ptr16": xt.l16ui, "signed16": xt.l16si, "ptr32": xt.l32i})
    STORES = MappingProxyType({"ptr8": xt.s8i, "ptr16": xt.s16i, "ptr32": xt.s32i})
    MOVE, CONSTANT, JUMP = staticmethod(xt.mov), staticmethod(xt.load_constant), staticmethod(xt.j)

    def immediate(self, symbol: str, left: Value, right: int) -> Value | None:
        if symbol == "+" and right == wrapped(right, 8):
            return self.compute(xt.addi, left, right)
        if symbol == "+" and right == wrapped(right, 16) and not right % 256:
            return self.compute(xt.addmi, left, right)
        if symbol == "&" and 0 < right < 1 << 16 and (right + 1).bit_count() == 1:
            return self.compute(xt.extui, left, 0, right.bit_length())
        if symbol == "*" and right == -1:
            return self.compute(xt.neg, left)
        if symbol in ("<<", ">>"):
            return self.compute(xt.slli if symbol == "<<" else xt.srai, left, right)
        return None

    def limit(self, variable: Value, bound: Operand, above: bool) -> None:
        variable.set(self.compute(xt.min_ if above else xt.max_, variable, self.held(bound)))

    def element(self, pointer: Value, index: Value, size: int) -> Value:
        return self.compute({1: xt.add, 2: xt.addx2, 4: xt.addx4}[size], index, pointer)

    def branch(self, test: Test, target: Instruction) -> None:
        if test.right == 0 and test.relation in _AGAINST_ZERO:
            self._branch(_AGAINST_ZERO, test.relation, (self.held(test.left),), target)
        else:
            super().branch(test, target)

    @contextlib.contextmanager
    def loop(self, test: Callable[[], Test], trips: Value | None = None) -> Iterator[None]:
        if not trips:
            with super().loop(test):
                yield
            return
        top, end = Instruction(), Instruction()
        with self.body([Instruction(xt.loopnez, None, (trips,), target=end, depth=self._depth), top]):
            yield
            # A branch to the very end would leave the loop; and a loop cannot be empty.
            if any(each.target for each in self.code) or all(each.pure for each in self.code):
                self.emit(xt.nop)
            self.code.append(Instruction(nothing, target=top))
        self.code.append(end)

    def hoist(self, body: list[Instruction]) -> list[Instruction]:
        """Also sets the one shift register before the loop, if the loop can do with a single amount."""
        hoisted = super().hoist(body)
        changing = {each.result for each in body}
        for each in body:
            if each.encode is _shift_left and each.sources[1] not in changing:
                factor = Value(self)
                hoisted.append(Instruction(_power_of_two, factor, each.sources[1:], pure=True))
                each.encode, each.sources = xt.mull, (each.sources[0], factor)
        shifts = [each for each in body if each.encode is _shift_left or each.encode in _BY_SET_AMOUNT]
        amounts = {each.sources[1] for each in shifts}
        if len(amounts) == 1 and changing.isdisjoint(amounts):
            hoisted.append(Instruction(xt.ssr, None, tuple(amounts)))
            for each in shifts:
                each.encode, each.sources, each.pure = _BY_SET_AMOUNT[each.encode], each.sources[:1], False
        return hoisted

    def padding(self, instruction: Instruction, address: int) -> bytes:
        """A loop's first instruction must lie within one word. The loader aligns a function to a word."""
        return xt.nop() if instruction.encode is xt.loopnez and (address + xt.SIZE) % 4 > 1 else b""

    def hand_over(self, result: int) -> bytes:
        return xt.mov(xt.A10, result)

    def frame(self, size: int, used: set[int]) -> tuple[bytes, bytes]:
        table, count, keywords, arguments, convert = xt.A2, xt.A3, xt.A4, xt.A5, xt.A6
        prologue = xt.entry(xt.A1, size + -size % 16 + _SAVE_AREAS)
        for offset in (*function.TO_CONSTANTS, 4 * self.table_index):
            prologue += xt.l32i(table, table, offset)
        refuse = xt.mov(xt.A10, count) + xt.mov(xt.A11, keywords) + xt.load_constant(xt.A12, self.signature)
        refuse += xt.l32i(xt.A8, table, function.WRONG_ARGUMENT_COUNT) + xt.callx8(xt.A8)
        prologue += xt.addi(xt.A8, count, -len(self.types)) + xt.or_(xt.A8, xt.A8, keywords)
        prologue += xt.beqz(xt.A8, xt.SIZE + len(refuse)) + refuse
        prologue += xt.s32i(table, xt.A1, 0) + xt.l32i(convert, table, function.FROM_OBJECT)
        for index, kind in enumerate(self.types):
            prologue += xt.l32i(xt.A10, arguments, 4 * index) + xt.movi(xt.A11, function.TYPE_CODES[kind])
            prologue += xt.callx8(convert) + xt.s32i(xt.A10, xt.A1, 4 + 4 * index)
        epilogue = xt.l32i(table, xt.A1, 0)
        if self.returns:
            epilogue += xt.l32i(xt.A8, table, function.TO_OBJECT) + xt.movi(
                xt.A11, function.TYPE_CODES["int"]
            )
            epilogue += xt.callx8(xt.A8) + xt.mov(xt.A2, xt.A10)
        else:
            epilogue += xt.l32i(xt.A2, table, function.NONE)
        return prologue, epilogue + xt.retw()
