"""A pipeline that does not wait for each token: a table guesses the next ones, and the head checks them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from espflock.cluster.links import Link
from espflock.cluster.loading import Loading, key_of
from espflock.cluster.planner import Offer, Planner, Split, Stages
from espflock.models.model import Model
from espflock.modes.interface import Job
from espflock.modes.pipeline import Pipeline
from espflock.modes.pipeline_costs import Estimate, PipelineCosts
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, leanest, plan_of
from espflock.modes.speculative.drafters import Drafter, drafters, typical
from espflock.modes.speculative.timing import Timing

_CODE_BYTES = 3600  # the lead's module and its names
_PIECE_OVERHEAD = 1.03
_CHUNKS = (1, 2, 3, 5, 8, 16)
_DEEPEST = 8
_MOST_TOKENS = 65535  # the table gives each 16 bits
_PROMPTED = 0.95  # of the right guesses in a model's own texts, those left after prompts that people wrote
_ONE = 4096  # a share, as the lead counts it


class Guessing(NamedTuple):
    drafter: Drafter
    least: float  # the chance that a guess and all before it are right, for it to be worth feeding
    trust: float  # the share of the table's confidence that is left at the job's temperature


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    if job.model.stages[0].header.inner > _MOST_TOKENS:
        raise DoesNotFitError(
            f"A drafter guesses among {_MOST_TOKENS:,} tokens, and {job.model.name} has more."
        )
    if not fits(job, offers, link):
        boards = "This board has" if len(offers) == 1 else "These boards have"
        raise DoesNotFitError(f"{boards} no room for {job.model.name} and a drafter.")
    choices = drafters(job.weights) if job.weights else typical(job.model)
    plans: list[Plan] = []
    for arranged in _costs(job, link, choices[-1], depth=1).arrangements(offers):
        settled = set()
        for drafter in choices:  # a smaller one only where a larger has no room, or takes that of weights
            for split in _splits(job, arranged, link, drafter):
                if split not in settled and (fitting := _fitting(job, arranged, link, drafter, split)):
                    plans.append(_quickest(job, arranged, link, split, drafter, fitting))
                    if not plans[-1].shards[0].weights_on_flash:
                        settled.add(split)
    return leanest(plans)


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    smallest = typical(job.model)[-1]
    return job.model.stages[0].header.inner <= _MOST_TOKENS and any(
        _fitting(job, arranged, link, smallest, split)
        for arranged in _costs(job, link, smallest, depth=1).arrangements(offers)
        for split in _splits(job, arranged, link, smallest)
    )


def _depth(boards: int) -> int:
    """More chunks than fill the ring would only delay the right token."""
    return min(boards + 1, _DEEPEST) if boards > 1 else 1


def _costs(job: Job, link: Link, drafter: Drafter, depth: int, chunk: int = 1) -> PipelineCosts:
    one_text = replace(job, workload=replace(job.workload, in_flight=depth, streams=1, chunk=chunk))
    extra = round(_PIECE_OVERHEAD * drafter.size) + _CODE_BYTES, drafter.size
    return PipelineCosts(one_text, link, one_text.workload, extra)


def _splits(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Split]:
    """Those with room to fill the ring, or else with room for one guess."""
    count, alone = len(job.model.stages), _costs(job, link, drafter, depth=1, chunk=2)

    def seconds(ring: PipelineCosts, offer: Offer, stages: Stages) -> float:
        return alone.seconds(offer, stages) if len(stages) == count else ring.seconds(offer, stages)

    for depth in dict.fromkeys([_depth(len(offers)), min(len(offers), 2)]):
        ring = _costs(job, link, drafter, depth)
        planner = Planner(offers, count, functools.partial(seconds, ring), link.ordered)
        quickest = [planner.over_all_boards(), *(() if job.every_board else planner.splits())]
        if any(quickest):
            yield from filter(None, dict.fromkeys(quickest))
            return


def _fitting(
    job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter, split: Split
) -> list[PipelineCosts]:
    """For each length of a chunk that fits, with as many in flight as fit and help."""
    found = []
    for chunk in _CHUNKS:
        depths = range(_depth(len(split)), 1 if chunk == 1 else 0, -1)
        for costs in map(functools.partial(_costs, job, link, drafter, chunk=chunk), depths):
            if all(costs.fits(offers[board], stages) for board, stages in split):
                found.append(costs)
                break
    return found


def _quickest(
    job: Job,
    offers: Sequence[Offer],
    link: Link,
    split: Split,
    drafter: Drafter,
    fitting: Sequence[PipelineCosts],
) -> Plan:
    trust = drafter.acceptance(job.temperature) / drafter.cold
    timing = Timing(job, fitting[0], offers, split, _PROMPTED * drafter.cold, trust)
    rate, least, costs = max(((*timing.best(each.workload), each) for each in fitting), key=lambda t: t[0])
    bottleneck = "the trip round the boards after each wrong guess" if len(split) > 1 else "wrong guesses"
    alone = _costs(job, link, drafter, depth=1).quickest_alone(offers, split)
    estimate = Estimate(rate, rate / alone, bottleneck)
    guessing = Guessing(drafter, least, trust)
    return replace(plan_of(costs, offers, split), estimate=estimate, mode="speculative", details=guessing)


class Speculative(Pipeline):
    """On the host it is the pipeline, with a table for the lead board."""

    lead_mode = "speculative"

    def _loadings(self, model: Model) -> list[Loading]:
        lead, *others = super()._loadings(model)
        drafter, least, trust = self._plan.details
        lead.files.append(drafter.table)
        lead.settings = {
            **lead.settings,
            "vocabulary": model.stages[0].header.inner,
            "table": key_of(drafter.table),
            "least": int(_ONE * least),
            "trust": int(_ONE * trust),
        }
        return [lead, *others]

    def report(self) -> dict[str, Any]:
        counts = self._cluster.call(self._owners[0], "guesses")
        counted = dict(zip(("checked", "right", "drafted"), counts, strict=True))
        return super().report() | {"speculation": counted | {"table_bytes": self._plan.details.drafter.size}}


load = Speculative
