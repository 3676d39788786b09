"""Runs a program under qemu-user, and counts instructions from its log of executed blocks."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from espflock.devices.native import xtensa
from espflock.errors import RunError, UserError

TIME_LIMIT_S = 60.0

_FAULTS = {
    "SIGSEGV": "made a wild access",
    "SIGBUS": "made an unaligned access",
    "SIGILL": "reached an illegal instruction",
}

# QEMU keeps two copies of MAC16's m registers, and within a block a multiply may see the stale one. So code
# that loads them runs an instruction a block, which is slower. The option has a new name from QEMU 8.1 on.
_M_LOADS = [xtensa.ldinc(pointer, 0) + xtensa.ldinc(pointer, 1) for pointer in range(16)]
_STEPPING = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}


class EmulationError(RunError):
    """Emulated code did something that it must not do on a board."""


@dataclass(frozen=True)
class Meter:
    code: range  # Each instruction at these addresses counts.
    charges: Mapping[int, int]  # Instructions added for each call, by the address called.
    entries: Collection[int]  # Of the functions. Each call of one gets a count of its own.

    @property
    def options(self) -> list[str]:
        ranges = [f"{self.code.start:#x}+{len(self.code):#x}", *(f"{at:#x}+1" for at in self.charges)]
        return ["-d", "in_asm,exec,nochain", "-dfilter", ",".join(ranges)]


@dataclass(frozen=True)
class Outcome:
    status: int
    output: bytes
    counts: list[int]


def check_installed(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on PATH. It runs on Linux; on Debian: apt install qemu-user")


def run(command: Sequence[str], program: bytes, meter: Meter | None) -> Outcome:
    """With no `meter` nothing is traced, which is several times quicker."""
    check_installed(command)
    options = ["-strace", *(meter.options if meter else ())]  # The first names the address of a fault.
    environment = os.environ | _STEPPING if any(loads in program for loads in _M_LOADS) else None
    # A crash may leave a core file in the working directory.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        path = Path(folder, "program")
        path.write_bytes(program)
        path.chmod(0o700)
        process = subprocess.Popen(
            [*command, *options, path], cwd=folder, env=environment, stdout=output, stderr=subprocess.PIPE
        )
        timer = threading.Timer(TIME_LIMIT_S, process.kill)
        with process:
            assert process.stderr
            try:
                timer.start()
                counts, messages = read_log(process.stderr, meter)
                process.wait()
            finally:
                timer.cancel()
                process.kill()
        if process.returncode < 0 or process.returncode == 1:  # 1 is QEMU's own failure.
            raise EmulationError(_describe_crash(process.returncode, messages))
        output.seek(0)
        return Outcome(process.returncode, output.read(), counts)


def read_log(lines: Iterable[bytes], meter: Meter | None) -> tuple[list[int], str]:
    """Gives the instructions of each call, and the log's other lines.

    QEMU lists a block once, an instruction a line, just before it first runs. Then each run of it prints
    the same line: `Trace 0: HOST [BASE/ADDRESS/FLAGS/FLAGS]`.
    """
    inner: dict[bytes, int] = {}
    first: dict[bytes, int] = {}
    counts, messages = [], []
    total = listed = 0
    for line in lines:
        if size := inner.get(line):
            total += size
        elif line.startswith(b"0x"):
            listed += 1
        elif meter and line.startswith(b"Trace"):
            address = int(line.split(b"/")[1], 16)
            if not listed and line not in first:
                raise EmulationError("cannot be counted: this QEMU does not disassemble")
            if address in meter.entries:
                counts.append(total)
                total = first.setdefault(line, listed)
            else:
                total += inner.setdefault(line, meter.charges.get(address, listed))
            listed = 0
        else:
            messages.append(line)
    return [*counts, total][1:], b"".join(messages).decode(errors="replace")


def _describe_crash(status: int, messages: str) -> str:
    fault = re.search(r"--- (SIG\w+) .*si_addr=(\w+)", messages)
    if fault and fault[1] in _FAULTS:
        return f"{_FAULTS[fault[1]]} at address {fault[2]}"
    if status == -signal.SIGKILL:
        return f"did not return within {TIME_LIMIT_S:g} s"
    return f"stopped QEMU: {messages[-300:].strip()}"
