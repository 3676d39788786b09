"""From the count of each call to the means of a token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from espflock.bench.trace import Step
from espflock.models.model import Model
from espflock.models.stages.matrix import Matrix

_PREPARATION, _FORWARD, _BACKWARD = "prepare", "product", "transposed"  # parts of kernels' names


@dataclass(frozen=True)
class Tally:
    """Means over some steps."""

    instructions: dict[str, float]  # by kernel, the costliest first
    calls: dict[str, float]
    forward: float  # instructions in products with base matrices, with the preparation of their inputs
    backward: float

    @property
    def total(self) -> float:
        return sum(self.instructions.values())


def tally(steps: Sequence[Step], counts: Sequence[Sequence[int]]) -> Tally:
    instructions: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    products: Counter[str] = Counter()
    for step, step_counts in zip(steps, counts, strict=True):
        prepared = 0
        for call, count in zip(step.calls, step_counts, strict=True):
            instructions[call.kernel] += count
            calls[call.kernel] += 1
            if direction := next((name for name in (_BACKWARD, _FORWARD) if name in call.kernel), None):
                products[direction] += prepared + count
                prepared = 0
            elif _PREPARATION in call.kernel:
                prepared += count
    return Tally(
        {kernel: count / len(steps) for kernel, count in instructions.most_common()},
        {kernel: count / len(steps) for kernel, count in calls.items()},
        products[_FORWARD] / len(steps),
        products[_BACKWARD] / len(steps),
    )


def sampled_positions(context: int, count: int) -> list[int]:
    """Evenly spread about the middle. A token's cost is linear in its position, so they keep its mean.

    At a context of 64, eight lie 7 apart, and so meet every remainder of a loop that is unrolled by 8.
    """
    if count >= context:
        return list(range(context))
    lower = [(context - 1) * turn // (count + 1) for turn in range(1, count // 2 + 1)]
    return sorted({*lower, *(context - 1 - position for position in lower)})


def base_matrices(model: Model) -> tuple[list[Matrix], list[Matrix]]:
    """Those that a token is multiplied by on its way forward, and on its way back."""
    _, first, *rest = model.stages
    forward = [matrix for stage in (first, *rest) for matrix in stage.matrices.values()]
    backward = [stage.matrices[name] for stage in (first, *rest) for name in stage.adapted or stage.matrices]
    return forward, backward[1:]  # nothing before the first matrix learns
