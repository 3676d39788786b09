"""What the chips' instructions have in common: their fields, their roles, and their assembly into bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

Encoder = Callable[..., bytes]

_BEYOND_SHORT = 4000  # Bytes, which only the long form of an RV32 branch or jump reaches.


def unsigned(value: int, bits: int, scale: int = 1) -> int:
    """The field that holds `value`, in units of `scale`."""
    if value % scale or not 0 <= value // scale < 1 << bits:
        raise ValueError(f"{value} does not fit {bits} unsigned bits in units of {scale}")
    return value // scale


def signed(value: int, bits: int) -> int:
    """The two's complement field that holds `value`."""
    if value != wrapped(value, bits):
        raise ValueError(f"{value} does not fit {bits} signed bits")
    return value % (1 << bits)


def wrapped(value: int, bits: int) -> int:
    """The low `bits` of `value`, read as a signed number."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


@dataclass(frozen=True)
class InstructionSet:
    """A chip's encoders and registers by their roles, for code that is written once for both chips."""

    operations: Mapping[str, Encoder]  # Between two registers.
    branches: Mapping[str, Encoder]
    against_zero: Mapping[str, Encoder]  # Branches on one register.
    loads: Mapping[str, Encoder]
    stores: Mapping[str, Encoder]
    add_immediate: Encoder
    shift_down: Encoder  # By a constant.
    move: Encoder
    constant: Encoder
    jump: Encoder
    call: Encoder  # To the address in a register.
    stack_pointer: int
    outgoing: Sequence[
        int
    ]  # A call's first four arguments, as the caller sees them. The result is the first.
    incoming: Sequence[int]  # The same, as the callee sees them.
    spare: int  # It holds no argument, and a call does not keep it.

    def unless(self, register: int, relation: str, *steps: bytes) -> bytes:
        """The steps, behind a branch that skips them if `register` has that relation to zero."""
        branch, body = self.against_zero[relation], b"".join(steps)
        return branch(register, len(branch(register, len(body) + 4)) + len(body)) + body


class Register:
    """A word that a function holds. The allocator gives it one of the chip's registers, or a stack slot."""

    variable = False  # If not, one instruction alone writes it.


def nothing(*_: int) -> bytes:
    return b""


@dataclass(eq=False)
class Instruction:
    """Its registers and distances are still open. One that encodes to nothing serves as a label.

    `encode` takes the result, the sources, the numbers and the distance to the target, in that order.
    """

    encode: Encoder = nothing
    result: Register | None = None
    sources: tuple[Register, ...] = ()
    numbers: tuple[int, ...] = ()
    pure: bool = False  # It only computes its result from its sources, so it may be moved or dropped.
    target: "Instruction | None" = None
    falls_through: bool = True
    opposite: Encoder | None = None  # Of a branch: the one that is taken when this one is not.
    depth: int = 0  # Loops around it.
    overwrites: frozenset[int] = frozenset()  # The chip's registers that a call does not keep.


def assemble(
    code: Sequence[Instruction],
    places: Mapping[Register, int],
    start: int,
    jump: Encoder,
    padding: Callable[[Instruction, int], bytes],
) -> bytes:
    """A branch that cannot reach its target becomes its opposite, over a jump."""
    operands = {
        each: (*(places[r] for r in (each.result, *each.sources) if r), *each.numbers) for each in code
    }
    far: set[Instruction] = set()
    long: set[Instruction] = set()  # Those that have a short form, which does not reach.

    def encoded(each: Instruction, address: int, target: int) -> bytes:
        pad = padding(each, address)
        if not each.target:
            return pad + each.encode(*operands[each])
        distance = target - address - len(pad)
        if each.opposite and each in far:
            size = len(each.opposite(*operands[each], 0))
            return pad + each.opposite(*operands[each], size + len(jump(0))) + jump(distance - size)
        return pad + each.encode(*operands[each], distance)

    def size(each: Instruction, address: int) -> int:
        return len(encoded(each, address, address + (_BEYOND_SHORT if each in long else 8)))

    while True:
        starts = accumulate(code, lambda at, each: at + size(each, at), initial=start)
        addresses = dict(zip(code, starts, strict=False))
        parts = []
        for each in code:
            try:
                part = encoded(each, addresses[each], addresses[each.target or each])
            except ValueError:
                if each in far or not each.opposite:
                    raise
                far.add(each)
                continue
            if len(part) == size(each, addresses[each]):
                parts.append(part)
            else:
                long.add(each)
        if len(parts) == len(code):
            return b"".join(parts)
