"""The boards, their slices and the pattern of exchange that write one text fastest."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.devices import speeds
from espflock.errors import UserError
from espflock.models.cost import Cost
from espflock.models.stages.spec import Calls, Slice
from espflock.models.store import piece_bytes, store
from espflock.modes.exchanges import Clocks, patterns, star
from espflock.modes.interface import Job
from espflock.modes.pipeline_costs import (
    BYTES_AN_ID,
    LEAD_CODE_BYTES,
    Estimate,
    Holding,
    PipelineCosts,
    flash_seconds,
    text_seconds,
)
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, leanest
from espflock.modes.tensor.slices import Widths
from espflock.units import size_text
from flockcore.formats import MAX_ROWS, padded

_TRIES = 40
_YIELD = 0.9  # of its share, for a board that is too small
_CODE_BYTES = 22_500  # the mode's modules with the loader's, connections, and garbage between collections
_BYTES_A_STAGE = 450  # its entry in the call that loads it
_COPIES = 3  # of a message in the heap: as frames, as it grows, and whole
_BYTES_AN_ELEMENT = 22  # of the working vectors


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    if len(offers) == 1:
        raise UserError("Tensor mode divides each stage among boards, and there is one.")
    alone = _rates_alone(job, offers, link)
    plans: list[Plan] = []
    for boards in _groups(job, offers, alone):
        found = list(_plans(job, offers, link, boards, alone))
        if plans and found and max(each.rate for each in found) < max(each.rate for each in plans) / 2:
            break  # more boards only talk more
        plans += found
    if not plans:
        costs = PipelineCosts(job, link)
        needed, had, what = costs.file_bytes(job.model.indices), sum(offer.flash for offer in offers), "flash"
        if needed < had:
            needed, had = costs.least_heap_bytes(job.model.indices), sum(offer.room for offer in offers)
            what = "memory"
        raise DoesNotFitError(
            f"Even divided, {job.model.name} does not fit: it needs over {size_text(needed)} of {what}, "
            f"and these {len(offers)} boards have {size_text(had)}."
        )
    return leanest(plans)


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    alone = _rates_alone(job, offers, link)
    groups = ([offers[board] for board in boards] for boards in _groups(job, offers, alone))
    return any(_fitting(job, own, [*map(alone.__getitem__, own)]) for own in groups)


def _rates_alone(job: Job, offers: Sequence[Offer], link: Link) -> dict[Offer, float]:
    return {offer: PipelineCosts(job, link).rate_alone(offer) for offer in set(offers)}


def _groups(job: Job, offers: Sequence[Offer], alone: dict[Offer, float]) -> Iterator[list[int]]:
    """The largest two boards, the largest three, and so on."""
    usable = [board for board, offer in enumerate(offers) if offer.capacity]
    best_first = sorted(usable, key=lambda board: (-offers[board].capacity, -alone[offers[board]]))
    most = min(len(usable), Widths.of(job.model).most_boards)
    for count in range(len(offers) if job.every_board else 2, most + 1):
        yield sorted(best_first[:count])


def _plans(
    job: Job, offers: Sequence[Offer], link: Link, boards: Sequence[int], alone: dict[Offer, float]
) -> Iterator[Plan]:
    model, chosen = job.model, [offers[board] for board in boards]
    if not (slices := _fitting(job, chosen, [alone[offer] for offer in chosen])):
        return
    shares = (f"{len(own.hidden) / slices[-1].hidden.stop:.0%} of each" for own in slices)
    shards = tuple(
        Shard(
            board, offers[board], model.indices, *_holding(job, offers[board], own, len(boards)), holds=share
        )
        for board, own, share in zip(boards, slices, shares, strict=True)
    )
    reading = _reading_seconds(job, shards, slices)
    for pattern in patterns(len(boards), link):
        by_radio = "star" if pattern == star(len(boards)) else "tree"
        topology = "pair" if len(boards) == 2 else "ring" if link.ordered else by_radio
        clocks = Clocks(link, boards, pattern, [offer.slowness.frames for offer in chosen])
        seconds, computing = (each + reading for each in _token_seconds(job, chosen, slices, clocks))
        rate = job.tokens / text_seconds(job, chosen[0], job.tokens * seconds)
        limit = "the boards' processors" if 2 * computing > seconds else "the exchanges within each layer"
        estimate = Estimate(rate, rate / max(map(alone.__getitem__, chosen)), limit)
        common = (model.stage_names, job.workload.with_in_flight(1), shards, estimate, len(offers))
        # Each shard gets its slice, and its steps in an exchange.
        yield Plan(*common, mode="tensor", topology=topology, details=[*zip(slices, pattern, strict=True)])


def _fitting(job: Job, offers: Sequence[Offer], weights: list[float]) -> list[Slice]:
    """In proportion to the boards' speeds, as far as their memory allows. Empty if it allows no division."""

    @functools.cache
    def holds(offer: Offer, own: Slice) -> bool:
        return len(own.tokens) <= MAX_ROWS and offer.holds(*_holding(job, offer, own, len(offers))[:2])

    def alike(own: Slice) -> Slice:
        """Only for narrow weights does it matter where a slice begins."""
        return own if job.model.bits < 8 else Slice(*(range(len(run)) for run in own))

    def yielding(weights: list[float], of_heads: Sequence[float]) -> list[Slice]:
        for _ in range(_TRIES):
            slices = widths.divide(weights, of_heads)
            full = [not holds(offer, alike(own)) for offer, own in zip(offers, slices, strict=True)]
            if not any(full):
                return slices
            if all(full):
                break
            weights = [
                each * _YIELD if is_full else each for each, is_full in zip(weights, full, strict=True)
            ]
        return []

    widths = Widths.of(job.model)
    # With fewer groups of heads than boards, a group would overfill each board in turn.
    return yielding(weights, ()) or (yielding(weights, weights) if widths.groups < len(offers) else [])


