"""The boards, their slices and the pattern of exchange that write one text fastest."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.errors import UserError
from espflock.models.stages.spec import Slice
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts, text_seconds
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, leanest
from espflock.modes.tensor import costs
from espflock.modes.tensor.exchanges import Clocks, Pattern, patterns
from espflock.modes.tensor.slices import Widths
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
    if len(offers) == 1:
        raise UserError("Tensor mode divides each stage among boards, and there is one.")
    alone = _rates_alone(job, offers, link)
    plans: list[Plan] = []
    for boards in _groups(job, offers, alone):
        found = list(_plans(job, offers, link, boards, alone))
        if plans and found and max(map(_rate, found)) < max(map(_rate, plans)) / 2:
            break  # more boards only talk more
        plans += found
    if not plans:
        whole = PipelineCosts.of(job, link, 1).heap_bytes(job.model.indices)
        raise DoesNotFitError(
            f"Even divided, {job.model.name} does not fit: it needs over {size_text(whole)}, "
            f"and these {len(offers)} boards have {size_text(sum(offer.room for offer in offers))}."
        )
    return leanest(plans)


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    alone = _rates_alone(job, offers, link)
    groups = ([offers[board] for board in boards] for boards in _groups(job, offers, alone))
    return any(_fitting(job, own, [*map(alone.__getitem__, own)]) for own in groups)


def _rates_alone(job: Job, offers: Sequence[Offer], link: Link) -> dict[Offer, float]:
    whole, stages = PipelineCosts.of(job, link, 1), job.model.indices
    return {offer: whole.estimate([offer], ((0, stages),)).tokens_per_s for offer in set(offers)}


def _groups(job: Job, offers: Sequence[Offer], alone: dict[Offer, float]) -> Iterator[list[int]]:
    """The largest two boards, the largest three, and so on."""
    usable = [board for board, offer in enumerate(offers) if offer.capacity]
    best_first = sorted(usable, key=lambda board: (-offers[board].capacity, -alone[offers[board]]))
    most = min(len(usable), Widths.of(job.model).most_boards)
    for count in range(len(offers) if job.every_board else 2, most + 1):
        yield sorted(best_first[:count])


def _rate(plan: Plan) -> float:
    return plan.estimate.tokens_per_s


def _plans(
    job: Job, offers: Sequence[Offer], link: Link, boards: Sequence[int], alone: dict[Offer, float]
) -> Iterator[Plan]:
    model, chosen = job.model, [offers[board] for board in boards]
    if not (slices := _fitting(job, chosen, [alone[offer] for offer in chosen])):
        return
    shards = tuple(
        Shard(board, offers[board], model.indices, *costs.needs(job, own, len(boards)))
        for board, own in zip(boards, slices, strict=True)
    )
    for pattern in patterns(len(boards), link):
        clocks = Clocks(link, boards, pattern, [offer.slowness.frames for offer in chosen])
        seconds, computing = costs.token_seconds(job, chosen, slices, clocks)
        rate = job.tokens / text_seconds(job.tokens, job.tokens * seconds)
        limit = "the boards' processors" if 2 * computing > seconds else "the exchanges within each layer"
        estimate = Estimate(rate, rate / max(map(alone.__getitem__, chosen)), limit)
        common = (model.stage_names, job.workload.with_in_flight(1), shards, estimate, len(offers))
        yield TensorPlan(*common, mode="tensor", topology=pattern.topology, details=Division(slices, pattern))


def _fitting(job: Job, offers: Sequence[Offer], weights: list[float]) -> list[Slice]:
    """In proportion to the boards' speeds, as far as their memory allows. Empty if it allows no division."""

    @functools.cache
    def needs(*lengths: int) -> tuple[int, int]:
        return costs.needs(job, Slice(*map(range, lengths)), len(offers))

    widths = Widths.of(job.model)
    for _ in range(_TRIES):
        slices = widths.divide(weights)
        full = [not offer.holds(*needs(*map(len, own))) for offer, own in zip(offers, slices, strict=True)]
        if not any(full):
            return slices
        if all(full):
            break
        weights = [
            weight * _YIELD if is_full else weight for weight, is_full in zip(weights, full, strict=True)
        ]
    return []
