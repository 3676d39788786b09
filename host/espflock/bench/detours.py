"""Replaces each Xtensa instruction that QEMU cannot run in place by a jump to a stand-in, and back.

The jump counts as the one instruction. QEMU lacks the vector unit. It also keeps two copies of MAC16's m
registers, so that a multiply may see a stale one unless its load has ended a block.
"""

from collections.abc import Iterator

from espflock.bench import vector_model
from espflock.bench.elf import Segment
from espflock.devices.native import xtensa as xt
from espflock.errors import RunError

_LCOUNT = 2  # The special register with the trips that a loop has left.


def instructions(code: bytes) -> Iterator[tuple[int, bytes]]:
    """With their offsets. Only generated code can be read like this, as it has no literals."""
    at = 0
    while at < len(code):
        kind = code[at] & 15
        size = 3 if kind < 8 else 2 if kind < 14 else 4
        yield at, code[at : at + size]
        at += size


def _loads_m(instruction: bytes) -> bool:
    return instruction[0] & 15 == 4 and instruction[2] in (0x48, 0x49, 0x80)


class Detours:
    """`code` must lie within 128 kB of the kernels."""

    def __init__(self, code: Segment, state: Segment) -> None:
        self._code, self._state = code, state
        self._model: vector_model.VectorModel | None = None
        self.vector_addresses: set[int] = set()

    def add(self, function: bytes, address: int, has_vector_unit: bool) -> bytes:
        """The function as it must lie at that address."""
        changed, loop = bytearray(function), range(0)
        for at, instruction in instructions(function):
            end = at + len(instruction)
            if instruction[0] == xt.loopnez(0, 4)[0] and instruction[1] >> 4 == 9:
                loop = range(end, at + 4 + instruction[2])
            if loop and at == loop.start and at % 4 + len(instruction) > 4:
                raise RunError("A loop's first instruction crosses a word, which a chip does not allow.")
            if has_vector_unit and (decoded := vector_model.decode(instruction)):
                self._model = self._model or vector_model.VectorModel(self._code, self._state)
                self.vector_addresses.add(address + at)
                stand_in = self._model.code_for(decoded)
            elif _loads_m(instruction):
                stand_in = instruction
            else:
                continue
            start = self._code.append(stand_in)
            if end == loop.stop:
                self._repeat(address + loop.start)
            self._jump(address + end)
            changed[at : at + xt.SIZE] = xt.j(start - address - at)
        return bytes(changed)

    def _jump(self, target: int) -> None:
        self._code.data += xt.j(target - self._code.address - len(self._code.data))

    def _repeat(self, top: int) -> None:
        """What the chip does at a loop's end, which a jump there would skip."""
        trips, restore = xt.A8, xt.read_special(vector_model.SPARE, xt.A8)
        again = xt.addi(trips, trips, -1) + xt.write_special(_LCOUNT, trips) + restore
        self._code.data += xt.write_special(vector_model.SPARE, trips) + xt.read_special(_LCOUNT, trips)
        self._code.data += xt.beqz(trips, len(again) + 2 * xt.SIZE) + again
        self._jump(top)
        self._code.data += restore
