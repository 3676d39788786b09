"""Runs a list of kernel calls in one QEMU process, and counts the instructions of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espflock.bench import elf, qemu
from espflock.bench.detours import Detours
from espflock.bench.qemu import Count, EmulationError
from espflock.bench.runtime import TARGETS, Runtime
from espflock.devices.firmware import compile_tier
from espflock.devices.native import viper_definitions
from espflock.devices.native.mpyfile import Constant, read_module

Memory = NDArray[np.uint8]
Outcome = tuple[list[int], Memory, list[Count]]  # the calls' results, the memory after, and their counts

# The memory map. The gaps are not mapped.
_RUNTIME, _KERNELS, _DRIVER, _RESULTS = 0x0100_0000, 0x0180_0000, 0x0200_0000, 0x0300_0000
_DETOURS, _VECTOR_STATE, _STEPS = 0x0180_8000, 0x01C0_0000, 0x01E0_0000
MEMORY = 0x0400_0000

SEQUENCER = "run_steps"


@dataclass(frozen=True)
class Pointer:
    offset: int  # into the memory


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: tuple[int | Pointer, ...]


class Program:
    """Machine code, with what it needs of a runtime."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.code_bytes = 0
        self.target = TARGETS[architecture]
        self._runtime = elf.Segment(_RUNTIME, writable=False)
        self._code = elf.Segment(_KERNELS, writable=False)
        self._steps = elf.Segment(_STEPS, writable=False)  # the sequencer lies apart, to be counted apart
        self.kernels: dict[str, tuple[int, int]] = {}  # its address, and that of its function object
        self._charges: dict[int, dict[int, int]] = {_KERNELS: {}, _STEPS: {}}  # by the caller's segment
        self._stand_ins = elf.Segment(_DETOURS, writable=False), elf.Segment(_VECTOR_STATE, writable=True)
        self._detours = Detours(*self._stand_ins)
        self.vector_addresses = self._detours.vector_addresses

    def add_module(self, source: Path, tier: str) -> None:
        names = [function.name for function in viper_definitions(source.read_bytes())]
        compiled = read_module(compile_tier(source, self.architecture, tier))
        if len(set(names)) != len(names) or len(names) != len(compiled.viper_code):
            raise EmulationError(f"{source} defines a viper function twice, or in code that cannot run")
        self.add_code(dict(zip(names, compiled.viper_code, strict=True)), compiled.constants, tier)

    def add_code(
        self, functions: Mapping[str, bytes], constants: Sequence[Constant] = (), tier: str = "viper"
    ) -> None:
        segment = self._steps if SEQUENCER in functions else self._code
        runtime = Runtime(self._runtime, self.target, constants, has_lists=segment is self._steps)
        self._charges[segment.address] |= runtime.charges
        for name, code in functions.items():
            if self.architecture == "xtensawin" and tier != "viper" and segment is self._code:
                code = self._detours.add(code, self._code.append(b""), has_vector_unit=tier == "vector")
            address = segment.append(code)
            self.kernels[name] = (
                address,
                self._runtime.append_words([0, runtime.context, 0, address]),
            )  # mp_obj_fun_bc_t
            self.code_bytes += len(code)

    def run(self, calls: Sequence[Call], memory: Memory, counted: bool = True) -> Outcome:
        """The counts are those of the kernels, also where the sequencer calls them, and then its own."""
        return self._execute(calls, [elf.Segment(MEMORY, True, bytearray(memory.data))], counted)

    def _execute(self, calls: Sequence[Call], data: Sequence[elf.Segment], counted: bool) -> Outcome:
        target = self.target
        driver = elf.Segment(_DRIVER, writable=False)
        data = [elf.Segment(_RESULTS, writable=True, data=bytearray(4 * len(calls))), *data]
        steps = []
        for index, call in enumerate(calls):
            address, function = self.kernels[call.kernel]
            words = [MEMORY + each.offset if isinstance(each, Pointer) else each for each in call.arguments]
            # A viper function is f(function object, positional count, keyword count, arguments).
            registers = (function, len(words), 0, driver.append_words(words))
            steps.append(target.call(address, registers, _RESULTS + 4 * index))
        steps += [target.write(segment.address, len(segment.data)) for segment in data]
        entry = driver.append(b"".join([*steps, target.exit(0)]))
        stand_ins = [segment for segment in (*self._stand_ins, self._steps) if segment.data]
        program = elf.program(
            target.elf_machine, entry, [self._runtime, self._code, *stand_ins, driver, *data]
        )
        output = np.frombuffer(qemu.run(target, program), np.uint8)
        entries = {address for address, _ in self.kernels.values()}
        counts: list[Count] = []
        for code in (self._code, self._steps)[: counted and 1 + (calls[0].kernel == SEQUENCER)]:
            counts += qemu.count(
                target, program, code, entries, self._charges[code.address], self.vector_addresses
            )
        if counted and len(counts) < len(calls):
            raise EmulationError(f"cannot be counted: QEMU logged {len(counts)} of {len(calls)} calls")
        results, memory = np.split(output, [4 * len(calls)])
        return results.view("<i4").tolist(), memory.copy(), counts
