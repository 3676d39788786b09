"""Choosing the quickest pipeline that fits, or saying what would fit."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from espflock import defaults
from espflock.cluster.links import Link
from espflock.cluster.planner import Offer, Planner, Split, Stages
from espflock.cluster.upload_costs import upload_seconds
from espflock.devices import speeds
from espflock.devices.firmware import expected_capacity
from espflock.devices.names import given_name, shown
from espflock.devices.profiles import MAX_BOARDS, Profile, profiles
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.models.store import ALL_IN_THE_HEAP, Stored
from espflock.modes import division, hand_split
from espflock.modes.interface import Job
from espflock.modes.pipeline_costs import Estimate, PipelineCosts
from espflock.modes.pipeline_needs import needs_of
from espflock.units import size_text
from flockcore.formats import MAX_ROWS

ROOMIEST = "esp32-s3-psram"

_MOST_STREAMS = 16
_MOST_WINDOWS = 4
_CHUNKS = (1, 2, 3, 5, 8, 11, 16)  # 3, 5, 8 and 11 vectors of the demo's width just fill their frames
_USUAL_CHUNK = 3
_SHORTEST_USEFUL_CONTEXT = 16
_FULL_FLASH = 0.8  # a share, beyond which a refusal blames the flash
_WORTHWHILE = 0.98  # a plan with fewer boards wins if it has this share of the best rate
_STANDALONE_IN_FLIGHT = 4  # chunks of a prompt, or of a text that is fed again
_WRITER_BYTES = 13_500  # for `flock.writer`, the tokenizer and the plan
_OWNERS_BYTES = 7_000  # left on a standalone lead for its main.py


class DoesNotFitError(UserError):
    pass


@dataclass(frozen=True)
class Shard:
    board: int  # index among the offers
    offer: Offer
    stages: Stages
    heap_bytes: int
    file_bytes: int
    stored: Stored = ALL_IN_THE_HEAP
    keeps: bool = False  # whole windows' vectors, so that it goes forward only once
    holds: str | None = None  # in words, if the names of its stages do not say it
    rows: range | None = None  # of the embedding and the head, if boards divide them

    @property
    def weights_on_flash(self) -> int:
        return sum(self.stored.on_flash)

    @property
    def fits(self) -> bool:
        return self.offer.holds(self.heap_bytes, self.file_bytes) and len(self.rows or ()) <= MAX_ROWS


@dataclass(frozen=True)
class Plan:
    stage_names: tuple[str, ...]
    workload: Workload
    shards: tuple[Shard, ...]
    estimate: Estimate
    offered: int  # boards, with those left out
    with_all_boards: Estimate | None = None  # if some are left out that could hold a stage
    mode: str = "pipeline"
    topology: str = "ring"
    details: Any = None  # what the mode needs to load it
    by_hand: bool = False
    macs: tuple[str, ...] = ()  # of those offered, if they are boards that have answered

    @property
    def rate(self) -> float:
        return self.estimate.tokens_per_s

    @property
    def fits(self) -> bool:
        return all(shard.fits for shard in self.shards)

    def describe(self, shard: Shard) -> str:
        names = [self.stage_names[stage] for stage in shard.stages]
        if shard.rows:
            return f"{' and '.join(reversed(names))}, rows {shard.rows.start:,} to {shard.rows[-1]:,}"
        if len(names) == len(self.stage_names):
            return shard.holds or "all"
        return ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]}"

    def summary(self) -> dict[str, Any]:
        names = [given_name(mac) for mac in self.macs] or [None] * self.offered
        shards = [
            {
                "board": shard.board,
                **({"mac": self.macs[shard.board], "name": names[shard.board]} if self.macs else {}),
                "profile": shard.offer.profile.name,
                "stages": [self.stage_names[stage] for stage in shard.stages],
                "holds": self.describe(shard),
                "bytes": shard.heap_bytes,
                "file_bytes": shard.file_bytes,
                "weights_on_flash": shard.weights_on_flash,
                "rows": shard.rows and [shard.rows.start, shard.rows.stop],
                "capacity": shard.offer.capacity,
            }
            for shard in self.shards
        ]
        files = [len(shard.stages) * (2 if self.workload.rank else 1) for shard in self.shards]
        uploads = upload_seconds([(shard.file_bytes, shard.offer.profile) for shard in self.shards], files)
        loads = [speeds.file_read_seconds(shard.file_bytes, shard.offer.slowness) for shard in self.shards]
        starting = {**uploads, "load_s": max(loads)}
        splits = defaults.MODES[self.mode].splits
        placed = {names[shard.board] or str(shard.board): shard.stages for shard in self.shards}
        return {
            "mode": self.mode,
            "topology": self.topology if len(self.shards) > 1 else "one board",
            "workload": self.workload.summary(),
            "shards": shards,
            "split": hand_split.text_of(placed, self.stage_names) if splits else None,
            "by_hand": self.by_hand,
            "names": names,
            "left_out": sorted(set(range(self.offered)) - {shard.board for shard in self.shards}),
            "estimate": asdict(self.estimate) | starting | {"source": "estimate"},
            "with_all_boards": self.with_all_boards and asdict(self.with_all_boards),
        }


def offer_of(profile: Profile, wired: bool) -> Offer:
    return Offer(profile, expected_capacity(profile, wired))


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    """It chooses the boards, their stages, the length of a chunk, and how many are in flight."""
    name, stages = job.model.name, len(job.model.stages)
    plans: list[Plan] = []
    with_all = []
    arrangements = list(PipelineCosts(job, link).arrangements(offers))
    for arranged, workload in itertools.product(arrangements, _side_by_side(job, len(offers))):
        quickest = functools.cache(functools.partial(_quickest, job, arranged, link, workload))
        # In training, longer chunks take memory and spare reading the flash, which may favour another split.
        chunked = [replace(workload, chunk=_USUAL_CHUNK, in_flight=len(offers))] * workload.training
        for each in (workload, *chunked):
            planner = Planner(arranged, stages, PipelineCosts(job, link, each).seconds, link.ordered)
            plans += map(quickest, planner.splits())
            if split := planner.over_all_boards():
                with_all.append(quickest(split))
    if not plans:
        raise DoesNotFitError(_refusal(job, offers, link))
    if job.every_board and not with_all:
        if len(offers) >= stages:
            raise UserError(f"{name} has too few stages to give each of {len(offers)} boards one. Use fewer.")
        raise DoesNotFitError(
            f"Not each of these boards has room for a stage of {name}. Leave the smallest out."
        )
    best = leanest(with_all if job.every_board else plans)
    if len(best.shards) < len(offers) and with_all:
        return replace(best, with_all_boards=leanest(with_all).estimate)
    return best


def plan_by_hand(
    job: Job,
    placed: Mapping[str, Stages],
    boards: Sequence[str],
    offers: Sequence[Offer],
    link: Link,
    bounds: Sequence[int] = (),
) -> Plan:
    """`boards` has each offer's key in `placed`. Only the chunks are left to choose."""
    if absent := [shown(board) for board in placed if board not in boards]:
        raise UserError(f"The stages cannot stay where --split put them without {', '.join(absent)}.")
    split = tuple((boards.index(board), stages) for board, stages in placed.items())
    offers, split = _grouped(job, offers, split, bounds)
    plans = [_quickest(job, offers, link, workload, split) for workload in _side_by_side(job, len(split))]
    if fitting := [plan for plan in plans if plan.fits]:
        return replace(leanest(fitting), by_hand=True)
    lines = [
        f"Board {shown(boards[shard.board])} ({plans[0].describe(shard)}) needs "
        f"{size_text(shard.heap_bytes)} of memory, and has room for {size_text(shard.offer.room)} of its "
        f"capacity of {size_text(shard.offer.capacity)}. Its files take {size_text(shard.file_bytes)} of "
        f"{size_text(shard.offer.flash)} of flash."
        for shard in plans[0].shards
        if not shard.fits
    ]
    cause = f"{job.model.name} does not fit this --split at a context of {job.workload.context}."
    cure = "Move stages to other boards, or lower --context. With --split auto, the planner places them."
    raise DoesNotFitError("\n".join([cause, *lines, cure]))


