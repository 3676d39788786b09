"""Keeping work on boards that come and go.

It finds out why a board restarted, and carries out what the recovery policy decides.
"""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from espflock.cluster import discovery
from espflock.cluster.arrangement import sides
from espflock.cluster.board import RESET_CURES, Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import source_of
from espflock.cluster.links import Link
from espflock.cluster.recovery import Action, Decision, Failure, Kind, Recovery
from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from flockcore import membership

_RESET_MS = 1000  # for the call to arrive
_LOOK_AGAIN_MS = 1000
BROWN_OUT_TEXT = "Brownout"  # the chip prints it, then reports a plain power-on
_PANIC_TEXT = "Guru Meditation"  # and after this, a hard reset
_PATIENCE_MS = 3000


class Supervisor(abc.ABC):
    """A mode supplies `place` and `load`, and has placed its work on the first `boards` itself.

    After `recover` or `drop`, the work goes on with `settle`.
    """

    RECOVERY_NOTE = "Recovering: {action}."

    def __init__(self, cluster: Cluster, boards: list[Board], where: Where) -> None:
        self.cluster, self.where, self.seconds = cluster, where, cluster.seconds
        self.boards = boards  # those that have the work, and its spares
        self.recovery = Recovery(where.retries)
        self.source, self.samples = source_of(boards, where.paced), cluster.statistics.samples
        self.is_settled = False
        self.expected = len(boards)  # a search ends once it has heard so many
        self.considered = {board.mac for board in boards} | cluster.unavailable  # so none is a newcomer
        self._found = boards  # by the latest search, which may have reached them through other ports
        self.has_begun = False
        self._to_reset: list[Board] = []
        self._pause_ms = 0
        cluster.statistics.sampling = where.samples
        cluster.on_status = lambda: cluster.observer.statistics(self.tally())

    @abc.abstractmethod
    def place(self, boards: list[Board], link: Link) -> None:
        """Divides the work among boards that hear one another. Raises UserError if it does not fit."""

    @abc.abstractmethod
    def load(self) -> None:
        """Puts the work on `self.boards`, as it was placed."""

    def admit(self, found: list[Board]) -> list[Board]:
        """Those of a search that may have a part."""
        return found

    def settle(self) -> None:
        """Loads the boards. After the first time, it finds them and places the work again before that."""
        again, self.has_begun, self.is_settled = self.has_begun, True, False
        with self.cluster.observer.interlude() if again else contextlib.nullcontext():
            if again:
                self._reset_and_pause()
                self._regroup()
            self.load()
        self.is_settled = True

    def newcomers(self) -> set[bytes]:
        """The MACs of boards that have appeared. With recovery off, none may join."""
        new = self.cluster.heard_through.keys() - self.considered - self.recovery.left_out
        return new if self.where.retries else set()

    def fit(self, found: list[Board]) -> list[Board]:
        """Those that could serve beside the present ones."""
        like = self.boards[0]
        return [b for b in found if not discovery.unfit(b, bool(like.deployed)) and b.network == like.network]

    def worked(self, is_new: bool = True) -> None:
        self.recovery.moving(self.cluster.now)
        if is_new:
            self.recovery.advanced()

    def recover(self, failure: Failure) -> None:
        """Raises RunError if the policy gives up."""
        cluster, noticed_at = self.cluster, self.cluster.now
        at_fault = [board for board in self._found if board.mac in failure.macs]
        if failure.kind != Kind.DEVICE or not self.where.retries:
            failure = explain(cluster, at_fault or cluster.boards, failure)
        decision = self._decide(failure, at_fault, noticed_at, self.RECOVERY_NOTE)
        self._pause_ms = decision.pause_ms
        if decision.action == Action.SHRINK:
            self.shrink(at_fault)

    def shrink(self, boards: list[Board]) -> None:  # noqa: B027
        """Those have run out of memory. A mode that can give them less does so at the next `place`."""

    def drop(self, failure: Failure) -> list[Board]:
        """Goes on without the boards at fault, and gives them. Raises the failure unless the rest can."""
        lost = [board for board in self.boards if board.mac in failure.macs]
        rest = [board for board in self.boards if board not in lost]
        relayed = any(board.gateway.mac in failure.macs for board in rest)
        if not (lost and rest and rest[0].has_radio and self.where.retries) or relayed:
            raise failure
        self._decide(failure, lost, self.cluster.now, "The round goes on without it.")
        self.boards = self._found = self.cluster.boards = rest
        return lost

    def tally(self) -> dict[str, Any]:
        links = self.cluster.statistics.links(self.cluster.gateways)
        return {"recoveries": self.recovery.attempted, "recovery": self.recovery.summary(), "links": links}

    def _decide(self, failure: Failure, at_fault: list[Board], noticed_at: int, note: str) -> Decision:
        decision, retries = self.recovery.decide(failure, noticed_at), self.where.retries
        if decision.action == Action.GIVE_UP:
            tried = f"\nGave up after {retries} recoveries in a row." if retries else ""
            raise RunError(f"{failure}{tried}") from failure
        self.cluster.observer.note(f"{failure}\n{note.format(action=decision.action)}")
        if decision.action == Action.RESET:  # a deployed board runs its owner's program, which must go on
            self._to_reset += [board for board in at_fault if not board.deployed]
        gone = self.recovery.left_out.union(failure.macs if failure.kind == Kind.DEVICE else ())
        self.expected = sum(board.mac not in gone for board in self.boards)
        self.is_settled = False
        return decision

    def _reset_and_pause(self) -> None:
        cluster = self.cluster
        resetting = [board for board in self._to_reset if not board.gateway.at_repl]
        pause_ms = max(self._pause_ms, _RESET_MS if resetting else 0)
        self._to_reset, self._pause_ms, cluster.boards = [], 0, []
        cluster.next_plan()
        for board in resetting:
            cluster.restart(board)
        cluster.pause(pause_ms)

    def _regroup(self) -> None:
        cluster, wait_s = self.cluster, self.where.wait
        deadline = None
        while missing := self._place_on_any(self._find()):
            if deadline is None:
                deadline = cluster.now + 1000 * wait_s
                cluster.observer.note(f"{missing}\nWaiting {wait_s:g} s for boards to return or be added.")
            if cluster.now >= deadline:
                raise RunError(missing)
            # One that is heard and never answers must not end the next search early.
            self.expected = len(cluster.heard_through.keys() - self.recovery.left_out) + 1
            cluster.pause(_LOOK_AGAIN_MS)

    def _find(self) -> list[Board]:
        cluster = self.cluster
        cluster.observer.phase("Finding the boards again")
        self._found = []  # a search forgets every connection
        found = self.fit(
            discovery.discover_again(cluster, self.boards, self.expected, self.recovery.left_out)
        )
        self.considered = {board.mac for board in found} | cluster.unavailable
        self._found = self.admit(found)
        return self._found

    def _place_on_any(self, found: list[Board]) -> str | None:
        """Places the work on the first side that can hold it, or says what the largest lacks."""
        groups = [[board for board in found if board.mac not in self.recovery.left_out]]
        if groups[0] != found and not found[0].has_radio:
            groups.append(found)  # one that is left out still passes frames on
        missing = None
        for group in groups:
            for boards, link in sides(self.cluster, group, self.where.baud, self.where.fast_radio):
                try:
                    self.place(boards, link)
                    self.boards, self.expected = boards, len(boards)
                    return None
                except UserError as refusal:
                    missing = missing or self._missing(boards, str(refusal))
            missing = missing or self._missing([], "No board answers.")
        return missing

    def _missing(self, present: list[Board], refusal: str) -> str:
        gone = sorted({board.name for board in self.boards} - {board.name for board in present})
        return f"The run cannot go on{' without ' + ', '.join(gone) if gone else ''}: {refusal}"


