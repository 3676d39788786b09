"""Runs a list of kernel calls in one QEMU process, and counts the instructions of each."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espflock.bench import elf, qemu
from espflock.bench.emulator import EmulatedModule
from espflock.bench.qemu import EmulationError
from espflock.bench.runtime import Runtime, describe_refusal
from espflock.bench.targets import TARGETS
from espflock.devices.firmware import compile_tier
from espflock.devices.native.mpyfile import Constant, read_module

Memory = NDArray[np.uint8]

# The memory map. The gaps are not mapped.
_RUNTIME, _KERNELS, _DRIVER, _RESULTS, _MEMORY = range(0x0100_0000, 0x0600_0000, 0x0100_0000)


@dataclass(frozen=True)
class Pointer:
    offset: int  # into the memory


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: tuple[int | Pointer, ...]


@dataclass(frozen=True)
class Executed:
    results: list[int]
    memory: Memory


class Program:
    """A count is the same as that of `EmulatedModule.count`, which takes one process a call."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.code_bytes = 0
        self._target = TARGETS[architecture]
        self._runtime = elf.Segment(_RUNTIME, writable=False)
        self._code = elf.Segment(_KERNELS, writable=False)
        self._kernels: dict[str, tuple[int, int]] = {}  # its address, and that of its function object
        self._charges: dict[int, int] = {}
        # A missing QEMU is reported now, before any work.
        start = elf.Segment(_DRIVER, writable=False, data=bytearray(self._target.exit(0)))
        qemu.run(self._target.qemu, elf.program(self._target.elf_machine, _DRIVER, [start]), None)

    @property
    def kernels(self) -> list[str]:
        return list(self._kernels)

    def add_module(self, source: Path, tier: str) -> None:
        names = EmulatedModule(source, self.architecture, tier).names
        compiled = read_module(compile_tier(source, self.architecture, tier))
        self.add_code(dict(zip(names, compiled.viper_code, strict=True)), compiled.constants)

    def add_code(self, functions: Mapping[str, bytes], constants: Sequence[Constant] = ()) -> None:
        runtime = Runtime(self._runtime, self._target, constants)
        self._charges |= runtime.charges
        for name, code in functions.items():
            self._kernels[name] = (self._code.append(code), runtime.function_object)
            self.code_bytes += len(code)

    def run(self, calls: Sequence[Call], memory: Memory) -> Executed:
        output = self._execute(calls, memory, ())
        results = np.frombuffer(output, "<i4", len(calls)).tolist()
        return Executed(results, np.frombuffer(output, np.uint8, offset=4 * len(calls)).copy())

    def count(self, calls: Sequence[Call], memory: Memory) -> list[int]:
        """`run` them first: a call that never returns would fill the disk with its log."""
        ranges = [f"{_KERNELS:#x}+{len(self._code.data):#x}", *(f"{at:#x}+1" for at in self._charges)]
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")  # QEMU writes each line alone, and a pipe is slow at that
            options = ("-d", "in_asm,exec,nochain", "-dfilter", ",".join(ranges), "-D", str(log))
            self._execute(calls, memory, options)
            with log.open("rb") as lines:
                counts = self._read_log(lines)
        if len(counts) != len(calls):
            raise EmulationError(f"cannot be counted: QEMU logged {len(counts)} of {len(calls)} calls")
        return counts

    def _execute(self, calls: Sequence[Call], memory: Memory, options: Sequence[str]) -> bytes:
        target = self._target
        driver = elf.Segment(_DRIVER, writable=False)
        steps = []
        for index, call in enumerate(calls):
            address, function = self._kernels[call.kernel]
            words = [_MEMORY + each.offset if isinstance(each, Pointer) else each for each in call.arguments]
            registers = (function, len(words), 0, driver.append_words(words))
            steps.append(target.call(address, registers, _RESULTS + 4 * index))
        steps += [target.write(_RESULTS, 4 * len(calls)), target.write(_MEMORY, memory.size), target.exit(0)]
        entry = driver.append(b"".join(steps))
        data = [
            elf.Segment(_RESULTS, writable=True, data=bytearray(4 * len(calls))),
            elf.Segment(_MEMORY, writable=True, data=bytearray(memory.data)),
        ]
        program = elf.program(target.elf_machine, entry, [self._runtime, self._code, driver, *data])
        outcome = qemu.run([*target.qemu, *options], program, None)
        if outcome.status:
            raise EmulationError(describe_refusal(outcome.status))
        return outcome.output

    def _read_log(self, lines: Iterable[bytes]) -> list[int]:
        """As `qemu.read_log`, with a new sum at each kernel's first block."""
        entries = {address for address, _ in self._kernels.values()}
        inner: dict[bytes, int] = {}
        first: dict[bytes, int] = {}
        counts = []
        total = listed = 0
        for line in lines:
            if size := inner.get(line):
                total += size
            elif line.startswith(b"0x"):
                listed += 1
            elif line.startswith(b"Trace"):
                address = int(line.split(b"/")[1], 16)
                if not listed and line not in first:
                    raise EmulationError("cannot be counted: this QEMU does not disassemble")
                if address in entries:
                    counts.append(total)
                    total = first.setdefault(line, listed)
                else:
                    total += inner.setdefault(line, self._charges.get(address, listed))
                listed = 0
        return [*counts, total][1:]
