"""A board's slice of the model, and its files."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

from espflock.models.adapter import Adapter, stored_rows
from espflock.models.model import Model
from espflock.models.stages.matrix import PANEL
from espflock.models.stages.spec import Slice, StageSpec
from flockcore.formats import padded

_PAIR = 2  # inputs round differently at odd places, so a slice begins at an even one


class Widths(NamedTuple):
    """The whole of each part of a `Slice`."""

    groups: int
    heads: int
    rows: int
    hidden: int
    tokens: int
    heads_a_group: int

    @classmethod
    def of(cls, model: Model) -> Self:
        """Raises UserError if a stage cannot be divided."""
        stages = (model.stages[stage] for stage in set(model.alike))
        return cls(**{name: width for stage in stages for name, width in stage.widths().items()})

    @property
    def most_boards(self) -> int:
        return min(self.rows, self.hidden, self.tokens) // _PAIR

    def divide(self, weights: Sequence[float]) -> list[Slice]:
        """In proportion, in whole panels where there are enough. Only heads may leave a board out."""

        def runs(total: int) -> list[range]:
            return _runs(total, weights, PANEL if total >= PANEL * len(weights) else _PAIR, least=1)

        groups, width = _runs(self.groups, weights, 1, least=0), self.heads // self.groups
        heads = (range(run.start * width, run.stop * width) for run in groups)
        return list(map(Slice, groups, heads, runs(self.rows), runs(self.hidden), runs(self.tokens)))

    def widest(self, own: Slice, boards: int) -> int:
        """Of the working vectors. Notes travel behind the sums, and one element imposes an exponent."""
        return max(self.rows + boards + 1, self.heads, len(own.hidden) + 1)

    def scores(self, own: Slice, context: int) -> tuple[int, int]:
        """Of the head, and of attention."""
        return padded(len(own.tokens)) + 2, self.heads_a_group * context


def _runs(total: int, weights: Sequence[float], unit: int, least: int) -> list[range]:
    units = -(-total // unit)
    counts = [max(int(units * weight / sum(weights)) - 1, least) for weight in weights]
    while sum(counts) > units:
        counts[counts.index(max(counts))] -= 1
    while sum(counts) < units:
        counts[min(range(len(counts)), key=lambda at: (counts[at] + 1) / weights[at])] += 1
    ends = [min(unit * end, total) for end in itertools.accumulate(counts, initial=0)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def files(model: Model, adapter: Adapter | None, own: Slice) -> list[tuple[bytes, bytes | None]]:
    """For each stage, its weights and its adapter."""
    pairs = []
    for whole in model.stages:
        stage = whole.split(own)
        masters = b"".join(_factors(adapter, whole, name, own) for name in whole.adapted) if adapter else b""
        pairs.append((stage.blob(), stage.file(masters) if any(masters) else None))
    return pairs


def _factors(adapter: Adapter, stage: StageSpec, matrix: str, own: Slice) -> bytes:
    """The rank, or 0 for a matrix without an adapter; then A, and the transpose of B."""
    if matrix not in adapter.targets:
        return b"\0"
    a, b = map(adapter.rows, stage.tensor_names(matrix))
    run = stage.runs(own)[matrix]
    kept = (a[:, run], b) if matrix in stage.summed else (a, b[:, run])
    return bytes([adapter.rank]) + b"".join(map(stored_rows, kept))