def explain(cluster: Cluster, boards: Sequence[Board], failure: Failure) -> Failure:
    """A failure that follows from a restart names its cause. A brown-out lowers that board's power."""
    cluster.next_plan()  # so that further errors of the failed work are ignored
    causes = {}
    for board, about in _ask_each(cluster, boards, "describe").items():
        if board.runs_our_firmware and not about.get("busy") and about["boots"] > board.about["boots"]:
            board.about = about
            causes[board.mac] = _cause(cluster, board)
    return Failure(Kind.RESTART, "\n".join(causes.values()), *causes) if causes else failure


@contextlib.contextmanager
def explained(cluster: Cluster, boards: Sequence[Board]) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise explain(cluster, boards, failure) from None


def _cause(cluster: Cluster, board: Board) -> str:
    about = board.about
    said = board.gateway.last_words() if board.on_usb else ""
    is_lowered = board.has_radio and not board.deployed  # a call would take a writer's board from its lead
    if about["reset"] == "power-on" and BROWN_OUT_TEXT in said:
        about["reset"] = "brown-out"
        if is_lowered and (powers := _ask_each(cluster, [board], "limit", None)):
            about |= {"power": powers[board], "cause": "brown-out"}
    elif about["reset"] == "hard" and _PANIC_TEXT in said:
        about["reset"] = "panic"
    text = f"Lost board {board.name}: it restarted ({about['reset']}). {RESET_CURES[about['reset']]}"
    if about["reset"] == "brown-out" and is_lowered:
        return f"{text} It now sends at {about['power']:g} dBm, which may be enough."
    return text + said


def _ask_each(cluster: Cluster, boards: Sequence[Board], *call: object) -> dict[Board, Any]:
    """The answers of those that still give one."""
    tickets = [
        cluster.ask(board, *call)
        for board in boards
        if board.gateway.lost is None
        and not board.gateway.at_repl
        and cluster.health.state(board.mac, cluster.now) != membership.INACTIVE
    ]
    with contextlib.suppress(Failure):
        return cluster.answers_within(tickets, _PATIENCE_MS)
    return {}
