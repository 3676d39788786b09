"""Executes recorded steps with one tier's kernels for one chip, checks them, and counts them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from espflock.bench.program import Pointer, Program
from espflock.bench.qemu import Count, EmulationError, check_installed
from espflock.bench.trace import Step
from espflock.devices.firmware import sources

_PREPARATION, _FORWARD, _BACKWARD = "prepare", "product", "transposed"  # parts of kernels' names


class Replayer(Program):
    """Tiers take the same arguments and give the same bits, except in two buffers that are each tier's own:
    `t`, which only the same tier's `prepare` can fill, and the `out` of `transposed` before its last piece.
    """

    def __init__(self, architecture: str, tier: str) -> None:
        super().__init__(architecture)
        check_installed(self.target)  # now, before any work
        self.tier = tier
        for name, source in sources().items():
            if name.startswith("flock/kernels/"):
                self.add_module(source, tier)

    def count(self, step: Step) -> list[Count]:
        """The instructions of each call. Each result, and all memory but the scratch, must be the board's."""
        try:
            return self._count(step)
        except EmulationError as error:
            raise EmulationError(f"The {self.tier} tier on {self.architecture} {error}.") from None

    def _count(self, step: Step) -> list[Count]:
        memory = step.before.copy()
        results, counts = [], []
        for run in step.runs:
            memory[list(run.writes)] = list(run.writes.values())
            returned, memory, counted = self.run(run.calls, memory)
            results += returned
            counts += counted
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


class Tally:
    """A token's means over some steps, from the count of each call."""

    def __init__(self, steps: Sequence[Step], counts: Sequence[Sequence[Count]]) -> None:
        tokens = sum(step.name != "back" for step in steps)
        instructions: Counter[str] = Counter()
        products: Counter[str] = Counter()
        for step, step_counts in zip(steps, counts, strict=True):
            prepared = 0
            for call, count in zip(step.calls, step_counts, strict=True):
                instructions[call.kernel] += count
                if direction := next((name for name in (_BACKWARD, _FORWARD) if name in call.kernel), None):
                    products[direction] += prepared + count
                    prepared = 0
                elif _PREPARATION in call.kernel:
                    prepared += count
        calls = Counter(call.kernel for step in steps for call in step.calls)
        self.calls = {kernel: count / tokens for kernel, count in calls.items()}
        # The costliest kernel comes first.
        self.instructions = {kernel: count / tokens for kernel, count in instructions.most_common()}
        self.total = sum(self.instructions.values())
        self.charged = sum(count.charged for each in counts for count in each) / tokens
        # In products with base matrices, with the preparation of their inputs.
        self.forward, self.backward = products[_FORWARD] / tokens, products[_BACKWARD] / tokens