def _grouped(
    job: Job, offers: Sequence[Offer], split: Split, bounds: Sequence[int]
) -> tuple[Sequence[Offer], Split]:
    """Where its first boards divide the embedding and the head, their lead stands for them all.

    Their rows lie between the `bounds`, if there are any.
    """
    if len(group := [board for board, stages in split if 0 in stages]) == 1:
        return offers, split
    offers = division.grouped(job.model, offers, group)
    if len(bounds) == len(group) + 1:
        rows = zip(offers[group[0]].members, itertools.pairwise(bounds), strict=True)
        members = tuple(member._replace(rows=range(*ends)) for member, ends in rows)
        offers[group[0]] = replace(offers[group[0]], members=members)
    return offers, split[:1] + split[len(group) :]


def plan_standalone(
    job: Job,
    offers: Sequence[Offer],
    link: Link,
    heap: int,
    files: int,
    given: Split = (),
    bounds: Sequence[int] = (),
) -> Plan:
    """`flock.writer` on the first board leads it, and takes so much more for its tokenizer and answers.

    With a split that is `given`, only the chunks are left to choose.
    """
    leading = _WRITER_BYTES + _OWNERS_BYTES + heap
    filesystem = max((offers[0].filesystem or offers[0].profile.filesystem) - files, 1)
    lead = replace(offers[0], capacity=offers[0].capacity - leading, filesystem=filesystem)
    offers, count = [lead, *offers[1:]], len(job.model.stages)
    workload = replace(job.workload, in_flight=_STANDALONE_IN_FLIGHT)
    costs = PipelineCosts(job, link, workload)

    def seconds(lead: Offer, offer: Offer, stages: Stages) -> float:
        return costs.seconds(offer, stages) if (offer is lead) == (0 in stages) else math.inf

    plans = []
    if given:
        arranged, split = _grouped(job, offers, given, bounds)
        plans.append((plan_of(costs, arranged, split), arranged, split))
        if not plans[0][0].fits:
            raise DoesNotFitError(f"{job.model.name} does not fit where its stages are.")
    for arranged in () if given else costs.arrangements(offers, lead=0):
        planner = Planner(arranged, count, functools.partial(seconds, arranged[0]), link.ordered)
        plans += [(plan_of(costs, arranged, split), arranged, split) for split in planner.splits()]
    if not plans:
        plan(job, offers, link)  # whose refusal names the cures
        needed = costs.heap_bytes((0, count - 1)) + leading
        raise DoesNotFitError(
            f"{job.model.name} does not fit with this lead, which needs {size_text(needed)} with its "
            f"main.py, and {size_text(files)} of flash for the tokenizer.\n"
            "Name the board with the most memory first with --port, or add a board."
        )
    best = leanest([each for each, _, _ in plans])
    _, offers, split = next(each for each in plans if each[0] is best)
    prompted = replace(job, prompt=job.tokens // 2)  # its owner's prompts are not known
    chunk = _quickest(prompted, offers, link, workload, split).workload.chunk
    chunked = plan_of(PipelineCosts(job, link, replace(workload, chunk=chunk)), offers, split)
    return chunked if chunked.fits and chunked.rate >= _WORTHWHILE * best.rate else best


def _side_by_side(job: Job, boards: int) -> list[Workload]:
    """With each number of texts at once that is worth a try, the fewest first."""
    most = min(job.workload.streams, 2 * boards, _MOST_STREAMS)
    return [job.workload.with_in_flight(streams) for streams in range(1, most + 1)]


def _quickest(job: Job, offers: Sequence[Offer], link: Link, least: Workload, split: Split) -> Plan:
    """Beyond the `least` workload, it tries longer chunks, more in flight, and more windows at once."""
    known, boards = job.prompt - 1 if job.writes else job.tokens, len(split)
    windows = range(1, min(job.batch, boards, _MOST_WINDOWS) + 1)
    streams = windows if job.workload.training else (least.streams,)

    def planned(workload: Workload) -> Plan:
        return plan_of(PipelineCosts(job, link, workload), offers, split, job.workload.streams)

    plans, costs = [planned(least)], PipelineCosts(job, link)
    most = functools.cache(lambda chunk: costs.most_in_flight(chunk, offers, split))
    for count, chunk in itertools.product(streams, (each for each in _CHUNKS if each <= known)):
        ample = int(min(boards + 2 if boards > 1 else 1, math.ceil(known / chunk), most(chunk) / count)) or 1
        for depth in sorted({ample, (3 * ample + 3) // 4, (ample + 1) // 2, 1}, reverse=True):
            if (plan := planned(replace(least, chunk=chunk, streams=count, in_flight=count * depth))).fits:
                plans.append(plan)
                if not any(shard.weights_on_flash for shard in plan.shards):
                    break  # fewer in flight would only save memory
    return leanest(plans)


def plan_of(costs: PipelineCosts, offers: Sequence[Offer], split: Split, texts: int = 1) -> Plan:
    def shards_of(board: int, stages: Stages) -> list[Shard]:
        if not (members := offers[board].members):
            return [Shard(board, offers[board], stages, *costs.holding(offers[board], stages))]
        holdings = zip(members, costs.holdings(offers[board]), strict=True)
        return [Shard(each.board, each.offer, costs.ends, *own, rows=each.rows) for each, own in holdings]

    shards = tuple(shard for board, stages in split for shard in shards_of(board, stages))
    return Plan(
        costs.model.stage_names, costs.workload, shards, costs.estimate(offers, split, texts), len(offers)
    )


def leanest(plans: Sequence[Plan]) -> Plan:
    """The one with the fewest boards, of those that are about as quick as any."""
    best_rate = max(plan.rate for plan in plans)

    def preference(plan: Plan) -> tuple[int, int, bool, int, float]:
        # Two chunks a board ride out the delays that the estimate does not see.
        ample = 2 * len(plan.shards) if len(plan.shards) > 1 else 1
        spare = plan.workload.in_flight - ample
        return len(plan.shards), plan.workload.chunk, spare < 0, abs(spare), -plan.rate

    return min((plan for plan in plans if plan.rate >= _WORTHWHILE * best_rate), key=preference)


def _refusal(job: Job, offers: Sequence[Offer], link: Link) -> str:
    def fits(offers: Sequence[Offer], changed: Workload) -> bool:
        costs = PipelineCosts(replace(job, workload=changed), link)
        planners = (
            Planner(each, last + 1, costs.seconds, link.ordered) for each in costs.arrangements(offers)
        )
        return any(planner.can_split() for planner in planners)

    costs, last = PipelineCosts(job, link), job.model.indices[-1]
    name, workload = job.model.name, costs.workload
    boards = "this board has" if len(offers) == 1 else f"these {len(offers)} boards have"
    files, flash = costs.file_bytes(job.model.indices), sum(offer.flash for offer in offers)
    cause = (
        f"{name} does not fit. Its files take {size_text(files)}, and {boards} {size_text(flash)} of flash"
    )
    if files <= _FULL_FLASH * flash:
        largest = max(
            map(
                costs.least_heap_bytes,
                [costs.ends, *((stage,) for stage in set(job.model.alike) - {0, last})],
            )
        )
        least = max(costs.least_heap_bytes(job.model.indices), largest)
        cause = (
            f"{name} does not fit. At a context of {workload.context} it needs "
            f"{size_text(least)} of memory even with its weights on "
            f"flash, in stages of up to {size_text(largest)}; "
            f"{boards} {size_text(sum(offer.room for offer in offers))}"
        )
        if len(offers) > 1:
            cause += f", at most {size_text(max(offer.room for offer in offers))} on one"
    elif files <= flash:
        cause += ", which whole stages cannot fill"

    if not (cures := cures_for(fits, offers, link, job)):
        needs = needs_of(job, offer_of(profiles()[ROOMIEST], link.ordered))
        if needs.possible:  # these boards take up too many of the places
            return f"{cause}.\nIt fits on {needs.boards} x {ROOMIEST} in their place."
        for profile in (each for each in profiles().values() if not each.radio):  # these hold more still
            wired = needs_of(job, offer_of(profile, wired=True))
            if wired.possible:
                return f"{cause}.\nIt fits on {wired.boards} x {profile.name}, on wires, in their place."
        return f"{cause}.\n{needs.text()}\nChoose a smaller model, or use --reference."
    return f"{cause}.\nIt fits with {', or '.join(cures)}."


def cures_for(
    fits: Callable[[Sequence[Offer], Workload], bool], offers: Sequence[Offer], link: Link, job: Job
) -> list[str]:
    """The changes after which it `fits`, the cheapest first. Each is tried."""
    workload = job.workload

    def fits_with(**changes: Any) -> bool:
        return fits(offers, replace(workload, **changes))

    def fits_with_more(offer: Offer, count: int) -> bool:
        return fits([*offers, *[offer] * count], workload)

    cures = []
    contexts = range(max(_SHORTEST_USEFUL_CONTEXT, job.least_context), workload.context, 8)
    if fitting := bisect.bisect_left(contexts, True, key=lambda context: not fits_with(context=context)):
        cures.append(f"--context {contexts[fitting - 1]}")
    ranks = range(workload.rank - 1, 0, -1) if workload.training and not job.has_own_rank else ()
    if rank := next((rank for rank in ranks if fits_with(rank=rank)), None):
        cures.append(f"--rank {rank}")
    if not link.ordered and fits([offer_of(offer.profile, wired=True) for offer in offers], workload):
        cures.append("--link uart (which leaves Wi-Fi's memory free)")
    commonest = Counter(offer.profile for offer in offers).most_common(1)[0][0]
    places = MAX_BOARDS - len(offers)
    roomiest = profiles()[ROOMIEST]
    is_alike = (commonest.kind, commonest.filesystem) == (ROOMIEST, roomiest.filesystem)
    for profile in [commonest, roomiest][: 2 - is_alike]:
        enough = functools.partial(fits_with_more, offer_of(profile, wired=link.ordered))
        if enough(places):
            extra = bisect.bisect_left(range(places), True, lo=1, key=enough)
            cures.append(f"{extra} more {profile.name} board{'s' * (extra > 1)}")
    return cures
