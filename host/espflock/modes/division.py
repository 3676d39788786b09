"""Dividing the embedding and the head by rows among a group of boards, where no one board holds them.

The rows are those of tensor mode's slices. The group's first board leads, and none holds any other stage.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from espflock.cluster.links import Link, Traffic
from espflock.cluster.planner import Member, Offer
from espflock.models.model import Model
from espflock.models.stages.matrix import PANEL
from espflock.models.stages.spec import PAIR, Slice, StageSpec, runs_of
from espflock.modes.interface import Job
from flockcore import messages

_FURTHER_SIZES = 2  # of groups that are tried beyond the smallest, since more boards read flash side by side
_CODE_BYTES = 11_000  # `flock.modes.tensor_vocabulary` with what it imports, and the names of all fields
_COPIES = 2  # of a message in the heap: as frames, and whole
_ORDER_BYTES = 48
_NOTE_BYTES = 12  # for each token, in a round of comparing
_ROUNDS = 2  # of comparing, on each way through the head
CALLS_A_TOKEN = 60  # from Python, on each way through the head


def part_of(rows: range) -> Slice:
    return Slice(range(0), range(0), range(0), range(0), rows)


def ends_of(model: Model, rows: range, with_weights: bool = False) -> dict[int, StageSpec]:
    """The first and the last stage, with only those rows."""
    ends = {at: model.stages[at] for at in (0, model.indices[-1])}
    return {at: (s.split if with_weights else s.slice_outline)(part_of(rows)) for at, s in ends.items()}


@functools.lru_cache(64)
def job_with(job: Job, rows: int) -> Job:
    """As a board that holds so many rows sees it."""
    ends = ends_of(job.model, range(rows))
    stages = tuple(ends.get(at, stage) for at, stage in enumerate(job.model.stages))
    return replace(job, model=replace(job.model, stages=stages))


def grouped(
    model: Model, offers: Sequence[Offer], boards: Sequence[int], holds_ends: Callable[[Offer], bool] = bool
) -> list[Offer]:
    """The offers, in which the first of those boards leads them all.

    The rows go by the boards' flash, which is the same in every run. If that does not fit, they go by the
    most that each board holds.
    """
    total = model.stages[0].header.inner

    def leading(weights: Sequence[float]) -> Offer:
        members = map(Member, boards, (offers[board] for board in boards), runs_of(total, weights))
        return replace(offers[boards[0]], members=tuple(members))

    @functools.cache
    def most_rows(offer: Offer) -> int:
        def is_too_many(rows: int) -> bool:
            return not holds_ends(replace(offer, members=(Member(0, offer, range(rows)),) * len(boards)))

        return PANEL * bisect.bisect_left(range(PANEL, total, PANEL), True, key=is_too_many)

    lead = leading([offers[board].flash for board in boards])
    if len({offers[board] for board in boards}) > 1 and not holds_ends(lead):
        lead = leading([most_rows(offers[board]) + 1 for board in boards])
    return [lead if board == boards[0] else offer for board, offer in enumerate(offers)]


def arrangements(
    model: Model,
    offers: Sequence[Offer],
    link: Link,
    holds_ends: Callable[[Offer], bool],
    lead: int | None = None,
) -> Iterator[Sequence[Offer]]:
    """The offers as they are, if one board `holds_ends`. Otherwise, with a group of each useful size."""
    leads = range(len(offers)) if lead is None else [lead]
    if any(map(holds_ends, {offers[board] for board in leads})):
        yield offers
        return
    usable = [board for board, offer in enumerate(offers) if offer.capacity]

    def size(board: int) -> tuple[int, int]:
        return offers[board].flash, offers[board].capacity

    def group(count: int) -> list[int]:
        if not link.ordered:
            return sorted(usable, key=lambda board: (board == lead, size(board)), reverse=True)[:count]
        rings = (usable[at:] + usable[:at] for at, board in enumerate(usable) if board in leads)
        return max((ring[:count] for ring in rings), key=lambda boards: sorted(map(size, boards)))

    most = min(len(usable) - 1, most_members(model)) if set(leads) & set(usable) else 0
    groups = (grouped(model, offers, group(count), holds_ends) for count in range(2, most + 1))
    fitting = (each for each in groups if any(offer.members and holds_ends(offer) for offer in each))
    yield from itertools.islice(fitting, 1 + _FURTHER_SIZES)


def most_members(model: Model) -> int:
    return model.stages[0].header.inner // PAIR


def heap_bytes(model: Model, chunk: int, members: int) -> int:
    """What a board of the group needs beside its rows. All sums of a chunk may reach the lead at once."""
    sums = messages.BODY + 4 * model.stages[0].header.dim
    return _CODE_BYTES + sums * (_COPIES + chunk * (members - 1)) + _NOTE_BYTES * chunk * members


def seconds(
    model: Model, members: Sequence[Member], link: Link, embedded: float, scored: float, returned: float
) -> float:
    """That the lead waits for the link, when the group takes so many tokens each way."""
    lead, stage, traffic = members[0].board, model.stages[0], Traffic()

    def send(size: float, source: int, target: int, times: float) -> None:
        link.carry(messages.BODY + round(size), source, target, once := Traffic())
        traffic.add(once, times)

    rounds = _ROUNDS * (min(scored, 1) + min(returned, 1))
    for board, _, _ in members[1:]:
        send(_ORDER_BYTES, lead, board, min(embedded, 1) + min(scored, 1) + min(returned, 1))
        send(stage.out_bytes / len(members), board, lead, embedded)
        send(stage.out_bytes * max(scored, 1), lead, board, min(scored, 1))
        send(_NOTE_BYTES * scored, board, lead, rounds)
        send(_NOTE_BYTES * scored * len(members), lead, board, rounds)
        send(4 * stage.header.dim, board, lead, returned)
    others = max(time for board, time in traffic.processors.items() if board != lead)
    return max(traffic.processors[lead] + others, *traffic.media.values())
