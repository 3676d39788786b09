"""Executes recorded steps with one tier's kernels for one chip, checks them, and counts them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from espflock.bench.program import MEMORY, SEQUENCER, Call, Memory, Outcome, Pointer, Program
from espflock.bench.qemu import Count, EmulationError, check_installed
from espflock.bench.trace import Step
from espflock.devices.firmware import sources

_PREPARATION, _FORWARD, _BACKWARD = "prepare", "product", "transposed"  # parts of kernels' names
_ARGUMENT_LIST, _MOST_ARGUMENTS = 1, 8  # the object through which the viper tier passes them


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

    def sequence(
        self,
        words: Pointer,
        objects: Sequence[Pointer | str | None],
        memory: Memory,
        times: int,
        counted: bool = True,
    ) -> Outcome:
        """Calls the sequencer so many times. An object is a buffer, or a kernel by its name."""
        table = [
            MEMORY + each.offset if isinstance(each, Pointer) else self.kernels[each][1] if each else 0
            for each in objects
        ]
        start = len(memory) + -len(memory) % 4
        table[_ARGUMENT_LIST] = MEMORY + start + 4 * len(table)
        added = bytes(start - len(memory)) + np.array(table + [0] * _MOST_ARGUMENTS, "<u4").tobytes()
        call = Call(SEQUENCER, (words, 0, Pointer(start), Pointer(start)))  # here, an object is its address
        states, after, counts = self.run(
            [call] * times, np.append(memory, np.frombuffer(added, np.uint8)), counted
        )
        return [state >> 1 for state in states], after[: len(memory)], counts

    def count(self, step: Step) -> list[Count]:
        """The instructions of each kernel call, and then of each of the sequencer's.

        What that returns, and all memory but the scratch, must be the board's.
        """
        try:
            return self._count(step)
        except EmulationError as error:
            raise EmulationError(f"The {self.tier} tier on {self.architecture} {error}.") from None

    def _count(self, step: Step) -> list[Count]:
        memory, kernels, own = step.before.copy(), [], []
        for run in step.runs:
            memory[list(run.writes)] = list(run.writes.values())
            states, memory, counts = self.sequence(step.words, step.objects, memory, len(run.states))
            if states != run.states:
                raise EmulationError(
                    f"is wrong: in the {step.name}, it takes other steps than the virtual board"
                )
            kernels += counts[: -len(states)]
            own += counts[-len(states) :]
        if (wrong := np.flatnonzero((memory != step.after) & ~step.scratch)).size:
            raise EmulationError(
                f"is wrong: after the {step.name}, {wrong.size} bytes differ from the virtual board's"
            )
        if len(kernels) != len(step.kernels):
            raise EmulationError(
                f"cannot be counted: QEMU logged {len(kernels)} of {len(step.kernels)} calls"
            )
        return kernels + own


class Tally:
    """A token's means over some steps, from the count of each call."""

    def __init__(self, steps: Sequence[Step], counts: Sequence[Sequence[Count]]) -> None:
        tokens = sum(step.name != "back" for step in steps)
        instructions: Counter[str] = Counter()
        products: Counter[str] = Counter()
        for step, step_counts in zip(steps, counts, strict=True):
            prepared = 0
            for kernel, count in zip(step.calls, step_counts, strict=True):
                instructions[kernel] += count
                if direction := next((name for name in (_BACKWARD, _FORWARD) if name in kernel), None):
                    products[direction] += prepared + count
                    prepared = 0
                elif _PREPARATION in kernel:
                    prepared += count
        calls = Counter(kernel for step in steps for kernel in step.calls)
        self.calls = {kernel: count / tokens for kernel, count in calls.items()}
        # The costliest kernel comes first.
        self.instructions = {kernel: count / tokens for kernel, count in instructions.most_common()}
        self.sequencer = self.instructions[SEQUENCER]
        self.total = sum(self.instructions.values()) - self.sequencer  # in the kernels
        self.charged = sum(count.charged for each in counts for count in each) / tokens
        # In products with base matrices, with the preparation of their inputs.
        self.forward, self.backward = products[_FORWARD] / tokens, products[_BACKWARD] / tokens
