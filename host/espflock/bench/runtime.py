"""What a viper function finds around it in place of MicroPython.

An "object" here is the raw value: an integer, or the address of a buffer. So both conversions are the
identity, None and False are 0, and True is 1. Division works. For the sequencer, a list is the address of its
words, and subscripts and calls of kernels work too. Any other call ends the program.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from espflock.bench.elf import Segment
from espflock.devices.native import rv32 as rv
from espflock.devices.native import xtensa as xt
from espflock.devices.native.instructions import Encoder, InstructionSet
from espflock.devices.native.mpyfile import Constant, Opaque

# The charge for one `//` or `%` inside the runtime, an estimate: entry and return, the division itself,
# and the sign tests and correction of py/smallint.c.
DIVISION_INSTRUCTIONS = 8
# Estimates too, from py/objlist.c and py/runtime.c. A call includes converting about six arguments.
_SUBSCRIPT_INSTRUCTIONS, _CALL_INSTRUCTIONS = 50, 220

# Slots of mp_fun_table, from py/nativeglue.h.
_SLOTS = 50
_NONE, _FALSE, _TRUE, _FROM_OBJECT, _TO_OBJECT, _SWAP_GLOBALS = range(6)
_SUBSCRIPT, _IS_TRUE, _CALL = 15, 16, 27
_WRONG_ARGUMENT_COUNT, _FLOOR_DIVIDE, _MODULO = 44, 46, 47
_SENTINEL = 4  # the value with which a subscript loads

_STDOUT = 1
_FIRST_STATUS = 64  # A refused call exits with this plus its slot.
_REFUSALS = {
    _SWAP_GLOBALS: "uses a global or calls a function, which needs the MicroPython runtime",
    _WRONG_ARGUMENT_COUNT: "was given the wrong number of arguments",
    _FLOOR_DIVIDE: "divided by zero",
    _MODULO: "divided by zero",
}


@dataclass
class Target:
    """An architecture under QEMU, and the few routines that stand in for MicroPython around a kernel."""

    isa: InstructionSet
    qemu: tuple[str, ...]
    elf_machine: int
    enter: bytes  # A function's first instructions,
    leave: bytes  # and its last.
    system_call: bytes
    system_registers: Sequence[int]  # For that call's number, and then its arguments.
    write_number: int
    exit_number: int
    jump_to: Encoder  # The address in a register,
    scratch: int  # such as this one, which a callee may use at once.

    def call(self, function: int, arguments: Sequence[int], result: int) -> bytes:
        """Calls the address `function`, and stores what it returns at the address `result`."""
        isa = self.isa
        code = b"".join(map(isa.constant, isa.outgoing, arguments))
        code += isa.constant(isa.spare, function) + isa.call(isa.spare)
        return code + isa.constant(isa.spare, result) + isa.stores["ptr32"](isa.outgoing[0], isa.spare, 0)

    def write(self, address: int, size: int) -> bytes:
        """Copies memory to standard output."""
        return self._system_call(self.write_number, _STDOUT, address, size)

    def exit(self, status: int) -> bytes:
        return self._system_call(self.exit_number, status)

    def identity(self) -> bytes:
        """A function that returns its first argument."""
        return self.enter + self.leave

    def tagged(self) -> bytes:
        """A function that makes an odd object of an integer, as MicroPython does, so none is the sentinel."""
        value = self.isa.incoming[0]
        return (
            self.enter
            + self.isa.operations["+"](value, value, value)
            + self.isa.add_immediate(value, value, 1)
            + self.leave
        )

    def subscript(self) -> bytes:
        """`mp_obj_subscr`, which takes tagged integers. A list holds them plain, as kernels take them."""
        isa, (items, index, value, test) = self.isa, self.isa.incoming
        add = isa.operations["+"]
        code = add(items, items, index) + add(items, items, index) + isa.add_immediate(items, items, -2)
        store = isa.constant(test, 1) + isa.operations["&"](test, test, value)
        store += isa.unless(test, "==", isa.shift_down(value, value, 1)) + isa.stores["ptr32"](
            value, items, 0
        )
        code += isa.add_immediate(test, value, -_SENTINEL) + isa.unless(test, "==", store)
        return self.enter + code + isa.loads["ptr32"](items, items, 0) + self.leave

    def call_kernel(self) -> bytes:
        """`mp_native_call_function_n_kw`. It moves the arguments' address up, and jumps to the kernel."""
        isa = self.isa
        # Before `enter`, a function's arguments lie where its caller put them.
        function, _, keywords, arguments = isa.outgoing
        code = isa.move(arguments, keywords) + isa.constant(keywords, 0)
        return code + isa.loads["ptr32"](self.scratch, function, 12) + self.jump_to(self.scratch)

    def floor_divide(self, on_zero: bytes) -> bytes:
        """`mp_small_int_floor_divide`: where the signs differ, it moves the dividend, which may wrap."""
        isa, (dividend, divisor, signs, _) = self.isa, self.isa.incoming
        move = isa.operations["-"](dividend, dividend, divisor) + isa.add_immediate(dividend, dividend, -1)
        move += isa.unless(divisor, "<", isa.add_immediate(dividend, dividend, 2))
        code = isa.operations["^"](signs, dividend, divisor) + isa.unless(signs, ">=", move)
        return self._division(code + isa.operations["/"](dividend, dividend, divisor), on_zero)

    def modulo(self, on_zero: bytes) -> bytes:
        """`mp_small_int_modulo`: the result has the divisor's sign."""
        isa, (rest, divisor, signs, _) = self.isa, self.isa.incoming
        correct = isa.operations["^"](signs, rest, divisor)
        correct += isa.unless(signs, ">=", isa.operations["+"](rest, rest, divisor))
        code = isa.operations["%"](rest, rest, divisor) + isa.unless(rest, "==", correct)
        return self._division(code, on_zero)

    def _division(self, code: bytes, on_zero: bytes) -> bytes:
        return self.enter + self.isa.unless(self.isa.incoming[1], "==", code + self.leave) + on_zero

    def _system_call(self, *number_and_arguments: int) -> bytes:
        loads = map(self.isa.constant, self.system_registers, number_and_arguments)
        return b"".join(loads) + self.system_call


