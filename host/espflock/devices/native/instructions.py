"""Instructions whose registers and distances are still open, and their assembly into bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

Encoder = Callable[..., bytes]


class Register:
    """A word that a function holds. The allocator gives it one of the chip's registers, or a stack slot."""

    variable = False  # If not, one instruction alone writes it.


def nothing(*_: int) -> bytes:
    return b""


@dataclass(eq=False)
class Instruction:
    """`encode` takes the result, the sources, the numbers and the distance to the target, in that order.

    One that encodes to nothing serves as a label.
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

    def encoded(each: Instruction, address: int, target: int) -> bytes:
        pad = padding(each, address)
        if not each.target:
            return pad + each.encode(*operands[each])
        distance = target - address - len(pad)
        if each.opposite and each in far:
            size = len(each.opposite(*operands[each], 0))
            return pad + each.opposite(*operands[each], size + len(jump(0))) + jump(distance - size)
        return pad + each.encode(*operands[each], distance)

    while True:
        starts = accumulate(code, lambda at, each: at + len(encoded(each, at, at + 8)), initial=start)
        addresses = dict(zip(code, starts, strict=False))
        parts = []
        for each in code:
            try:
                parts.append(encoded(each, addresses[each], addresses[each.target or each]))
            except ValueError:
                if each in far or not each.opposite:
                    raise
                far.add(each)
        if len(parts) == len(code):
            return b"".join(parts)
