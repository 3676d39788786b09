"""Builds one function from expressions, branches and loops. A subclass picks a chip's instructions.

Constants are folded, an expression met twice is computed once, and what an innermost loop does not
change is computed before it.
"""

import contextlib
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from espflock.devices.native import registers
from espflock.devices.native.instructions import (
    Encoder,
    Instruction,
    InstructionSet,
    Register,
    assemble,
    wrapped,
)

# Slots of mp_fun_table, from py/nativeglue.h, as offsets in bytes.
NONE, FROM_OBJECT, TO_OBJECT, WRONG_ARGUMENT_COUNT = 0, 4 * 3, 4 * 4, 4 * 44
_INTEGER, _POINTER = 2, 4  # Types of the conversions.
# From a function object to its module's context, and from there to the module's constants.
TO_CONSTANTS = (4, 12)

ELEMENT_BYTES = {"ptr8": 1, "ptr16": 2, "signed16": 2, "ptr32": 4}
OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", "<u": ">=u", ">=u": "<u"}

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    ">>u": lambda value, shift: value % 2**32 >> shift,
}


def _operator(symbol: str) -> "Callable[[Value, Operand], Value]":
    return lambda left, right: left.function.held(left.function.binary(symbol, left, right))


class Value(Register):
    """Python's operators on it emit instructions."""

    def __init__(self, function: "Function", variable: bool = False) -> None:
        self.function = function
        self.variable = variable

    __add__, __sub__, __mul__ = _operator("+"), _operator("-"), _operator("*")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")

    def set(self, value: "Operand") -> None:
        self.function.assign(self, value)


Operand = Value | int
Comparison = tuple[Mapping[str, Encoder], Sequence[Operand]]  # Branches by relation, and what they take.


class Test(NamedTuple):
    left: Operand
    relation: str  # A key of OPPOSITES.
    right: Operand

    def opposite(self) -> "Test":
        return Test(self.left, OPPOSITES[self.relation], self.right)