def _holding(job: Job, offer: Offer, own: Slice, boards: int) -> Holding:
    model, workload, widths = job.model, job.workload.with_in_flight(1), Widths.of(job.model)
    costs = {stage: model.stages[stage].slice_cost(own, workload) for stage in set(model.alike)}
    cost = Cost.together(costs[stage] for stage in model.alike)
    counted = max(widths.rows, len(own.hidden), len(own.heads) or widths.heads // widths.groups)
    wider = _BYTES_AN_ELEMENT * max(padded(widths.widest(own, boards)) - counted, 0)
    messages = 4 * max(widths.rows, widths.heads) * (_COPIES + boards)
    calls = _BYTES_A_STAGE * len(model.stages) + workload.context * BYTES_AN_ID
    heap = cost.heap_bytes + wider + messages + calls + _CODE_BYTES + LEAD_CODE_BYTES
    excess = (heap - offer.room) * (cost.file_bytes <= offer.flash)
    stored = store(model.stages, offer.profile.psram, excess, own)
    return Holding(heap - stored.freed, cost.file_bytes, stored)


def _reading_seconds(job: Job, shards: Sequence[Shard], slices: Sequence[Slice]) -> float:
    """Of flash, for a token. At each stage, all boards wait for the one that reads most."""
    model, times = job.model, []
    for shard, own in zip(shards, slices, strict=True):
        psram = shard.offer.profile.psram
        if shard.stored.freed:
            pieces = {at: piece_bytes(model.stages[at].slice_layouts(own), psram) for at in set(model.alike)}
            sizes: list[float] = list(shard.stored.on_flash)
            sizes[-1] *= job.drawn
            if pieces[model.indices[-1]]:  # or the head reads the embedding's table
                sizes[0] = min(sizes[0], pieces[0][0])
            else:
                sizes[0] *= job.drawn
            alike = zip(sizes, model.alike, strict=True)
            times.append([size and flash_seconds(size, pieces[at], shard.offer) for size, at in alike])
    return float(sum(map(max, zip(*times, strict=True))))


def _token_seconds(
    job: Job, offers: Sequence[Offer], slices: Sequence[Slice], clocks: Clocks
) -> tuple[float, float]:
    """On average over a text, and how much of that is computing. One stage stands for all of its kind."""
    workload = dataclasses.replace(job.workload.with_in_flight(1), context=job.tokens)
    times: dict[str, float] = dict(Counter(stage.kind for stage in job.model.stages))
    times[job.model.stages[-1].kind] = job.drawn
    whole = computing = 0.0
    for kind, stage in {stage.kind: stage for stage in job.model.stages}.items():
        began = max(clocks.now)
        calls = [Calls(stage, workload, offer.profile.psram) for offer in offers]
        boards = zip(slices, calls, strict=True)
        each = (stage.exchanges(own, made, len(slices), bool(job.temperature)) for own, made in boards)
        for exchanges in zip(*each, strict=True):
            seconds = [
                speeds.compute_seconds(made.take(*offer.kernels), offer.profile, offer.slowness)
                for offer, made in zip(offers, calls, strict=True)
            ]
            computing += times[kind] * max(seconds)
            clocks.compute(seconds)
            clocks.exchange([exchange.words for exchange in exchanges], exchanges[0].adds)
        whole += times[kind] * (max(clocks.now) - began)
    return whole, computing
