"""Keeping a plan on boards that come and go: it carries out what the recovery policy decides."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from espflock.cluster import discovery, measurements, restarts
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link, Radio
from espflock.cluster.planner import Offer
from espflock.cluster.recovery import Action, Failure, Kind, Recovery
from espflock.cluster.regrouping import find_again, sides
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.modes.interface import Mode
from espflock.modes.pipeline_plan import Plan

_SHRINK = 0.9  # of the shard that did not fit, whatever the board says is free
_CAPACITY_NOISE = 1000
_BYTES_A_NEIGHBOUR = 150  # to remember it; a relay, which also sends to it, needs twice that
_NEIGHBOURS_PLANNED_FOR = 8  # within a shard's working memory
_RESET_MS = 1000  # for the call to arrive
_LOOK_AGAIN_MS = 1000
_REGROUPING_S = 5  # beside the upload
_WORTH_JOINING = 1.05  # in rate


@dataclass(frozen=True)
class Terms:
    retries: int
    wait_s: float  # for boards to return, when those alive cannot hold the model
    baud: int | None
    fast_radio: bool


class Supervision:
    """`plan` raises UserError when the model does not fit. `load` puts a plan on its boards.

    `by_hand` also takes the boards' MACs. Its first refusal is final; later, `plan` stands in for it.
    """

    def __init__(
        self,
        cluster: Cluster,
        boards: list[Board],
        link: Link,
        plan: Callable[[Sequence[Offer], Link], Plan],
        load: Callable[[Sequence[Board], Plan, Adapter | None], Mode],
        terms: Terms,
        by_hand: Callable[[Sequence[str], Sequence[Offer], Link], Plan] | None = None,
    ) -> None:
        self._cluster, self._make_plan, self._load, self._terms = cluster, plan, load, terms
        self._by_hand = by_hand
        self.recovery = Recovery(terms.retries)
        self._capacities: dict[bytes, int] = {}  # where a board has less than it said
        self._shrunk: set[bytes] = set()  # and is yet to be asked how much
        self._said_free: dict[bytes, int] = {}  # after a memory error
        self._believed: set[bytes] = set()  # once
        self._held: dict[bytes, set[int]] = {}  # stages on each board's flash
        self._boards = boards  # those of the plan, and its spares
        self._found = boards  # by the latest search, which may have reached them through other ports
        self._expected = len(boards)
        self._considered = {board.mac for board in boards} | cluster.unavailable
        self.plan = self._plan(boards, link, is_first=True)
        self._stale = False
        cluster.on_status = lambda: cluster.observer.statistics(self.tally())

    def start(self, adapter: Adapter | None) -> Mode:
        again, self._stale = self._stale, True
        with self._cluster.observer.interlude() if again else contextlib.nullcontext():
            if again:
                self._regroup()
            self._give_back_spares()
            mode = self._load(self._boards, self.plan, adapter)
        for shard in self.plan.shards:
            self._held.setdefault(self._boards[shard.board].mac, set()).update(shard.stages)
        self._choose_scout()
        return mode

    def worked(self, is_new: bool) -> None:
        self.recovery.moving(self._cluster.now)
        if is_new:
            self.recovery.advanced()

    def recover(self, failure: Failure) -> None:
        """Raises if the policy gives up."""
        cluster, noticed_at = self._cluster, self._cluster.now
        at_fault = [board for board in self._found if board.mac in failure.macs]
        if failure.kind != Kind.DEVICE or not self._terms.retries:
            failure = restarts.explain(cluster, at_fault or cluster.boards, failure)
        decision = self.recovery.decide(failure, noticed_at)
        if decision.action == Action.GIVE_UP:
            tried = f"\nGave up after {self._terms.retries} recoveries in a row." * bool(self._terms.retries)
            raise RunError(f"{failure}{tried}") from failure
        cluster.observer.note(f"{failure}\nRecovering: {decision.action}.")
        cluster.boards = []
        cluster.next_plan()
        pause_ms = decision.pause_ms
        for board in at_fault:
            if decision.action == Action.RESET and not board.gateway.at_repl:
                cluster.ask(board, "restart")
                pause_ms = max(pause_ms, _RESET_MS)
            elif decision.action == Action.SHRINK:
                self._shrink(board)
        gone = self.recovery.left_out.union(failure.macs if failure.kind == Kind.DEVICE else ())
        self._expected = sum(board.mac not in gone for board in self._boards)
        cluster.pause(pause_ms)

    def should_regroup(self, tokens_left: int) -> bool:
        """True if boards that have appeared since the plan would save more time than they cost."""
        cluster = self._cluster
        new = cluster.heard_through.keys() - self._considered - self.recovery.left_out
        if not new or not self._terms.retries or self.plan.by_hand:
            return False
        self._considered.update(new)
        network = self._boards[0].about["installed"]["network"]
        boards = self._boards + [
            board
            for board in discovery.describe(cluster, new)
            if not discovery.unfit(board) and board.about["installed"]["network"] == network
        ]
        if len(boards) == len(self._boards):
            return False
        self._expected = len(boards)
        if not boards[0].has_radio:  # only a survey tells where it is on the wires
            return True
        better = self._plan(boards, Radio([b.profile for b in boards], self._terms.fast_radio))
        before, after = self.plan.estimate.tokens_per_s, better.estimate.tokens_per_s
        cost_s = better.summary()["estimate"]["upload_s"] + _REGROUPING_S
        pays = after >= _WORTH_JOINING * before and tokens_left * (1 / before - 1 / after) >= cost_s
        if not (pays or better.by_hand):
            return False
        cluster.observer.note(f"{', '.join(board.name for board in boards[len(self._boards) :])} can join.")
        return True

    def tally(self) -> dict[str, Any]:
        links = self._cluster.statistics.links(self._cluster.gateways)
        return {"recoveries": self.recovery.attempted, "recovery": self.recovery.summary(), "links": links}

    def _give_back_spares(self) -> None:
        """On wires a spare passes frames on, at a rate that is the whole cluster's."""
        working = {shard.board for shard in self.plan.shards}
        for index, board in enumerate(self._boards):
            if index not in working and board.has_radio and not board.on_usb:
                self._cluster.give_back(board)

    def _choose_scout(self) -> None:
        """A scout passes on heartbeats of other plans than its own. A spare has none, as a newcomer has."""
        working = [self._boards[shard.board] for shard in self.plan.shards]
        for gateway in self._cluster.gateways.values():
            gateway.scouting = gateway is working[-1].gateway

    def _shrink(self, board: Board) -> None:
        for shard in self.plan.shards:
            if self._boards[shard.board] is board:
                self._capacities[board.mac] = int(_SHRINK * shard.heap_bytes)
                self._shrunk.add(board.mac)

    def _regroup(self) -> None:
        cluster, terms = self._cluster, self._terms
        deadline = None
        while True:
            cluster.observer.phase("Finding the boards again")
            self._found = []  # a search forgets every connection
            self._found = found = find_again(cluster, self._boards, self._expected, self.recovery.left_out)
            self._considered = {board.mac for board in found} | cluster.unavailable
            serving = [board for board in found if board.mac not in self.recovery.left_out]
            missing = self._settle(serving)
            if missing and serving != found and not found[0].has_radio:
                missing = self._settle(found) and missing  # one that is left out still passes frames on
            if not missing:
                if self._by_hand and not self.plan.by_hand:
                    cluster.observer.note(
                        "A board of --split is missing or short of memory, so the planner places the stages "
                        "for now. The result is the same."
                    )
                cluster.observer.replanned(self.plan.summary())
                return
            if deadline is None:
                deadline = cluster.now + 1000 * terms.wait_s
                cluster.observer.note(
                    f"{missing}\nWaiting {terms.wait_s:g} s for boards to return or be added."
                )
            if cluster.now >= deadline:
                raise RunError(missing)
            # One that is heard and never answers must not end the next search early.
            self._expected = len(cluster.heard_through.keys() - self.recovery.left_out) + 1
            cluster.pause(_LOOK_AGAIN_MS)

    def _settle(self, found: list[Board]) -> str | None:
        """Plans for the first side that can hold the model, or says what the largest lacks."""
        missing = None
        for boards, link in sides(self._cluster, found, self._terms.baud, self._terms.fast_radio):
            self._measure_shrunk(boards)
            try:
                self._boards, self.plan = boards, self._plan_or_believe(boards, link)
                return None
            except UserError as refusal:
                missing = missing or self._missing(boards, str(refusal))
        return missing or self._missing([], "No board answers.")

    def _missing(self, present: Sequence[Board], refusal: str) -> str:
        gone = sorted({board.name for board in self._boards} - {board.name for board in present})
        return f"The run cannot go on{' without ' + ', '.join(gone) if gone else ''}: {refusal}"

    def _measure_shrunk(self, boards: Sequence[Board]) -> None:
        for board in boards:
            if board.mac in self._shrunk:
                calls = [self._cluster.ask(board, name) for name in ("release", "statistics")]
                free = self._cluster.answers(calls)[1]["free"]
                self._said_free[board.mac] = max(free, 0)
                self._capacities[board.mac] = min(self._capacities[board.mac], self._said_free[board.mac])
                self._shrunk.remove(board.mac)

    def _plan_or_believe(self, boards: Sequence[Board], link: Link) -> Plan:
        """One failed allocation must not end a run: if nothing else fits, boards are taken at their word."""
        cautious = self._capacities
        try:
            return self._plan(boards, link)
        except UserError:
            doubted = (self._said_free.keys() & {board.mac for board in boards}) - self._believed
            if not doubted:
                raise
        self._capacities = cautious | {mac: self._said_free[mac] for mac in doubted}
        try:
            plan = self._plan(boards, link)
        except UserError:
            self._capacities = cautious
            raise
        self._believed |= doubted
        return plan

    def _offers(self, boards: Sequence[Board]) -> list[Offer]:
        offers = _evened(measurements.offers(boards, measurements.of_boards(boards)))
        offers = [_less_neighbours(offer, board, boards) for board, offer in zip(boards, offers, strict=True)]
        limits = self._capacities | dict.fromkeys(self.recovery.left_out, 0)
        return [
            dataclasses.replace(offer, capacity=min(offer.capacity, limits.get(board.mac, offer.capacity)))
            for board, offer in zip(boards, offers, strict=True)
        ]

    def _plan(self, boards: Sequence[Board], link: Link, is_first: bool = False) -> Plan:
        offers, macs = self._offers(boards), tuple(board.key for board in boards)
        lossy = measurements.with_losses(link, boards, measurements.of_boards(boards))
        if self._by_hand:
            with contextlib.nullcontext() if is_first else contextlib.suppress(UserError):
                return dataclasses.replace(self._by_hand(macs, offers, lossy), macs=macs)
        plan = dataclasses.replace(self._make_plan(offers, lossy), macs=macs)
        held = [self._held.get(board.mac, set()) for board in boards]
        return plan if link.ordered else _with_least_upload(plan, offers, held)