TARGETS = {
    "xtensawin": Target(
        # Like the ESP32's core, dc233c has register windows and MAC16, and traps unaligned accesses.
        xt.ISA, qemu=("qemu-xtensa", "-cpu", "dc233c"), elf_machine=94,
        enter=xt.entry(xt.A1, 32), leave=xt.retw(),
        system_call=xt.syscall(), system_registers=(xt.A2, xt.A6, xt.A3, xt.A4),
        write_number=13, exit_number=118, jump_to=xt.jx, scratch=xt.A9,
    ),
    "rv32imc": Target(
        rv.ISA, qemu=("qemu-riscv32",), elf_machine=243,
        enter=b"", leave=rv.ret(),
        system_call=rv.ecall(), system_registers=(rv.A7, rv.A0, rv.A1, rv.A2),
        write_number=64, exit_number=93, jump_to=partial(rv.jalr, rv.ZERO), scratch=rv.T0,
    ),
}  # fmt: skip


class Runtime:
    """Appends its routines and tables to `segment`."""

    def __init__(
        self, segment: Segment, target: Target, constants: Sequence[Constant], has_lists: bool
    ) -> None:
        refusals = [target.exit(_FIRST_STATUS + slot) for slot in range(_SLOTS)]
        slots = [segment.append(refusal) for refusal in refusals]
        slots[_NONE], slots[_FALSE], slots[_TRUE] = 0, 0, 1
        slots[_FROM_OBJECT] = slots[_TO_OBJECT] = segment.append(target.identity())
        slots[_FLOOR_DIVIDE] = segment.append(target.floor_divide(on_zero=refusals[_FLOOR_DIVIDE]))
        slots[_MODULO] = segment.append(target.modulo(on_zero=refusals[_MODULO]))
        self.charges = dict.fromkeys((slots[_FLOOR_DIVIDE], slots[_MODULO]), DIVISION_INSTRUCTIONS)
        if has_lists:
            slots[_IS_TRUE], slots[_TO_OBJECT] = slots[_FROM_OBJECT], segment.append(target.tagged())
            slots[_SUBSCRIPT], slots[_CALL] = map(segment.append, (target.subscript(), target.call_kernel()))
            self.charges |= {slots[_SUBSCRIPT]: _SUBSCRIPT_INSTRUCTIONS, slots[_CALL]: _CALL_INSTRUCTIONS}
        opaque = {Opaque.FUNCTION_TABLE: segment.append_words(slots), Opaque.OBJECT: 0}

        def word(constant: Constant) -> int:
            if isinstance(constant, Opaque):
                return opaque[constant]
            return segment.append(constant) if isinstance(constant, bytes) else constant

        objects = segment.append_words([word(constant) for constant in constants])
        names = segment.address  # Any readable memory: a name is loaded only for a call that is refused.
        self.context = segment.append_words([0, 0, names, objects])  # mp_module_context_t


def describe_refusal(status: int) -> str:
    slot = status - _FIRST_STATUS
    return _REFUSALS.get(slot, f"calls the MicroPython runtime (slot {slot} of mp_fun_table)")
