"""Which boards hold which experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.devices import speeds
from espflock.models.experts import Experts
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts, text_seconds
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard
from espflock.units import size_text

_CODE_BYTES = 3500  # the mode's module, and the call that changes its adapter
_ROUTER_BYTES_A_TOKEN = 3 * 1024  # littlefs reads about 1 kB to reach each of three entries


@dataclass(frozen=True)
class Placement:
    experts: Experts | None  # None when only the speed is asked for
    held: Sequence[Sequence[int]]  # for each of the plan's shards


class ExpertsPlan(Plan):
    def describe(self, shard: Shard) -> str:
        placement = self.details
        own = placement.held[self.shards.index(shard)]
        return (
            f"all, for {', '.join(list(placement.experts.experts)[at] for at in own)}"
            if placement.experts
            else "all"
        )


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    costs, stages = PipelineCosts.of(job, link, 1), job.model.indices
    return any(
        offer.holds(costs.heap_bytes(stages) + _CODE_BYTES, costs.file_bytes(stages)) for offer in offers
    )


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    """With more prompts than experts, further boards repeat them. Without experts, each board is one."""
    costs, stages, texts = PipelineCosts.of(job, link, 1), job.model.indices, job.workload.streams
    needed = costs.heap_bytes(stages) + _CODE_BYTES
    rates = {
        board: costs.estimate(offers, ((board, stages),)).tokens_per_s
        for board, offer in enumerate(offers)
        if offer.holds(needed, costs.file_bytes(stages))
    }
    if not rates:
        raise DoesNotFitError(
            f"Each expert's board holds the whole model. {job.model.name} needs {size_text(needed)}, and the "
            f"largest board has {size_text(max(offer.room for offer in offers))}."
            + " To use one expert, give --adapter its file."
            * bool(job.experts)
        )
    experts = len(job.experts.experts) if job.experts else len(rates)
    boards = sorted(sorted(rates, key=lambda board: -rates[board])[: max(experts, texts)])
    count = len(boards)
    placement = [list(range(place % experts, experts, count)) for place in range(count)]
    shards = tuple(Shard(board, offers[board], stages, needed, costs.file_bytes(stages)) for board in boards)
    reading = speeds.flash_read_seconds(job.prompt * _ROUTER_BYTES_A_TOKEN, offers[boards[0]].slowness)
    routing = texts * text_seconds(job.prompt, reading) / job.tokens  # all before the first text begins
    rate = texts / (routing + math.ceil(texts / count) / min(rates[board] for board in boards))
    alone = texts / (routing + texts / max(rates.values()))
    limit = "one board's processor" if texts == 1 else "the busiest expert, if prompts are spread evenly"
    estimate = Estimate(rate, rate / alone, limit)
    common = (job.model.stage_names, costs.workload, shards, estimate, len(offers))
    return ExpertsPlan(*common, mode="experts", topology="mesh", details=Placement(job.experts, placement))
