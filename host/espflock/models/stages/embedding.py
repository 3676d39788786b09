"""From a token's id to its vector. The header's `inner` is the vocabulary."""

import math
from collections.abc import Iterator

from espflock.models.cost import Workload
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.reference.stage import Cache, ReferenceStage
from espflock.models.stages.matrix import Layout
from espflock.models.stages.spec import Calls, Exchange, Slice, StageSpec, scratch_bytes
from flockcore.formats import padded


class Embedding(ReferenceStage):
    def forward(self, x: Vector, cache: Cache) -> Vector:
        return ar.pack(self.projections["table"].matrix.rows(x.values[..., 0]))

    def backward(self, x: Vector) -> Vector:
        return x


class VocabularySpec(StageSpec):
    """Its matrix has a row for each token."""

    divided = "tokens"

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        return scratch_bytes(workload, self.header.dim, padded(self.header.inner) + 2)


class Spec(VocabularySpec):
    label = "embedding"
    reference_class = Embedding
    object_bytes = 128
    steps = StageSpec.steps | {"embedding": (170, 0)}

    @property
    def layouts(self) -> dict[str, Layout]:
        return {"table": self.layout(self.header.inner, self.header.dim)}

    def list_calls(self, calls: Calls) -> None:
        for _ in range(calls.workload.forward_passes):
            self.list_output_calls(calls)

    def list_output_calls(self, calls: Calls) -> None:
        calls.look_up(self.layouts["table"])
        calls.call("pack", self.header.dim)

    def exchanges(self, part: Slice, calls: Calls, boards: int, samples: bool) -> Iterator[Exchange]:
        """One board has the token's row. Say the first."""
        calls.by_hand(not part.tokens.start, 0)
        yield Exchange(0 if part.tokens.start else math.ceil((self.header.dim + 1) / 2))
