"""The split, the table and the depth of guessing that write one text fastest."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer, Planner, Split, Stages
from espflock.errors import UserError
from espflock.models.footprint import Workload
from espflock.models.quantise import stage_kinds
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, leanest, plan_pipeline
from espflock.modes.speculative.drafters import TYPICAL, Drafter, drafters

_CODE_BYTES = 3000  # the lead's module and its names
_PIECE_OVERHEAD = 1.03
_DEEPEST = 8
_LATE = 0.25  # of a beat for each board: how long the right token waits behind the wrong ones


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    workload = dataclasses.replace(job.workload, in_flight=1, streams=1)
    plan_pipeline(job.name, job.shape, offers, link, workload, job.window, job.every_board)  # for its refusal
    if len(offers) == 1:
        raise UserError("Speculative mode keeps several boards busy, and there is one. Use --mode pipeline.")
    plans = [
        each
        for drafter in (drafters(job.weights) if job.weights else TYPICAL)
        for each in _plans(job, offers, link, drafter)
    ]
    if not plans:
        raise DoesNotFitError(
            f"{job.name} leaves these boards no room for a drafter. Add a board, or use --mode pipeline."
        )
    return leanest(plans)


def _plans(job: Job, offers: Sequence[Offer], link: Link, drafter: Drafter) -> Iterator[Plan]:
    names = tuple(name for name, _ in stage_kinds(job.shape))

    def workload_of(boards: int) -> Workload:
        """More guesses than fill the ring would only delay the right token."""
        return dataclasses.replace(job.workload, in_flight=min(boards + 1, _DEEPEST), streams=1)

    @functools.cache
    def costs(workload: Workload) -> PipelineCosts:
        return PipelineCosts(job.shape, workload, link, job.window, job.prompt)

    deep, single = costs(workload_of(len(offers))), costs(workload_of(0))

    def extra(stages: Stages) -> int:
        return round(_PIECE_OVERHEAD * drafter.size) + _CODE_BYTES if 0 in stages else 0

    def seconds(offer: Offer, stages: Stages) -> float:
        fits = offer.holds(deep.heap_bytes(stages) + extra(stages))
        return deep.seconds(offer, stages) if fits else float("inf")

    def estimate(split: Split) -> Estimate:
        """A right guess takes one beat of the full pipeline, and a wrong one a whole trip."""
        tokens = max(job.window or job.workload.context, 2)
        full, waiting = costs(workload_of(len(split))).estimate(offers, split), single.estimate(offers, split)
        trip = 1 / waiting.tokens_per_s
        beat = (tokens / full.tokens_per_s - trip) / (tokens - 1)
        misses = (1 - drafter.acceptance(job.temperature)) * max(tokens - job.prompt, 0)
        rate = tokens / (trip + misses * (trip + _LATE * len(split) * beat) + (tokens - 1 - misses) * beat)
        bottleneck = "the trip round the boards after each wrong guess"
        return Estimate(rate, waiting.speedup * rate * trip, bottleneck)

    planner = Planner(offers, len(names), seconds, link.ordered)
    for split in dict.fromkeys([planner.over_all_boards(), *(() if job.every_board else planner.splits())]):
        if split and len(split) > 1:
            shards = tuple(
                Shard(
                    board,
                    offers[board],
                    stages,
                    deep.heap_bytes(stages) + extra(stages),
                    deep.file_bytes(stages) + drafter.size * (0 in stages),
                )
                for board, stages in split
            )
            workload = workload_of(len(split))
            yield Plan(
                names, workload, shards, estimate(split), len(offers), mode="speculative", details=drafter
            )
