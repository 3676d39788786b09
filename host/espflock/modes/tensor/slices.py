"""A board's slice of the model, and its files."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from espflock.models.adapter import Adapter, stored_rows
from espflock.models.model import Model
from espflock.models.stages.spec import PAIR, Slice, StageSpec, runs_of
from flockcore.formats import padded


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
        return min(self.rows, self.hidden, self.tokens) // PAIR

    def divide(self, weights: Sequence[float], of_heads: Sequence[float] = ()) -> list[Slice]:
        """In proportion. The heads may have weights of their own."""
        groups, width = runs_of(self.groups, of_heads or weights, whole_heads=True), self.heads // self.groups
        heads = (range(run.start * width, run.stop * width) for run in groups)
        others = (runs_of(total, weights) for total in (self.rows, self.hidden, self.tokens))
        return list(map(Slice, groups, heads, *others))

    def widest(self, own: Slice, boards: int) -> int:
        """Of the working vectors. Notes travel behind the sums, and one element imposes an exponent."""
        return max(self.rows + boards + 1, self.heads, len(own.hidden) + 1)

    def scores(self, own: Slice, context: int) -> tuple[int, int]:
        """Of the head, and of attention."""
        return padded(len(own.tokens)) + 2, self.heads_a_group * context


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
