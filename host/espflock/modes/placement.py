"""Keeping a plan of stages on boards that come and go."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from espflock.cluster import discovery, measurements
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link, Radio
from espflock.cluster.measurements import Measurement
from espflock.cluster.planner import Offer
from espflock.cluster.supervisor import Supervisor, explained
from espflock.cluster.where import Where
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.modes import choice, hand_split
from espflock.modes.interface import Job, Mode
from espflock.modes.pipeline_plan import Plan, plan_by_hand
from espflock.modes.staying import Earlier

_SHRINK = 0.9  # of the shard that did not fit, whatever the board says is free
_CAPACITY_NOISE = 1000
_BYTES_A_NEIGHBOUR = 150  # to remember it; a relay, which also sends to it, needs twice that
_NEIGHBOURS_PLANNED_FOR = 8  # within a shard's working memory
_REGROUPING_S = 5  # beside the upload
_ANSWER_MS = 3000
_WORTH_JOINING = 1.05  # in rate


class PlanSupervisor(Supervisor):
    """`choose` raises UserError when the model does not fit.

    The first refusal of a split by hand is final. Later, `choose` stands in for it.
    """

    _adapter: Adapter | None = None  # to load
    _mode: Mode  # once it is settled

    def __init__(
        self,
        cluster: Cluster,
        boards: list[Board],
        link: Link,
        where: Where,
        job: Job,
        choose: Callable[[Sequence[Offer], Link], Plan],
    ) -> None:
        super().__init__(cluster, boards, where)
        self._job, self._choose = job, choose
        split, macs = where.hand_split, [board.key for board in boards]
        self._by_hand = hand_split.place(split, job.model, macs) if split else None
        self._capacities: dict[bytes, int] = {}  # where a board has less than it said
        self._shrunk: set[bytes] = set()  # and is yet to be asked how much
        self._said_free: dict[bytes, int] = {}  # after a memory error
        self._believed: set[bytes] = set()  # once
        self._first_macs = set(macs)
        self._earlier = Earlier(job.model.sha256, macs, lasting=where.sim is None)
        self._ask_what_stayed([board for board in boards if board.key in self._earlier.boards])
        self.plan = self._plan(boards, link, is_first=True)

    def _ask_what_stayed(self, boards: list[Board]) -> None:
        cluster = self.cluster
        with explained(cluster, boards):
            cluster.answers_within([cluster.ask(board, "release") for board in boards], _ANSWER_MS)
            stored = cluster.answers_within([cluster.ask(board, "inventory") for board in boards], _ANSWER_MS)
        for board in boards:
            self._earlier.confirm(board.key, stored.get(board, {}))

    def place(self, boards: list[Board], link: Link) -> None:
        self._measure_shrunk(boards)
        self.plan = self._plan_or_believe(boards, link)
        if self._by_hand and not self.plan.by_hand:
            self.cluster.observer.note(
                "A board of --split is missing or short of memory, so the planner places the stages "
                "for now. The result is the same."
            )
        self.cluster.observer.replanned(self.plan.summary())

    def load(self) -> None:
        working = [self.boards[shard.board] for shard in self.plan.shards]
        for board in self.boards:
            # On wires a spare passes frames on, at a rate that is the whole cluster's.
            if board not in working and board.has_radio and not board.on_usb:
                self.cluster.give_back(board)
        load, model = choice.module_of(self.plan.mode).load, self._job.model
        usual = self.cluster.on_upload
        self.cluster.on_upload = lambda files: self._earlier.note(self.plan, files)
        try:
            self._mode = load(
                self.cluster, self.boards, self.plan, model, self._adapter, self.where.fast_radio
            )
        finally:
            self.cluster.on_upload = usual
        # A scout passes on heartbeats of other plans than its own. A spare has none, as a newcomer has.
        for gateway in self.cluster.gateways.values():
            gateway.scouting = gateway is working[-1].gateway

    def shrink(self, boards: list[Board]) -> None:
        for shard in self.plan.shards:
            if (board := self.boards[shard.board]) in boards:
                self._capacities[board.mac] = int(_SHRINK * shard.heap_bytes)
                self._shrunk.add(board.mac)

    def _should_regroup(self, tokens_left: int) -> bool:
        """True if boards that have appeared since the plan would save more time than they cost."""
        cluster, new = self.cluster, self.newcomers()
        if not new or self.plan.by_hand:
            return False
        self.considered.update(new)
        boards = self.boards + self.fit(discovery.describe(cluster, new))
        if len(boards) == len(self.boards):
            return False
        self.expected = len(boards)
        if not boards[0].has_radio:  # only a survey tells where it is on the wires
            return True
        better = self._plan(boards, Radio([b.profile for b in boards], self.where.fast_radio))
        before, after = self.plan.estimate.tokens_per_s, better.estimate.tokens_per_s
        cost_s = better.summary()["estimate"]["upload_s"] + _REGROUPING_S
        pays = after >= _WORTH_JOINING * before and tokens_left * (1 / before - 1 / after) >= cost_s
        if not (pays or better.by_hand):
            return False
        cluster.observer.note(f"{', '.join(board.name for board in boards[len(self.boards) :])} can join.")
        return True

    def _measure_shrunk(self, boards: Sequence[Board]) -> None:
        for board in boards:
            if board.mac in self._shrunk:
                calls = [self.cluster.ask(board, name) for name in ("release", "statistics")]
                free = self.cluster.answers(calls)[1]["free"]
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

    def _offers(self, boards: Sequence[Board], measured: Mapping[str, Measurement]) -> list[Offer]:
        offers, usable = measurements.offers(boards, measured), []
        limits = self._capacities | dict.fromkeys(self.recovery.left_out, 0)
        for board, offer in zip(boards, offers, strict=True):
            capacity = max(_evened_capacity(offer, offers) - _bytes_for_neighbours(board, boards), 0)
            usable.append(dataclasses.replace(offer, capacity=min(capacity, limits.get(board.mac, capacity))))
        return usable

    def _plan(self, boards: Sequence[Board], link: Link, is_first: bool = False) -> Plan:
        measured, macs = measurements.of_boards(boards), tuple(board.key for board in boards)
        offers, lossy = self._offers(boards, measured), measurements.with_losses(link, boards, measured)
        if self._by_hand:
            with contextlib.nullcontext() if is_first else contextlib.suppress(UserError):
                return dataclasses.replace(
                    plan_by_hand(self._job, self._by_hand, macs, offers, lossy), macs=macs
                )
        plan = dataclasses.replace(self._choose(offers, lossy), macs=macs)
        plan = plan if link.ordered else self._earlier.with_least_upload(plan, dict(enumerate(offers)))
        # A board that has joined is there to take stages from the others.
        may_stay = plan.mode == "pipeline" and not self._job.every_board and set(macs) <= self._first_macs
        if may_stay and (before := self._earlier.placement(macs, len(self._job.model.stages))):
            with contextlib.suppress(UserError):
                staying = plan_by_hand(self._job, before.split, macs, offers, lossy, before.bounds)
                staying = dataclasses.replace(staying, macs=macs, by_hand=False)
                if self._earlier.is_worth_staying(staying, plan, not all(board.on_usb for board in boards)):
                    return staying
        return plan


def _evened_capacity(offer: Offer, offers: Sequence[Offer]) -> int:
    """Boards of one kind differ a little from boot to boot. That must not move stages, and their weights."""
    kind = (other.capacity for other in offers if other.profile is offer.profile)
    return min(capacity for capacity in kind if capacity > offer.capacity - _CAPACITY_NOISE)


def _bytes_for_neighbours(board: Board, boards: Sequence[Board]) -> int:
    """A board states its capacity before it has heard the others."""
    relays = board.on_usb and any(other.gateway is board.gateway for other in boards if other is not board)
    return max(len(boards) - _NEIGHBOURS_PLANNED_FOR, 0) * _BYTES_A_NEIGHBOUR * (2 if relays else 1)
