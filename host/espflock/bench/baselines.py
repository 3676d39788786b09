"""What a token's products cost when they are written plainly, in viper and in C."""

import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from espflock.bench.program import Call, Pointer, Program
from espflock.bench.qemu import EmulationError
from espflock.bench.recording import BOARD_CODE
from espflock.errors import RunError
from espflock.models.model import Model
from espflock.models.stages.matrix import Matrix, input_bits

C_ARCHITECTURE = "rv32imc"
NO_COMPILER = "No C baseline: RISC-V gcc is not on PATH. On Debian: apt install gcc-riscv64-unknown-elf"
_TOOLCHAINS = ("riscv64-unknown-elf-", "riscv64-linux-gnu-")


def base_matrices(model: Model) -> tuple[list[Matrix], list[Matrix]]:
    """Those that a token is multiplied by on its way forward, and on its way back."""
    _, first, *rest = model.stages
    forward = [matrix for stage in (first, *rest) for matrix in stage.matrices.values()]
    return forward, forward[len(first.matrices) - 1 :]  # nothing before the first stage's last one learns


def textbook_instructions(matrices: Sequence[Matrix], architecture: str) -> int:
    program = Program(architecture)
    program.add_module(BOARD_CODE / "textbook.py", "viper")
    return _count(program, matrices, "textbook product")


def c_instructions(matrices: Sequence[Matrix]) -> int | None:
    """None if there is no compiler."""
    prefix = next((prefix for prefix in _TOOLCHAINS if shutil.which(prefix + "gcc")), None)
    if not prefix:
        return None
    options = ["-O2", f"-march={C_ARCHITECTURE}", "-mabi=ilp32", "-nostdlib", "-static", "-e", "product"]
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            [prefix + "gcc", *options, str(BOARD_CODE / "product.c"), "-o", "linked"],
            [prefix + "objcopy", "-O", "binary", "-j", ".text", "linked", "code"],
        ):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RunError(f"{command[0]} cannot build the C baseline: {done.stderr.strip()}")
        program = Program(C_ARCHITECTURE)
        program.add_code({"product": Path(folder, "code").read_bytes()})
    return _count(program, matrices, "C product")


def _count(program: Program, matrices: Sequence[Matrix], name: str) -> int:
    """One matrix stands for all of its shape, as only their signs differ."""
    examples = {matrix.weights.shape: matrix.weights for matrix in matrices}
    total = 0
    for (rows, columns), times in Counter(matrix.weights.shape for matrix in matrices).items():
        weights, limit = examples[rows, columns], 1 << input_bits(columns) - 1
        x = np.random.default_rng(0).integers(-limit, limit, columns).astype("<i2")
        memory = np.frombuffer(bytes(4 * rows) + x.tobytes() + weights.tobytes(), np.uint8)
        pointers = Pointer(4 * rows + x.nbytes), Pointer(4 * rows), Pointer(0)
        _, after, [count] = program.run([Call("product", (*pointers, rows, columns))], memory)
        if not np.array_equal(after[: 4 * rows].view("<i4"), weights.astype(np.int64) @ x):
            raise EmulationError(f"The {name} on {program.architecture} is wrong: it differs from numpy's.")
        total += times * count
    return total
