"""Splitting a ring of stages among boards of unequal memory and speed.

The first and the last stage stay together on the lead board, which may also take their neighbours.
Every other board takes one run of the stages between, unless it shares the lead's two.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from espflock.devices.firmware import tier_of
from espflock.devices.profiles import Profile, room_in
from espflock.devices.speeds import AS_ESTIMATED, Slowness, compute_seconds
from espflock.models.cost import Cost
from espflock.units import size_text

Stages = tuple[int, ...]
Split = tuple[tuple[int, Stages], ...]  # each board's index and stages, the lead first

_FLASH_FOR_THE_REST = 200_000  # firmware, and littlefs's own blocks
_BEAM = 32  # sets of boards kept at each step; the search is exact until there are more
_LEAD_TAILS = (0, 1)  # stages before the last that the lead takes; more would only turn the ring


class Member(NamedTuple):
    """One of a group of boards that divide the first and the last stage."""

    board: int
    offer: "Offer"
    rows: range


@dataclass(frozen=True)
class Offer:
    """What a board brings to a plan."""

    profile: Profile
    capacity: int
    slowness: Slowness = AS_ESTIMATED
    tier: str | None = None  # of its kernels; None: the best for its chip
    filesystem: int | None = None  # bytes, as the board reports them; None: its profile's
    members: tuple[Member, ...] = ()  # if it leads such a group: itself, and then the others

    @property
    def room(self) -> int:
        """The most heap that a plan may take."""
        return room_in(self.capacity)

    @property
    def flash(self) -> int:
        """The most that a plan's files may take."""
        return (self.filesystem or self.profile.filesystem) - _FLASH_FOR_THE_REST

    def holds(self, heap_bytes: int, file_bytes: int = 0) -> bool:
        return heap_bytes <= self.room and file_bytes <= self.flash

    @property
    def kernels(self) -> tuple[str, str]:
        """Their architecture and tier."""
        return self.profile.architecture, self.tier or tier_of(self.profile)

    def seconds(self, cost: Cost) -> float:
        """To compute one token."""
        return compute_seconds(cost.work(*self.kernels, self.profile.psram), self.profile, self.slowness)


def shortage(
    name: str, heap_bytes: int, file_bytes: int, offers: Sequence[Offer], board: str = "the largest board"
) -> str:
    """Why none of these boards holds that model whole. `heap_bytes` are the least that it can do with."""
    if file_bytes > (flash := max(offer.flash for offer in offers)):
        return f"{name} needs {size_text(file_bytes)} of flash, and {board} has {size_text(flash)}."
    room = max(offer.room for offer in offers if offer.flash >= file_bytes)
    return f"{name} needs {size_text(heap_bytes)} of memory, and {board} has {size_text(room)}."


