"""Executes a firmware module's viper functions as Xtensa or RV32 machine code under qemu-user."""

from pathlib import Path

from espflock.bench import elf, qemu
from espflock.bench.memory import Argument, GuardedMemory
from espflock.bench.qemu import EmulationError
from espflock.bench.runtime import Runtime, describe_refusal
from espflock.bench.targets import TARGETS
from espflock.devices.firmware import compile_tier, sources
from espflock.devices.native import viper_definitions
from espflock.devices.native.mpyfile import read_module

ARCHITECTURES = tuple(TARGETS)

# The memory map. The gaps are not mapped.
_MODULE, _DRIVER, _RESULT, _BUFFERS = 0x0100_0000, 0x0200_0000, 0x0300_0000, 0x0400_0000
_WORD = 4


class EmulatedModule:
    """The module's ordinary code is compiled but never run, so a function may use no global.

    An argument is an integer or a contiguous buffer. Buffers are updated in place, and those that overlap
    on the PC overlap in the call. EmulationError reports a call into the runtime, a wild access, an
    unaligned one on Xtensa, or a write outside the buffers. A read just outside them is not noticed.
    """

    def __init__(self, source_path: Path | str, architecture: str, tier: str = "viper") -> None:
        source = Path(source_path)
        compiled = read_module(compile_tier(source, architecture, tier))
        self.architecture = architecture
        self.names = tuple(function.name for function in viper_definitions(source.read_bytes()))
        if len(set(self.names)) != len(self.names) or len(self.names) != len(compiled.viper_code):
            raise EmulationError(f"{source} defines a viper function twice, or in code that cannot run")
        self.code_bytes = sum(map(len, compiled.viper_code))  # Of all viper functions together.
        self._target = TARGETS[architecture]
        self._segment = elf.Segment(_MODULE, writable=False)
        self._runtime = Runtime(self._segment, self._target, compiled.constants)
        self._code: dict[str, range] = {}
        for name, code in zip(self.names, compiled.viper_code, strict=True):
            start = self._segment.append(code)
            self._code[name] = range(start, start + len(code))

    def call(self, name: str, *arguments: Argument) -> int:
        """The function's return value as a signed word; 0 if it returns nothing."""
        return self._run(name, arguments, None)[0]

    def count(self, name: str, *arguments: Argument) -> tuple[int, int]:
        """The return value, and the instructions executed.

        Those are the function's own, and `runtime.DIVISION_INSTRUCTIONS` for each `//` and `%`. What the
        interpreter does to call it and to convert its arguments is left out.
        """
        return self._run(name, arguments, qemu.Meter(self._code[name], self._runtime.charges))

    def _run(self, name: str, arguments: tuple[Argument, ...], meter: qemu.Meter | None) -> tuple[int, int]:
        memory = GuardedMemory(arguments, _BUFFERS)
        try:
            outcome = qemu.run(self._target.qemu, self._program(name, memory), meter)
            if outcome.status:
                raise EmulationError(describe_refusal(outcome.status))
            memory.copy_back(outcome.output[_WORD:])
        except EmulationError as error:
            raise EmulationError(f"{name} on {self.architecture} {error}") from None
        return int.from_bytes(outcome.output[:_WORD], "little", signed=True), outcome.instructions

    def _program(self, name: str, memory: GuardedMemory) -> bytes:
        """It calls the function, then prints the result and each segment of `memory`."""
        target = self._target
        driver = elf.Segment(_DRIVER, writable=False)
        result = elf.Segment(_RESULT, writable=True, data=bytearray(_WORD))
        # A viper function is f(function object, positional count, keyword count, arguments).
        registers = (self._runtime.function_object, len(memory.words), 0, driver.append_words(memory.words))
        writes = [target.write(segment.address, len(segment.data)) for segment in (result, *memory.segments)]
        call = target.call(self._code[name].start, registers, result.address)
        entry = driver.append(b"".join([call, *writes, target.exit(0)]))
        return elf.program(target.elf_machine, entry, [self._segment, driver, result, *memory.segments])


def emulated_kernels(architecture: str, tier: str) -> dict[str, EmulatedModule]:
    """The module of each kernel of the model path, by the kernel's name.

    Tiers take the same arguments and give the same bits, except in two buffers that are each tier's own:
    `t`, which only the same tier's `prepare` can fill, and the `out` of `transposed` before its last piece.
    """
    files = [path for name, path in sources().items() if name.startswith("flock/kernels/")]
    modules = [EmulatedModule(file, architecture, tier) for file in files]
    return {name: module for module in modules for name in module.names}
