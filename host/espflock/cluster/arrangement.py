"""How the boards that were found are linked: who hears whom, and the fastest clean rate of their wires."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link, Radio, Wires
from espflock.errors import UserError
from flockcore.frames import LONG_FRAME
from flockcore.messages import HEARTBEAT_MS
from flockcore.wire import BAUDS, IDLE_BAUD, LEASE_MS

_PATIENCE_MS = 12 * HEARTBEAT_MS
_ASK_AGAIN_MS = HEARTBEAT_MS // 2  # only heartbeats change the answers

Hearing = set[tuple[Board, Board]]  # sender, hearer

_SWITCH_MS = 100  # for a greeting to travel along the wires
_PROBE = (20, 200, 30)  # frames, bytes in each, and the milliseconds to wait for its answer
_PROBE_MS = 1500
_CLEAN = 0.1  # the share of round trips that may fail
_LOOK_MS = 4 * HEARTBEAT_MS
_DAMAGED_A_LOOK = 20  # frames, on one board


@dataclass(frozen=True)
class Survey:
    order: list[Board]  # along the wires, if they have any
    link: Link
    hearing: Hearing
    apart: list[tuple[Board, Board]]  # no frame of the first reaches the second


def arrange(
    cluster: Cluster, boards: Sequence[Board], baud: int | None, fast_radio: bool
) -> tuple[list[Board], Link]:
    """Refuses boards that are cut off."""
    found = survey(cluster, boards, baud, fast_radio)
    if found.apart:
        sender, hearer = found.apart[0]
        cure = (
            "Check GND and each wire against `espflock plan --link uart`"
            if isinstance(found.link, Wires)
            else "Move them closer together, or run `espflock doctor`"
        )
        raise UserError(f"Board {hearer.name} does not hear board {sender.name}. {cure}.")
    return found.order, found.link


def sides(
    cluster: Cluster, boards: list[Board], baud: int | None, fast_radio: bool
) -> Iterator[tuple[list[Board], Link]]:
    """After a failure: groups that hear one another, the larger side of a partition first."""
    while boards:
        side, link = _larger_side(cluster, boards, baud, fast_radio)
        yield side, link
        boards = [board for board in boards if board not in side]


def _larger_side(
    cluster: Cluster, boards: list[Board], baud: int | None, fast_radio: bool
) -> tuple[list[Board], Link]:
    while True:
        cluster.boards = boards  # so that one that fails now is noticed
        cluster.call_all("release")
        cluster.call_all("neighbours", True)  # whom it heard before the failure says nothing now
        found = survey(cluster, boards, baud, fast_radio)
        if not found.apart:
            return found.order, found.link
        apart = found.apart
        while apart:
            troubles = Counter(board for pair in apart for board in pair)
            worst = max(troubles, key=lambda board: (troubles[board], -board.capacity, board.mac))
            boards = [board for board in boards if board is not worst]
            apart = [pair for pair in apart if worst not in pair]


def survey(
    cluster: Cluster, boards: Sequence[Board], baud: int | None = None, fast_radio: bool = True
) -> Survey:
    """Waits a while for boards that are cut off: one that nobody hears is trying a lower power.

    Wires are then brought to `baud`, or to the fastest rate that they carry.
    """
    installed = boards[0].about["installed"]
    wired = installed["link"] == "uart"
    deadline = cluster.now + _PATIENCE_MS
    while True:
        hearing = _listen(cluster, boards)
        order = _along(boards, hearing) if wired else list(boards)
        pairs = [(order.index(sender), order.index(hearer)) for sender, hearer in hearing]
        wires = Wires(pairs, IDLE_BAUD)
        apart = [
            (sender, hearer)
            for source, sender in enumerate(order)
            for target, hearer in enumerate(order)
            if source != target and not (wires.path(source, target) if wired else (sender, hearer) in hearing)
        ]
        if not apart or cluster.now > deadline:
            break
        cluster.pause(_ASK_AGAIN_MS)
    long = {at for at, board in enumerate(order) if board.about.get("longest") == LONG_FRAME}
    if not wired:
        return Survey(order, Radio([board.profile for board in order], fast_radio, long), hearing, apart)
    rate = BaudRate(cluster, order, hearing)
    if baud:
        rate.use(baud)
    elif not apart:
        rate.find(highest=installed["baud"])
    return Survey(order, Wires(pairs, rate.baud, long), hearing, apart)


def _listen(cluster: Cluster, boards: Sequence[Board]) -> Hearing:
    by_address = {board.address: board for board in boards}
    return {
        (by_address[address], board)
        for board, addresses in cluster.call_all("neighbours", boards=boards).items()
        for address in addresses
        if address in by_address
    }


def _along(boards: Sequence[Board], hearing: Hearing) -> list[Board]:
    """From an end, if the wires form a line."""
    order = [min(boards, key=lambda board: sum(hearer is board for _, hearer in hearing))]
    while rest := [board for board in boards if board not in order]:
        order.append(next((board for board in rest if (order[-1], board) in hearing), rest[0]))
    return order


class BaudRate:
    """The fastest that every wire carries cleanly."""

    def __init__(self, cluster: Cluster, boards: Sequence[Board], wires: Hearing) -> None:
        self._cluster, self._boards, self._wires = cluster, boards, wires
        self.baud = IDLE_BAUD

    def use(self, baud: int) -> None:
        self._ask_for(baud)
        self._cluster.pause(_SWITCH_MS)

    def find(self, highest: int) -> None:
        """After that, the rate steps down whenever many frames arrive damaged."""
        if not self._wires or highest <= IDLE_BAUD:
            self.use(highest)
            return
        allowed, idle_loss = _CLEAN, None
        for baud in (highest, *(rung for rung in BAUDS if rung < highest)):
            self.use(baud)
            loss = 0 if baud == IDLE_BAUD else self._worst_loss()
            if loss > allowed:
                self._ask_for(0)  # a greeting might not cross the wires now, so the rate must lapse
                self._cluster.pause(LEASE_MS + 2 * HEARTBEAT_MS)
                if idle_loss is None:  # errors that the idle rate has too are no reason to go slowly
                    idle_loss = self._worst_loss()
                    allowed += min(2 * idle_loss, 0.7)
            if loss <= allowed:
                self.use(baud)
                break
        if not idle_loss:
            self._damaged, self._looked_at = self._damage(), self._cluster.now
            self._cluster.watcher = self._look

    def _ask_for(self, baud: int) -> None:
        self.baud = baud
        for gateway in self._cluster.gateways.values():
            gateway.ask_for(baud)

    def _worst_loss(self) -> float:
        worst = 0.0
        for sender, hearer in self._wires:
            ticket = self._cluster.ask(sender, "probe", hearer.address, *_PROBE)
            trips = self._cluster.answers_within([ticket], _PROBE_MS).get(sender, [None])
            worst = max(worst, trips.count(None) / len(trips))
            if worst == 1:
                break
        return worst

    def _damage(self) -> list[int]:
        return [self._cluster.health.latest[board.mac].damaged for board in self._boards]

    def _look(self) -> None:
        if self._cluster.now - self._looked_at < _LOOK_MS:
            return
        before, self._damaged, self._looked_at = self._damaged, self._damage(), self._cluster.now
        worst = max(now - then for then, now in zip(before, self._damaged, strict=True))
        if worst >= _DAMAGED_A_LOOK and self.baud > IDLE_BAUD:
            self._ask_for(next(rung for rung in BAUDS if rung < self.baud))
            self._cluster.observer.note(f"The wires damage frames, so they slow down to {self.baud:,} baud.")
