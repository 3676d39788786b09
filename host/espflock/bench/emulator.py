"""Executes a firmware module's viper functions as Xtensa or RV32 machine code under qemu-user."""

from pathlib import Path

from espflock.bench import qemu
from espflock.bench.memory import Argument, GuardedMemory
from espflock.bench.program import MEMORY, Call, Kernels
from espflock.bench.qemu import EmulationError
from espflock.bench.runtime import TARGETS

ARCHITECTURES = tuple(TARGETS)


class EmulatedModule(Kernels):
    """The module's ordinary code is compiled but never run, so a function may use no global.

    An argument is an integer or a contiguous buffer. Buffers are updated in place, and those that overlap
    on the PC overlap in the call. EmulationError reports a call into the runtime, a wild access, an
    unaligned one on Xtensa, or a write outside the buffers. A read just outside them is not noticed.
    """

    def __init__(self, source_path: Path | str, architecture: str, tier: str = "viper") -> None:
        super().__init__(architecture)
        self.add_module(Path(source_path), tier)
        self.names = tuple(self.kernels)

    def call(self, name: str, *arguments: Argument) -> int:
        """The function's return value as a signed word; 0 if it returns nothing."""
        return self._run(name, arguments, None)[0]

    def count(self, name: str, *arguments: Argument) -> tuple[int, int]:
        """The return value, and the instructions executed.

        Those are the function's own, and `runtime.DIVISION_INSTRUCTIONS` for each `//` and `%`. What the
        interpreter does to call it and to convert its arguments is left out.
        """
        return self._run(name, arguments, self._meter())

    def _run(self, name: str, arguments: tuple[Argument, ...], meter: qemu.Meter | None) -> tuple[int, int]:
        memory = GuardedMemory(arguments, MEMORY)
        try:
            outcome = self._execute([Call(name, tuple(memory.words))], memory.segments, meter)
            memory.copy_back(outcome.output[4:])
        except EmulationError as error:
            raise EmulationError(f"{name} on {self.architecture} {error}") from None
        return int.from_bytes(outcome.output[:4], "little", signed=True), sum(outcome.counts)