class Function(ABC):
    """It is called as viper functions are: f(function object, positional count, keyword count, arguments).

    With 0 for the function object, the call is raw: the arguments and the result are plain words.

    Word 0 of its frame holds the address of mp_fun_table, or that 0, and word 1 that of the plain arguments.
    The converted arguments follow, and then spills.
    """

    isa: ClassVar[InstructionSet]
    choices: ClassVar[Sequence[int]]  # The registers to give out, the best first.
    lost_in_a_call: ClassVar[frozenset[int]]

    def __init__(self, types: Sequence[str], returns: bool, table_index: int) -> None:
        self.types, self.returns, self.table_index = types, returns, table_index
        self.code: list[Instruction] = []
        self._depth = 0
        self._computed: dict[tuple[Encoder, tuple[Register, ...], tuple[int, ...]], Value] = {}
        self._stack = Value(self)
        self.fixed: dict[Register, int] = {self._stack: self.isa.stack_pointer}
        self.parameters = [Value(self, variable=True) for _ in types]
        self._slots: dict[Register, int] = {each: 8 + 4 * i for i, each in enumerate(self.parameters)}
        arguments = self.load("ptr32", self._stack, 1)
        for index, each in enumerate(self.parameters):
            self.code.append(
                Instruction(self.isa.loads["ptr32"], each, (arguments,), (4 * index,), pure=True)
            )
        self._result, self._exit = Value(self, variable=True), Instruction()

    # Values

    def emit(self, encode: Encoder, *operands: Operand, result: Value | None = None) -> None:
        """An instruction that stays where it is. Registers come before numbers."""
        self.code.append(Instruction(encode, result, *_split(operands), depth=self._depth))

    def read(self, encode: Encoder, *operands: Operand) -> Value:
        """The result of one that stays where it is, since it reads memory or the chip's state."""
        result = Value(self)
        self.emit(encode, *operands, result=result)
        return result

    def compute(self, encode: Encoder, *operands: Operand) -> Value:
        key = (encode, *_split(operands))
        if key not in self._computed:
            self._computed[key] = result = Value(self)
            self.code.append(Instruction(encode, result, *key[1:], pure=True, depth=self._depth))
        return self._computed[key]

    def held(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.compute(self.isa.constant, value)

    def variable(self, value: Operand) -> Value:
        variable = Value(self, variable=True)
        variable.set(value)
        return variable

    def assign(self, variable: Value, value: Operand) -> None:
        encode = self.isa.move if isinstance(value, Value) else self.isa.constant
        self.code.append(Instruction(encode, variable, *_split([value]), pure=True, depth=self._depth))
        self.changed(variable)

    def changed(self, variable: Value) -> None:
        self._computed = {key: known for key, known in self._computed.items() if variable not in key[1]}

    def binary(self, symbol: str, left: Operand, right: Operand) -> Operand:
        if symbol == "//":
            return self._floor_divide(self.held(left), self.held(right))
        if isinstance(left, int):
            if isinstance(right, int):
                return wrapped(_FOLDS[symbol](left, right), 32)
            if symbol in "+*&|^":
                left, right = right, left
        if isinstance(left, Value) and isinstance(right, int):
            if symbol == "-":
                symbol, right = "+", -right
            if symbol == "*" and right > 0 and right.bit_count() == 1:
                symbol, right = "<<", right.bit_length() - 1
            if not right and symbol not in "*&":
                return left
            if result := self.immediate(symbol, left, right):
                return result
        return self.compute(self.isa.operations[symbol], self.held(left), self.held(right))

    def _floor_divide(self, left: Value, right: Value) -> Value:
        quotient, rest = Value(self, variable=True), Value(self)
        self.emit(self.isa.operations["/"], left, right, result=quotient)
        self.emit(self.isa.operations["%"], left, right, result=rest)
        with self.when(Test(rest ^ right, "<", 0)), self.when(Test(rest, "!=", 0)):
            quotient.set(quotient - 1)
        return quotient

    def limit(self, variable: Value, bound: Operand, above: bool) -> None:
        """Brings `variable` back to `bound` if it is above that, or else if it is below."""
        with self.when(Test(bound, "<", variable) if above else Test(variable, "<", bound)):
            variable.set(bound)

    def absolute(self, value: Value) -> Value:
        return (value >> 31 | 1) * value

    def shift_to_top(self, value: Value, count: Value) -> None:
        """Doubles `value` while it is positive, and takes 1 from `count` each time."""
        with self.loop(lambda: Test(0, "<", value)):
            value.set(value + value)
            count.set(count - 1)

    def shift_out(self, value: Value, count: Value) -> None:
        """Halves `value`, which is not negative, until it is 0, and adds 1 to `count` each time."""
        with self.loop(lambda: Test(value, "!=", 0)):
            value.set(value >> 1)
            count.set(count + 1)

    def load(self, kind: str, pointer: Value, index: Operand = 0) -> Value:
        return self.read(self.isa.loads[kind], *self._address(kind, pointer, index))

    def store(self, kind: str, pointer: Value, index: Operand, value: Operand) -> None:
        self.emit(self.isa.stores[kind], self.held(value), *self._address(kind, pointer, index))

    def _address(self, kind: str, pointer: Value, index: Operand) -> tuple[Value, int]:
        if isinstance(index, int):
            return pointer, index * ELEMENT_BYTES[kind]
        return self.element(pointer, index, ELEMENT_BYTES[kind]), 0

    def element(self, pointer: Value, index: Value, size: int) -> Value:
        return pointer + index * size

    def call_raw(self, code: Value, arguments: Value) -> Value:
        """The result of another such function."""
        isa, (result, *spares, last) = self.isa, self.isa.outgoing

        def encode(target: int, code: int, arguments: int) -> bytes:
            spare = next(each for each in spares if each != arguments)
            before = isa.move(spare, code) + isa.move(last, arguments) + isa.constant(result, 0)
            return before + isa.call(spare) + isa.move(target, result)

        value = self.read(encode, code, arguments)
        self.code[-1].overwrites = self.lost_in_a_call
        return value

    # Control

    def branch(self, test: Test, target: Instruction) -> None:
        left, relation, right = test
        encoders, operands = self.comparison(self.held(left), relation, right)
        taken, opposite = encoders[relation], encoders[OPPOSITES[relation]]
        self.code.append(
            Instruction(taken, None, *_split(operands), target=target, opposite=opposite, depth=self._depth)
        )

    def comparison(self, left: Value, relation: str, right: Operand) -> Comparison:
        if right == 0 and relation in self.isa.against_zero:
            return self.isa.against_zero, [left]
        return self.isa.branches, [left, self.held(right)]

    def leave(self, result: Operand) -> None:
        self._result.set(result)
        self.code.append(Instruction(self.isa.jump, target=self._exit, falls_through=False))

    def leave_if(self, test: Test) -> None:
        """For a function that returns nothing."""
        self.branch(test, self._exit)

    @contextlib.contextmanager
    def when(self, test: Test) -> Iterator[None]:
        self.branch(test.opposite(), end := Instruction())
        yield from self._optional(end)

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` at once."""
        self.code.insert(-1, Instruction(self.isa.jump, target=(end := Instruction()), falls_through=False))
        yield from self._optional(end)

    def _optional(self, end: Instruction) -> Iterator[None]:
        before = set(self._computed.values())
        yield
        self.code.append(end)
        self._computed = {key: known for key, known in self._computed.items() if known in before}

    @contextlib.contextmanager
    def loop(self, test: Callable[[], Test], trips: Value | None = None) -> Iterator[None]:
        """Runs while the test holds. An innermost loop may tell its `trips`, for a chip that counts them."""
        top, end = Instruction(), Instruction()
        self.branch(test().opposite(), end)
        with self.body([top]):
            yield
            self.branch(test(), top)
        self.code.append(end)

    @contextlib.contextmanager
    def sweep(self, pointer: Value, step: int, trips: Value) -> Iterator[None]:
        """An innermost loop, after each trip of which `pointer` moves on by `step`."""
        end = pointer + trips * step
        with self.loop(lambda: Test(pointer, "!=", end), trips):
            yield
            pointer.set(pointer + step)

    @contextlib.contextmanager
    def body(self, opening: list[Instruction]) -> Iterator[None]:
        outer, self.code, self._computed = self.code, [], {}
        self._depth += 1
        yield
        self._depth -= 1
        body, before = self.code, []
        if all(each.depth <= self._depth + 1 for each in body):
            before = self.hoist(body)
        for each in before:
            each.depth = self._depth
        self.code, self._computed = outer + before + opening + body, {}

    def hoist(self, body: list[Instruction]) -> list[Instruction]:
        """Takes out of an innermost loop what gives the same result on every trip."""
        changing, hoisted = {each.result for each in body}, []
        for each in list(body):
            if each.pure and each.result and not each.result.variable and changing.isdisjoint(each.sources):
                changing.remove(each.result)
                body.remove(each)
                hoisted.append(each)
        return hoisted

    # Machine code

    def machine_code(self) -> bytes:
        if self.code[-1].target is self._exit and not self.code[-1].falls_through:
            self.code.pop()
        self.code.append(self._exit)
        if self.returns:
            self.emit(functools.partial(self.isa.move, self.isa.outgoing[0]), self._result)
        code = registers.tidied(self.code, self.isa.move)
        code, places = registers.allocate(code, self.choices, self.fixed, self.isa.move, self._slot_access)
        prologue, epilogue = self.frame(8 + 4 * len(self._slots), set(places.values()))
        return prologue + assemble(code, places, len(prologue), self.isa.jump, self.padding) + epilogue

    def _slot_access(self, register: Register) -> tuple[Instruction, Instruction]:
        slot = (self._stack,), (self._slots.setdefault(register, 8 + 4 * len(self._slots)),)
        load, store = self.isa.loads["ptr32"], self.isa.stores["ptr32"]
        return Instruction(load, None, *slot), Instruction(store, None, *slot)

    def take_arguments(self, arguments: int, slot: int) -> bytes:
        """Unless the call is raw, checks their number, and converts each into its slot.

        A call must keep both registers. At the start, `arguments` holds the arguments' address.
        """
        isa, load, store = self.isa, self.isa.loads["ptr32"], self.isa.stores["ptr32"]
        (table, count, keywords, _), (first, second, third, _) = isa.incoming, isa.outgoing
        due, stack = len(self.types), isa.stack_pointer
        code = b"".join(load(table, table, offset) for offset in (*TO_CONSTANTS, 4 * self.table_index))
        code += store(table, stack, 0) + isa.add_immediate(isa.spare, count, -due)
        code += isa.operations["|"](isa.spare, isa.spare, keywords)
        signature = due << 17 | due << 1  # The least and the most arguments, as the runtime's error wants it.
        refuse = load(isa.spare, table, WRONG_ARGUMENT_COUNT) + isa.move(first, count)
        refuse += isa.move(second, keywords) + isa.constant(third, signature) + isa.call(isa.spare)
        code += isa.unless(isa.spare, "==", refuse)
        # Asked for a pointer, the runtime also takes an integer. Objects come last, and are not read.
        converted = sum(kind != "object" for kind in self.types)
        loop = load(first, arguments, 0) + isa.constant(second, _POINTER)
        loop += load(isa.spare, stack, 0) + load(isa.spare, isa.spare, FROM_OBJECT) + isa.call(isa.spare)
        loop += store(first, slot, 0) + isa.add_immediate(slot, slot, 4)
        loop += isa.add_immediate(arguments, arguments, 4) + isa.add_immediate(
            isa.spare, stack, 8 + 4 * converted
        )
        code += isa.add_immediate(slot, stack, 8)
        code += (loop + isa.branches["!="](slot, isa.spare, -len(loop))) * bool(converted)
        code += isa.add_immediate(arguments, stack, 8)
        return store(table, stack, 0) + isa.unless(table, "==", code) + store(arguments, stack, 4)

    def give_result(self) -> bytes:
        """That is in the first outgoing register. Unless the call is raw, it becomes an object, or None."""
        isa, load = self.isa, self.isa.loads["ptr32"]
        (returned, *_), (result, kind, *_) = isa.incoming, isa.outgoing
        if not self.returns:
            return load(returned, isa.stack_pointer, 0) + isa.unless(
                returned, "==", load(returned, returned, NONE)
            )
        convert = load(isa.spare, isa.spare, TO_OBJECT) + isa.constant(kind, _INTEGER)
        code = load(isa.spare, isa.stack_pointer, 0) + isa.unless(
            isa.spare, "==", convert + isa.call(isa.spare)
        )
        return code if returned == result else code + isa.move(returned, result)

    def padding(self, instruction: Instruction, address: int) -> bytes:
        return b""

    @abstractmethod
    def immediate(self, symbol: str, left: Value, right: int) -> Value | None:
        """The result, if an instruction can hold the constant."""

    @abstractmethod
    def frame(self, size: int, used: set[int]) -> tuple[bytes, bytes]:
        """The prologue, and the epilogue, which finds any result in the first outgoing register."""


def _split(operands: Sequence[Operand]) -> tuple[tuple[Register, ...], tuple[int, ...]]:
    values = tuple(each for each in operands if isinstance(each, Value))
    return values, tuple(each for each in operands if isinstance(each, int))