class Planner:
    """`seconds` gives a board's time a token for some stages, or infinity if they do not fit it.

    `ordered` boards follow one another as they are offered, round from any of them.
    """

    def __init__(
        self, offers: Sequence[Offer], stages: int, seconds: Callable[[Offer, Stages], float], ordered: bool
    ) -> None:
        self._seconds = seconds
        self._ordered = ordered
        self._offers = offers
        self._last = last = stages - 1
        taken = {member.board for offer in offers for member in offer.members[1:]}
        self._boards = [board for board in range(len(offers)) if board not in taken]
        kinds = dict.fromkeys(offers)

        def growing(offer: Offer, held: Stages, first: int, end: int) -> list[float]:
            """Times with none, one, two... of the stages from `first`, while they fit."""
            runs = ((*held, *range(first, stop)) for stop in range(first, end + 1))
            times = (seconds(offer, run) if run else 0.0 for run in runs)
            # No split changes a group's time, so it must not decide how even the others are.
            return [time * (not offer.members) for time in itertools.takewhile(math.isfinite, times)]

        self._runs = {offer: [growing(offer, (), first, last) for first in range(last)] for offer in kinds}
        self._leads = {
            (offer, tail): growing(offer, (*range(last - tail, stages), 0), 1, last - tail)
            for offer in kinds
            for tail in _LEAD_TAILS
        }
        tables = [*self._leads.values(), *(times for runs in self._runs.values() for times in runs)]
        self._limits = sorted({time for times in tables for time in times})
        self._fewest = functools.cache(self._fewest_boards)

    def can_split(self) -> bool:
        return bool(self._limits and self._fewest(self._limits[-1]))

    def splits(self) -> Iterator[Split]:
        """For each number of boards, the split whose slowest board is quickest."""
        for count in range(1, len(self._boards) + 1):
            at = bisect.bisect_left(self._limits, True, key=functools.partial(self._enough, count))
            if at < len(self._limits) and (split := self._fewest(self._limits[at])):
                yield split

    def over_all_boards(self) -> Split | None:
        """The quickest split, cut further until every board has a stage, even if that gains nothing."""
        splits = list(self.splits())
        count = len(self._boards)
        if not splits or count > self._last:
            return None
        lead, runs = splits[-1][0][0], [stages for _, stages in splits[-1]]
        if len(runs) == count:
            return splits[-1]
        boards = sorted(self._boards, key=lambda board: (board - lead) % len(self._offers))

        def times(runs: list[Stages]) -> list[float]:
            offers = (self._offers[board] for board in boards)
            return sorted(map(self._seconds, offers, runs), reverse=True)

        while len(runs) < count:
            runs = min(self._cuts(runs), key=times)
        return tuple(zip(boards, runs, strict=True)) if times(runs)[0] < math.inf else self.over(count)

    def over(self, count: int) -> Split | None:
        """The quickest split in which just so many boards have a stage. It takes longer to find."""

        @functools.cache
        def within(limit: float) -> Split | None:
            return next(filter(None, (self._search(limit, tail, count) for tail in _LEAD_TAILS)), None)

        if not (self._limits and within(self._limits[-1])):
            return None
        at = bisect.bisect_left(self._limits, True, hi=len(self._limits) - 1, key=lambda at: bool(within(at)))
        return within(self._limits[at])

    def _cuts(self, runs: list[Stages]) -> Iterator[list[Stages]]:
        for place, run in enumerate(runs):
            for at in range(1, len(run)):
                if 0 not in run[at:]:
                    yield [*runs[:place], run[:at], run[at:], *runs[place + 1 :]]
                elif self._last not in run[:at]:  # the lead gives up what comes before the head
                    yield [run[at:], *runs[1:], run[:at]]

    def _enough(self, count: int, limit: float) -> bool:
        return 0 < len(self._fewest(limit) or ()) <= count

    def _fewest_boards(self, limit: float) -> Split | None:
        splits = [split for tail in _LEAD_TAILS if (split := self._search(limit, tail))]
        return min(splits, key=len, default=None)

    def _search(self, limit: float, tail: int, exactly: int | None = None) -> Split | None:
        """Adds one board at a time, until the fewest, or `exactly` so many, hold every stage.

        For the fewest, taking all the stages it can is never worse for a board. Otherwise it may have to
        leave some to a board that can hold no others.
        """
        end = self._last - tail
        taken = {
            offer: tuple(
                bisect.bisect_right(times, limit) - 1 for times in [self._leads[offer, tail], *runs[1:]]
            )
            for offer, runs in self._runs.items()
        }
        counts = [taken[offer] for offer in self._offers]

        def candidates(split: Split) -> Iterable[int]:
            """Of the boards that could come next, the first of each sort."""
            if self._ordered and not split:
                return self._boards
            free = [board for board in self._boards if board not in dict(split)]
            if self._ordered:
                place = {board: (board - split[0][0]) % len(counts) for board in range(len(counts))}
                free = sorted((b for b in free if place[b] > place[split[-1][0]]), key=place.__getitem__)
            return sorted({counts[board]: board for board in reversed(free)}.values())

        def stops(first: int, most: int) -> Iterable[int]:
            furthest = min(first + most, end)
            return range(furthest, first, -1) if exactly else [furthest] * (furthest > first)

        # The next stage to place, and the split so far, by the lead and the set of boards used.
        states: dict[tuple[int, frozenset[int], int], tuple[int, Split]] = {}

        def reach(split: Split, stop: int) -> None:
            key = (split[0][0], frozenset(dict(split)), stop if exactly else 0)
            if stop > states.get(key, (0,))[0] and end - stop >= (exactly or 0) - len(split):
                states[key] = (stop, split)

        for lead in candidates(()):
            for stop in stops(0, counts[lead][0] + 1):
                reach(((lead, (*range(end, self._last + 1), *range(stop))),), stop)
        while states:
            best = sorted(states.values(), key=lambda state: -state[0])[: _BEAM * (end if exactly else 1)]
            if best[0][0] == end and len(best[0][1]) == (exactly or len(best[0][1])):
                return best[0][1]
            states = {}
            for first, split in best if len(best[0][1]) != exactly else ():
                for board in candidates(split):
                    for stop in stops(first, counts[board][first]):
                        reach((*split, (board, tuple(range(first, stop)))), stop)
        return None
