"""A pipeline that one of its own boards coordinates, as `flock.writer` finds it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer, Planner, Stages
from espflock.modes import pipeline_plan
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import PipelineCosts
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, leanest, plan_of
from espflock.units import size_text

IN_FLIGHT = 4  # of a prompt's tokens, or of those that are fed again
_LEAD_BYTES = 12_000  # for `flock.writer`, the tokenizer and the plan
_BYTES_TO_ENCODE_ONE = 5  # of a prompt
OWNERS_BYTES = 7_000  # left on the lead for its main.py


def plan(job: Job, offers: Sequence[Offer], link: Link, longest: int) -> Plan:
    """The first board leads. `longest` is the most bytes that one token spells."""
    leading = _LEAD_BYTES + OWNERS_BYTES + _BYTES_TO_ENCODE_ONE * longest * job.workload.context
    lead = replace(offers[0], capacity=offers[0].capacity - leading)
    offers, count = [lead, *offers[1:]], len(job.model.stages)
    costs, timing = (PipelineCosts(job, link, depth) for depth in (IN_FLIGHT, job.workload.in_flight))

    def seconds(offer: Offer, stages: Stages) -> float:
        return costs.seconds(offer, stages) if (offer is lead) == (0 in stages) else math.inf

    splits = Planner(offers, count, seconds, link.ordered).splits()
    plans = [replace(plan_of(costs, offers, each), estimate=timing.estimate(offers, each)) for each in splits]
    if not plans:
        pipeline_plan.plan(job, offers, link)  # whose refusal names the cures
        needed = costs.heap_bytes((0, count - 1)) + leading
        raise DoesNotFitError(
            f"{job.model.name} does not fit with this lead, which needs {size_text(needed)} with its "
            "main.py.\nName the board with the most memory first with --port, or add a board."
        )
    return leanest(plans)
