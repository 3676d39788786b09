"""A pipeline that one of its own boards coordinates, as `flock.writer` finds it."""

import dataclasses
import math
from collections.abc import Sequence

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer, Planner, Stages
from espflock.models.footprint import Workload
from espflock.models.llama import Shape
from espflock.models.quantise import stage_kinds
from espflock.modes.pipeline_costs import PipelineCosts
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, leanest, plan_pipeline
from espflock.units import size_text

IN_FLIGHT = 4  # of a prompt's tokens, or of those that are fed again
_LEAD_BYTES = 12_000  # for `flock.writer`, the tokenizer and the plan
_BYTES_TO_ENCODE_ONE = 5  # of a prompt
OWNERS_BYTES = 7_000  # left on the lead for its main.py


def plan(
    name: str, shape: Shape, workload: Workload, offers: Sequence[Offer], link: Link, longest: int
) -> Plan:
    """The first board leads. `longest` is the most bytes that one token spells."""
    leading = _LEAD_BYTES + OWNERS_BYTES + _BYTES_TO_ENCODE_ONE * longest * workload.context
    lead = dataclasses.replace(offers[0], capacity=offers[0].capacity - leading)
    offers, names = [lead, *offers[1:]], tuple(name for name, _ in stage_kinds(shape))
    deep = dataclasses.replace(workload, in_flight=IN_FLIGHT)
    costs, timing = PipelineCosts(shape, deep, link), PipelineCosts(shape, workload, link)

    def seconds(offer: Offer, stages: Stages) -> float:
        return costs.seconds(offer, stages) if (offer is lead) == (0 in stages) else math.inf

    plans = [
        Plan(
            names,
            deep,
            tuple(Shard(b, offers[b], own, costs.heap_bytes(own), costs.file_bytes(own)) for b, own in split),
            timing.estimate(offers, split),
            len(offers),
        )
        for split in Planner(offers, len(names), seconds, link.ordered).splits()
    ]
    if not plans:
        plan_pipeline(name, shape, offers, link, workload)  # whose refusal names the cures
        needed = costs.heap_bytes((0, len(names) - 1)) + leading
        raise DoesNotFitError(
            f"{name} does not fit with this lead, which needs {size_text(needed)} with its main.py.\n"
            "Name the board with the most memory first with --port, or add a board."
        )
    return leanest(plans)
