"""Functions for the ESP32 and the S3: the windowed ABI, zero-overhead loops, `min`, `max` and division."""

import contextlib
from collections.abc import Callable, Iterator

from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Comparison, Function, Operand, Test, Value
from espflock.devices.native.instructions import Encoder, Instruction, nothing, wrapped

_SAVE_AREAS = 32  # The top of a frame takes registers that overflow the window: a caller's 4, and our 4.
_BY_SET_AMOUNT: dict[Encoder, Encoder] = {xt.shift_right: xt.sra, xt.shift_right_unsigned: xt.srl}


def _power_of_two(target: int, shift: int) -> bytes:
    return xt.ssl(shift) + xt.movi(target, 1) + xt.sll(target, target)


class XtensaFunction(Function):
    isa = xt.ISA
    choices = range(xt.A2, xt.A15 + 1)
    lost_in_a_call = frozenset(range(xt.A8, xt.A15 + 1))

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

    def absolute(self, value: Value) -> Value:
        return self.compute(xt.abs_, value)

    def shift_to_top(self, value: Value, count: Value) -> None:
        zeros = self.compute(xt.nsau, value) & 31
        count.set(count - zeros)
        value.set(value << zeros)

    def shift_out(self, value: Value, count: Value) -> None:
        count.set(count - self.compute(xt.nsau, value) + 32)
        value.set(0)

    def comparison(self, left: Value, relation: str, right: Operand) -> Comparison:
        if right in xt.BRANCH_CONSTANTS and relation in xt.AGAINST_CONSTANT:
            return xt.AGAINST_CONSTANT, [left, right]
        return super().comparison(left, relation, right)

    def element(self, pointer: Value, index: Value, size: int) -> Value:
        return self.compute({1: xt.add, 2: xt.addx2, 4: xt.addx4}[size], index, pointer)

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
            if each.encode is xt.shift_left and each.sources[1] not in changing:
                factor = Value(self)
                hoisted.append(Instruction(_power_of_two, factor, each.sources[1:], pure=True))
                each.encode, each.sources = xt.mull, (each.sources[0], factor)
        shifts = [each for each in body if each.encode is xt.shift_left or each.encode in _BY_SET_AMOUNT]
        amounts = {each.sources[1] for each in shifts}
        if len(amounts) == 1 and changing.isdisjoint(amounts):
            hoisted.append(Instruction(xt.ssr, None, tuple(amounts)))
            for each in shifts:
                each.encode, each.sources, each.pure = _BY_SET_AMOUNT[each.encode], each.sources[:1], False
        return hoisted

    def padding(self, instruction: Instruction, address: int) -> bytes:
        """A loop's first instruction must lie within one word. The loader aligns a function to a word."""
        return xt.nop() if instruction.encode is xt.loopnez and (address + xt.SIZE) % 4 > 1 else b""

    def frame(self, size: int, used: set[int]) -> tuple[bytes, bytes]:
        prologue = xt.entry(xt.A1, size + -size % 16 + _SAVE_AREAS)
        prologue += self.take_arguments(xt.A5, xt.A6)
        return prologue, self.give_result() + xt.retw()
