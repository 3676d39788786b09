"""Executes a recorded step with one tier's kernels for one chip, checks it, and counts it."""

import numpy as np

from espflock.bench.program import Pointer, Program
from espflock.bench.qemu import EmulationError, check_installed
from espflock.bench.runtime import TARGETS
from espflock.bench.trace import Step
from espflock.devices.firmware import sources


class Replayer:
    """Tiers take the same arguments and give the same bits, except in two buffers that are each tier's own:
    `t`, which only the same tier's `prepare` can fill, and the `out` of `transposed` before its last piece.
    """

    def __init__(self, architecture: str, tier: str) -> None:
        check_installed(TARGETS[architecture].qemu)  # now, before any work
        self.tier = tier
        self.program = Program(architecture)
        for name, source in sources().items():
            if name.startswith("flock/kernels/"):
                self.program.add_module(source, tier)

    def count(self, step: Step) -> list[int]:
        """The instructions of each call. Each result, and all memory but the scratch, must be the board's."""
        try:
            return self._count(step)
        except EmulationError as error:
            raise EmulationError(f"The {self.tier} tier on {self.program.architecture} {error}.") from None

    def _count(self, step: Step) -> list[int]:
        memory = step.before.copy()
        results, counts = [], []
        for run in step.runs:
            memory[list(run.writes)] = list(run.writes.values())
            returned, after = self.program.run(run.calls, memory)
            results += returned
            counts += self.program.count(run.calls, memory)
            memory = after
        calls = step.calls
        for number, (call, result, expected) in enumerate(zip(calls, results, step.results, strict=True), 1):
            if result != expected:
                raise EmulationError(
                    f"is wrong by call {number} of the {step.name}: "
                    f"{call.kernel} returned {result}, and {expected} on the virtual board"
                )
        wrong = np.flatnonzero((memory != step.after) & ~step.scratch)
        if wrong.size:
            uses = [(a.offset, c.kernel) for c in calls for a in c.arguments if isinstance(a, Pointer)]
            nearest = max((offset for offset, _ in uses if offset <= wrong[0]), default=min(uses)[0])
            users = ", ".join(sorted({kernel for offset, kernel in uses if offset == nearest}))
            raise EmulationError(
                f"is wrong: after the {step.name}, {wrong.size} bytes differ from the virtual board's. "
                f"The first is byte {wrong[0] - nearest} of an argument of {users}"
            )
        return counts
