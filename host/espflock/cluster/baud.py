"""The fastest baud rate that every wire carries cleanly."""

from collections.abc import Collection, Sequence

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from flockcore.messages import HEARTBEAT_MS
from flockcore.wire import IDLE_BAUD, LEASE_MS

_RUNGS = (2_000_000, 921_600, 460_800, IDLE_BAUD)
_SWITCH_MS = 100  # for a greeting to travel along the wires
_PROBE = (20, 200, 30)  # frames, bytes in each, and the milliseconds to wait for its answer
_PROBE_MS = 1500
_CLEAN = 0.1  # the share of round trips that may fail
_LOOK_MS = 4 * HEARTBEAT_MS
_DAMAGED_A_LOOK = 20  # frames, on one board


class BaudRate:
    """`wires` holds each wire's sender and hearer."""

    def __init__(
        self, cluster: Cluster, boards: Sequence[Board], wires: Collection[tuple[Board, Board]]
    ) -> None:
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
        for baud in (highest, *(rung for rung in _RUNGS if rung < highest)):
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
            self._ask_for(next(rung for rung in _RUNGS if rung < self.baud))
            self._cluster.observer.note(f"The wires damage frames, so they slow down to {self.baud:,} baud.")
