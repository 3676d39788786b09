"""A pipeline that does not wait for each token: a table guesses the next ones, and the head checks them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from espflock.cluster.links import Link
from espflock.cluster.loading import Loading, key_of
from espflock.cluster.planner import Offer, Planner, Split
from espflock.errors import UserError
from espflock.models.model import Model
from espflock.modes.interface import Job
from espflock.modes.pipeline import Pipeline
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


def _depth(boards: int) -> int:
    """More guesses than fill the ring would only delay the right token."""
    return min(boards + 1, _DEEPEST)


def _costs(job: Job, link: Link, drafter: Drafter, depth: int) -> PipelineCosts:
    one_text = replace(job, workload=replace(job.workload, in_flight=depth, streams=1))
    extra = round(_PIECE_OVERHEAD * drafter.size) + _CODE_BYTES, drafter.size
    return PipelineCosts(one_text, link, one_text.workload, extra)


def _splits(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Split]:
    """Over two boards or more, even where one alone would be quicker."""
    stages = len(job.model.stages)

    @functools.cache
    def planner(depth: int) -> Planner:
        return Planner(offers, stages, _costs(job, link, drafter, depth).seconds, link.ordered)

    deepest = planner(_depth(len(offers)))
    quickest = [deepest.over_all_boards(), *(() if job.every_board else deepest.splits())]
    if several := [split for split in dict.fromkeys(quickest) if split and len(split) > 1]:
        yield from several
    elif not job.every_board:
        for count in range(2, min(len(offers), stages)):
            shallower = planner(_depth(count))
            if shallower.can_split() and (split := shallower.over(count)):
                yield split


def _plans(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Plan]:
    costs, tokens = functools.cache(functools.partial(_costs, job, link, drafter)), max(job.tokens, 2)
    misses = (1 - drafter.acceptance(job.temperature)) * max(tokens - job.prompt, 0)
    for split in _splits(job, offers, link, drafter):
        # A right guess takes one beat of the full pipeline, and a wrong one a whole trip.
        full = plan_of(costs(_depth(len(split))), offers, split)
        waiting = costs(1).estimate(offers, split)
        trip = 1 / waiting.tokens_per_s
        beat = (tokens / full.rate - trip) / (tokens - 1)
        rate = tokens / (trip + misses * (trip + _LATE * len(split) * beat) + (tokens - 1 - misses) * beat)
        bottleneck = "the trip round the boards after each wrong guess"
        estimate = Estimate(rate, waiting.speedup * rate * trip, bottleneck)
        yield replace(full, estimate=estimate, mode="speculative", details=drafter)


class Speculative(Pipeline):
    """On the host it is the pipeline, with a table for the lead board."""

    def _loadings(self, model: Model) -> list[Loading]:
        lead, *others = super()._loadings(model)
        lead.files.append(table := self._plan.details.table)
        lead.mode, lead.settings = "speculative", {"table": key_of(table)}
        return [lead, *others]

    def report(self) -> dict[str, Any]:
        counts = self._cluster.call(self._owners[0], "guesses")
        counted = dict(zip(("checked", "right", "drafted"), counts, strict=True))
        return super().report() | {"speculation": counted | {"table_bytes": self._plan.details.size}}


load = Speculative
