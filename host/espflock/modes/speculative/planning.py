"""The split, the table and the depth of guessing that write one text fastest."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer, Planner, Split, Stages
from espflock.errors import UserError
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, leanest, plan_of
from espflock.modes.speculative.drafters import TYPICAL, Drafter, drafters

_CODE_BYTES = 3000  # the lead's module and its names
_PIECE_OVERHEAD = 1.03
_DEEPEST = 8
_LATE = 0.25  # of a beat for each board: how long the right token waits behind the wrong ones


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    if len(offers) == 1:
        raise UserError("Speculative mode keeps several boards busy, and there is one.")
    if not fits(job, offers, link):
        raise DoesNotFitError(f"No two or more of these boards have room for {job.model.name} and a drafter.")
    choices = drafters(job.weights) if job.weights else TYPICAL
    return leanest([each for drafter in choices for each in _plans(job, offers, link, drafter)])


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    return len(offers) > 1 and any(_splits(job, offers, link, TYPICAL[-1]))


def _costs(job: Job, link: Link, boards: int) -> PipelineCosts:
    """For one text. More guesses than fill the ring would only delay the right token."""
    return PipelineCosts(
        replace(job, workload=job.workload.with_in_flight(1)), link, min(boards + 1, _DEEPEST)
    )


def _extra_bytes(drafter: Drafter, stages: Stages) -> int:
    return round(_PIECE_OVERHEAD * drafter.size) + _CODE_BYTES if 0 in stages else 0


def _splits(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Split]:
    """Over two boards or more, even where one alone would be quicker."""
    stages = len(job.model.stages)

    @functools.cache
    def planner(boards: int) -> Planner:
        costs = _costs(job, link, boards)

        def seconds(offer: Offer, own: Stages) -> float:
            holds = offer.holds(costs.heap_bytes(own) + _extra_bytes(drafter, own))
            return costs.seconds(offer, own) if holds else math.inf

        return Planner(offers, stages, seconds, link.ordered)

    deepest = planner(len(offers))
    quickest = [deepest.over_all_boards(), *(() if job.every_board else deepest.splits())]
    if several := [split for split in dict.fromkeys(quickest) if split and len(split) > 1]:
        yield from several
    elif not job.every_board:
        for count in range(2, min(len(offers), stages)):
            shallower = planner(count)
            if shallower.can_split() and (split := shallower.over(count)):
                yield split


def _plans(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Plan]:
    costs, tokens = functools.cache(functools.partial(_costs, job, link)), max(job.tokens, 2)
    misses = (1 - drafter.acceptance(job.temperature)) * max(tokens - job.prompt, 0)
    for split in _splits(job, offers, link, drafter):
        # A right guess takes one beat of the full pipeline, and a wrong one a whole trip.
        full, waiting = plan_of(costs(len(split)), offers, split), costs(0).estimate(offers, split)
        trip = 1 / waiting.tokens_per_s
        beat = (tokens / full.rate - trip) / (tokens - 1)
        rate = tokens / (trip + misses * (trip + _LATE * len(split) * beat) + (tokens - 1 - misses) * beat)
        bottleneck = "the trip round the boards after each wrong guess"
        estimate = Estimate(rate, waiting.speedup * rate * trip, bottleneck)
        lead, *others = full.shards
        heap, files = lead.heap_bytes + _extra_bytes(drafter, lead.stages), lead.file_bytes + drafter.size
        shards = (replace(lead, heap_bytes=heap, file_bytes=files), *others)
        yield replace(full, shards=shards, estimate=estimate, mode="speculative", details=drafter)
