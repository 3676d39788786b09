"""Runs a program under qemu-user, and counts instructions from its log of executed blocks."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE

from espflock.bench.elf import Segment
from espflock.bench.runtime import Target, describe_refusal
from espflock.bench.vector_model import FAULTS
from espflock.devices import speeds
from espflock.errors import RunError, UserError

TIME_LIMIT_S = 60.0

_FAULTS = {
    "SIGSEGV": "made a wild access",
    "SIGBUS": "made an unaligned access",
    "SIGILL": "reached an illegal instruction",
}

_A_VECTOR = 1 << 40  # While the log is read, one number holds both parts of a count.


class Count(int):
    """Instructions, of which `vector` are the vector unit's."""

    vector = 0

    @property
    def charged(self) -> float:
        """The number of ordinary instructions that take as long."""
        return speeds.as_ordinary_instructions(self, self.vector)


class EmulationError(RunError):
    """Emulated code did something that it must not do on a board."""


def check_installed(target: Target) -> None:
    if not shutil.which(name := target.qemu[0]):
        raise UserError(f"{name} is not on PATH. It runs on Linux; on Debian: apt install qemu-user")


def run(target: Target, program: bytes, options: Sequence[str] = ()) -> bytes:
    """Gives the program's output."""
    check_installed(target)
    # A crash may leave a core file in the working directory.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        path = Path(folder, "program")
        path.write_bytes(program)
        path.chmod(0o700)
        command = [*target.qemu, "-strace", *options, str(path)]  # -strace names the address of a fault
        try:
            done = subprocess.run(command, cwd=folder, stdout=output, stderr=PIPE, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise EmulationError(f"did not return within {TIME_LIMIT_S:g} s") from None
        if done.returncode:
            raise EmulationError(_describe_failure(done.returncode, done.stderr.decode(errors="replace")))
        output.seek(0)
        return output.read()


def count(
    target: Target,
    program: bytes,
    code: Segment,
    entries: Collection[int],
    charges: Mapping[int, int],
    vector: Collection[int] = (),
) -> list[Count]:
    """The instructions of each call of a function in `code`, whose addresses are the `entries`.

    `charges` are added for each call of their address, and `vector` has the addresses of vector
    instructions. `run` the program first: that is several times quicker, and a call that never returns would
    fill the disk with its log.
    """
    ranges = [f"{code.address:#x}+{len(code.data):#x}", *(f"{address:#x}+1" for address in charges)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")  # QEMU writes each line alone, and a pipe is slow at that
        run(target, program, ["-d", "in_asm,exec,nochain", "-dfilter", ",".join(ranges), "-D", str(log)])
        with log.open("rb") as lines:
            return read_log(lines, entries, charges, vector)


def read_log(
    lines: Iterable[bytes], entries: Collection[int], charges: Mapping[int, int], vector: Collection[int] = ()
) -> list[Count]:
    """Gives the instructions of each call.

    QEMU lists a block once, an instruction a line, just before it first runs. Then each run of it prints
    the same line: `Trace 0: HOST [BASE/ADDRESS/FLAGS/FLAGS]`.
    """
    inner: dict[bytes, int] = {}
    first: dict[bytes, int] = {}
    counts = []
    total = listed = 0
    for line in lines:
        if size := inner.get(line):
            total += size
        elif line.startswith(b"0x"):
            listed += 1 + _A_VECTOR * (int(line.split(b":")[0], 16) in vector)
        elif line.startswith(b"Trace"):
            address = int(line.split(b"/")[1], 16)
            if not listed and line not in first:
                raise EmulationError("cannot be counted: this QEMU does not disassemble")
            if address in entries:
                counts.append(total)
                total = first.setdefault(line, listed)
            else:
                total += inner.setdefault(line, charges.get(address, listed))
            listed = 0
    return [_unpacked(each) for each in [*counts, total][1:]]


def _unpacked(total: int) -> Count:
    count = Count(total % _A_VECTOR)
    count.vector = total // _A_VECTOR
    return count


def _describe_failure(status: int, messages: str) -> str:
    if status > 1:  # 1 is QEMU's own failure
        return FAULTS.get(status) or describe_refusal(status)
    fault = re.search(r"--- (SIG\w+) .*si_addr=(\w+)", messages)
    if fault and fault[1] in _FAULTS:
        return f"{_FAULTS[fault[1]]} at address {fault[2]}"
    return f"stopped QEMU: {messages[-300:].strip()}"
