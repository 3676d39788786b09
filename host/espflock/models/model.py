"""A model in integers: a list of stages."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from espflock.defaults import PROJECTIONS, TARGETS
from espflock.models.adapter import Adapter
from espflock.models.cost import Cost, Workload
from espflock.models.reference import Reference
from espflock.models.stages import spec_class
from espflock.models.stages.matrix import Layout
from espflock.models.stages.spec import StageSpec
from flockcore import formats

if TYPE_CHECKING:  # `typing` has no defaults before Python 3.13
    from typing_extensions import TypeVar

    Source = TypeVar("Source", covariant=True, default=object)
else:
    from typing import TypeVar

    Source = TypeVar("Source", covariant=True)


@dataclass(frozen=True, eq=False)
class Model(Generic[Source]):
    name: str
    sha256: str  # Of the float model, so it outlives any change of the integer scheme.
    stages: tuple[StageSpec, ...] = field(repr=False)
    # What it was made from: a language model with its tokenizer, or a classifier with its labels.
    source: Source = field(repr=False)
    notes: tuple[str, ...] = ()  # on what the integers lose

    @property
    def bits(self) -> int:
        """Of each weight, without its share of the scales."""
        return self.stages[0].layout.bits

    def reference(self, adapter: Adapter | None = None) -> Reference:
        return Reference(self, adapter)

    def cost(self, workload: Workload, stages: Iterable[int] | None = None) -> Cost:
        """Of those stages, or of all, on one board."""
        held = [self.alike[stage] for stage in (self.indices if stages is None else stages)]
        costs = {stage: self.stages[stage].cost(workload) for stage in set(held)}
        return Cost.together(costs[stage] for stage in held)

    @functools.cached_property
    def indices(self) -> tuple[int, ...]:
        return tuple(range(len(self.stages)))

    @functools.cached_property
    def stage_names(self) -> tuple[str, ...]:
        return tuple(stage.name for stage in self.stages)

    @functools.cached_property
    def alike(self) -> tuple[int, ...]:
        """For each stage, the first that costs the same. None does what the last does."""
        firsts: dict[object, int] = {}
        body = (firsts.setdefault(stage.likeness, index) for index, stage in enumerate(self.stages[:-1]))
        return (*body, len(self.stages) - 1)


def stages_of(headers: Iterable[formats.Header], layout: type[Layout] = Layout) -> tuple[StageSpec, ...]:
    """Without their weights."""
    seen: Counter[str] = Counter()
    stages = []
    for header in headers:
        stages.append(spec_class(header.kind)(header, seen[header.kind], layout=layout))
        seen[header.kind] += 1
    return tuple(stages)


def adapter_of(base_sha256: str, parts: Mapping[int, tuple[formats.Header, bytes]]) -> Adapter:
    """For a base model that is not at hand, from each adapted stage's header and blob, by its index.

    Raises ValueError if a blob is damaged.
    """
    blobs = {index: parts[index][1] for index in sorted(parts)}
    adapted = dict(zip(blobs, stages_of(parts[index][0] for index in blobs), strict=True))
    targets: set[str] = set()
    for index, stage in adapted.items():
        rank, omitted = formats.check_adapter(blobs[index], stage.kind, stage.adapted_layouts)
        targets |= {name for bit, name in enumerate(stage.adapted) if not omitted >> bit & 1}
    unknown = StageSpec(formats.Header("", False, 0, 0))
    stages = tuple(adapted.get(index, unknown) for index in range(max(parts) + 1))
    fresh = Adapter.fresh(
        Model("", base_sha256, stages, None), rank, 0, targets & set(PROJECTIONS) or TARGETS
    )
    return fresh.with_blobs(blobs)
