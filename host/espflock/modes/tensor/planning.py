"""The boards, their slices and the pattern of exchange that write one text fastest."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.errors import UserError
from espflock.models.quantise import check_shape, stage_kinds
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts, text_seconds
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, leanest
from espflock.modes.tensor.costs import TensorCosts
from espflock.modes.tensor.exchanges import Clocks, Pattern, patterns
from espflock.modes.tensor.slices import Slice, divide, most_boards
from espflock.units import size_text

_TRIES = 40
_YIELD = 0.9  # of its share, for a board that is too small


@dataclass(frozen=True)
class Division:
    slices: Sequence[Slice]  # in the order of the plan's shards
    pattern: Pattern


class TensorPlan(Plan):
    def describe(self, shard: Shard) -> str:
        slices = self.details.slices
        share = len(slices[self.shards.index(shard)].hidden) / slices[-1].hidden.stop
        return f"{share:.0%} of each"


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    check_shape(job.shape)
    if len(offers) == 1:
        raise UserError("Tensor mode divides each stage among boards, and there is one.")
    whole, stages = _whole(job, link)
    alone = _rates_alone(job, offers, link)
    plans: list[Plan] = []
    for boards in _groups(job, offers, alone):
        found = list(_plans(job, offers, link, boards, alone))
        if plans and found and max(map(_rate, found)) < max(map(_rate, plans)) / 2:
            break  # more boards only talk more
        plans += found
    if not plans:
        raise DoesNotFitError(
            f"Even divided, {job.name} does not fit: it needs over {size_text(whole.heap_bytes(stages))}, "
            f"and these {len(offers)} boards have {size_text(sum(offer.room for offer in offers))}."
        )
    return leanest(plans)


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    alone = _rates_alone(job, offers, link)
    groups = ([offers[board] for board in boards] for boards in _groups(job, offers, alone))
    return any(
        _fitting(job, TensorCosts(job, len(own)), own, [*map(alone.__getitem__, own)]) for own in groups
    )


def _whole(job: Job, link: Link) -> tuple[PipelineCosts, tuple[int, ...]]:
    workload = dataclasses.replace(job.workload, in_flight=1, streams=1)
    stages = tuple(range(len(stage_kinds(job.shape))))
    return PipelineCosts(job.shape, workload, link, job.window, job.prompt), stages


def _rates_alone(job: Job, offers: Sequence[Offer], link: Link) -> dict[Offer, float]:
    whole, stages = _whole(job, link)
    return {offer: whole.estimate([offer], ((0, stages),)).tokens_per_s for offer in set(offers)}


def _groups(job: Job, offers: Sequence[Offer], alone: dict[Offer, float]) -> Iterator[list[int]]:
    """The largest two boards, the largest three, and so on."""
    usable = [board for board, offer in enumerate(offers) if offer.capacity]
    best_first = sorted(usable, key=lambda board: (-offers[board].capacity, -alone[offers[board]]))
    for count in range(len(offers) if job.every_board else 2, min(len(usable), most_boards(job.shape)) + 1):
        yield sorted(best_first[:count])


def _rate(plan: Plan) -> float:
    return plan.estimate.tokens_per_s


def _plans(
    job: Job, offers: Sequence[Offer], link: Link, boards: Sequence[int], alone: dict[Offer, float]
) -> Iterator[Plan]:
    costs, chosen = TensorCosts(job, len(boards)), [offers[board] for board in boards]
    if not (slices := _fitting(job, costs, chosen, [alone[offer] for offer in chosen])):
        return
    names = tuple(name for name, _ in stage_kinds(job.shape))
    shards = tuple(
        Shard(board, offers[board], tuple(range(len(names))), costs.heap_bytes(own), costs.file_bytes(own))
        for board, own in zip(boards, slices, strict=True)
    )
    window = job.window or job.workload.context
    workload = dataclasses.replace(job.workload, in_flight=1, streams=1)
    for pattern in patterns(len(boards), link):
        clocks = Clocks(link, boards, pattern, [offer.slowness.frames for offer in chosen])
        seconds, computing = costs.token_seconds(chosen, slices, clocks)
        rate = window / text_seconds(window, window * seconds)
        limit = "the boards' processors" if 2 * computing > seconds else "the exchanges within each layer"
        estimate = Estimate(rate, rate / max(map(alone.__getitem__, chosen)), limit)
        details = Division(slices, pattern)
        yield TensorPlan(
            names, workload, shards, estimate, len(offers), None, "tensor", pattern.topology, details
        )


def _fitting(job: Job, costs: TensorCosts, offers: Sequence[Offer], weights: list[float]) -> list[Slice]:
    """In proportion to the boards' speeds, as far as their memory allows. Empty if it allows no division."""

    @functools.cache
    def needs(*lengths: int) -> tuple[int, int]:
        own = Slice(*map(range, lengths))
        return costs.heap_bytes(own), costs.file_bytes(own)

    for _ in range(_TRIES):
        slices = divide(job.shape, weights)
        full = [
            not offer.holds(*needs(*map(len, vars(own).values())))
            for offer, own in zip(offers, slices, strict=True)
        ]
        if not any(full):
            return slices
        if all(full):
            break
        weights = [
            weight * _YIELD if is_full else weight for weight, is_full in zip(weights, full, strict=True)
        ]
    return []