def _evened(offers: Sequence[Offer]) -> list[Offer]:
    """Boards of one kind differ a little from boot to boot. That must not move stages, and their weights."""

    def least_like(offer: Offer) -> int:
        kind = (other.capacity for other in offers if other.profile is offer.profile)
        return min(capacity for capacity in kind if capacity > offer.capacity - _CAPACITY_NOISE)

    return [dataclasses.replace(offer, capacity=least_like(offer)) for offer in offers]


def _less_neighbours(offer: Offer, board: Board, boards: Sequence[Board]) -> Offer:
    """A board states its capacity before it has heard the others."""
    relays = board.on_usb and any(other.gateway is board.gateway for other in boards if other is not board)
    taken = max(len(boards) - _NEIGHBOURS_PLANNED_FOR, 0) * _BYTES_A_NEIGHBOUR * (2 if relays else 1)
    return dataclasses.replace(offer, capacity=max(offer.capacity - taken, 0))


def _with_least_upload(plan: Plan, offers: Sequence[Offer], held: Sequence[set[int]]) -> Plan:
    """Boards of one kind change places, so that most keep the stages that they have."""
    places = {shard.board: shard for shard in plan.shards}

    def kept(board: int, place: int) -> float:
        if place not in places:
            return 0
        shard, offer = places[place], offers[board]
        alike = (offer.profile, offer.slowness) == (shard.offer.profile, shard.offer.slowness)
        return (
            len(held[board].intersection(shard.stages))
            if alike and offer.holds(shard.heap_bytes, shard.file_bytes)
            else -1e9
        )

    at = list(range(len(offers)))  # the board in each place
    swapped = True
    while swapped:
        swapped = False
        for one, other in itertools.combinations(range(len(at)), 2):
            if kept(at[one], other) + kept(at[other], one) > kept(at[one], one) + kept(at[other], other):
                at[one], at[other] = at[other], at[one]
                swapped = True
    shards = (
        dataclasses.replace(shard, board=at[shard.board], offer=offers[at[shard.board]])
        for shard in plan.shards
    )
    return dataclasses.replace(plan, shards=tuple(shards))
