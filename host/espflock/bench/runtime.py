"""What a viper function finds around it in place of MicroPython.

An "object" here is the raw value: an integer, or the address of a buffer. So both conversions are the
identity, None and False are 0, and True is 1. Division works. Any other call ends the program.
"""

from collections.abc import Sequence

from espflock.bench.elf import Segment
from espflock.bench.targets import Target
from espflock.devices.native.mpyfile import Constant, Opaque

# The charge for one `//` or `%` inside the runtime, an estimate: entry and return, the division itself,
# and the sign tests and correction of py/smallint.c.
DIVISION_INSTRUCTIONS = 8

# Slots of mp_fun_table, from py/nativeglue.h.
_SLOTS = 50
_NONE, _FALSE, _TRUE, _FROM_OBJECT, _TO_OBJECT, _SWAP_GLOBALS = range(6)
_WRONG_ARGUMENT_COUNT, _FLOOR_DIVIDE, _MODULO = 44, 46, 47

_FIRST_STATUS = 64  # A refused call exits with this plus its slot.
_REFUSALS = {
    _SWAP_GLOBALS: "uses a global or calls a function, which needs the MicroPython runtime",
    _WRONG_ARGUMENT_COUNT: "was given the wrong number of arguments",
    _FLOOR_DIVIDE: "divided by zero",
    _MODULO: "divided by zero",
}


class Runtime:
    """Appends its routines and tables to `segment`."""

    def __init__(self, segment: Segment, target: Target, constants: Sequence[Constant]) -> None:
        refusals = [target.exit(_FIRST_STATUS + slot) for slot in range(_SLOTS)]
        slots = [segment.append(refusal) for refusal in refusals]
        slots[_NONE], slots[_FALSE], slots[_TRUE] = 0, 0, 1
        slots[_FROM_OBJECT] = slots[_TO_OBJECT] = segment.append(target.identity())
        slots[_FLOOR_DIVIDE] = segment.append(target.floor_divide(on_zero=refusals[_FLOOR_DIVIDE]))
        slots[_MODULO] = segment.append(target.modulo(on_zero=refusals[_MODULO]))
        opaque = {Opaque.FUNCTION_TABLE: segment.append_words(slots), Opaque.OBJECT: 0}

        def word(constant: Constant) -> int:
            if isinstance(constant, Opaque):
                return opaque[constant]
            return segment.append(constant) if isinstance(constant, bytes) else constant

        objects = segment.append_words([word(constant) for constant in constants])
        names = segment.address  # Any readable memory: a name is loaded only for a call that is refused.
        context = segment.append_words([0, 0, names, objects])  # mp_module_context_t
        self.function_object = segment.append_words([0, context])  # mp_obj_fun_bc_t
        self.charges = dict.fromkeys((slots[_FLOOR_DIVIDE], slots[_MODULO]), DIVISION_INSTRUCTIONS)


def describe_refusal(status: int) -> str:
    slot = status - _FIRST_STATUS
    return _REFUSALS.get(slot, f"calls the MicroPython runtime (slot {slot} of mp_fun_table)")
