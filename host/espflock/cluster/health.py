"""Which board is lost, and why. No I/O: the cluster reports what it hears, and sends the checks.

A heartbeat that came by radio may be a recording, even one with a higher boot count, from before the
board was erased. So it only raises a doubt, and the board's answer to a call settles that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from espflock.cluster.board import Board
from espflock.cluster.gateway import Gateway
from espflock.cluster.recovery import Failure, Kind
from espflock.devices.names import shown
from flockcore import membership
from flockcore.membership import Membership

DEAF_MS = 6000  # in which a board should have heard a dozen heartbeats from each other board


class Health(Membership):
    def __init__(self) -> None:
        super().__init__()
        self.heard_others_at: dict[Gateway, int] = {}
        self._restarted: set[Board] = set()
        self._answered_at: dict[Board, int] = {}

    def answered(self, board: Board, now: int) -> None:
        self._answered_at[board] = now

    def described(self, board: Board, about: dict[str, Any], now: int) -> None:
        """Takes the answer to a check."""
        if about["boots"] != board.about["boots"]:
            self._restarted.add(board)
            return
        latest = self.latest[board.mac]
        latest.boots, latest.beat = about["boots"], 0  # so that a recording hides no real heartbeat
        self.heard_at[board.mac] = now

    def in_doubt(self, board: Board, now: int) -> bool:
        other_boot = self.latest[board.mac].boots != board.about["boots"]
        return bool(other_boot) or self.state(board.mac, now) != membership.ALIVE

    def loss(self, board: Board, now: int) -> Failure | None:
        gateway, port = board.gateway, board.gateway.console.port
        assert gateway.mac
        latest, heard_at = self.latest[board.mac], self.heard_at[board.mac]
        silent = now - max(heard_at, self._answered_at.get(board, 0)) >= membership.INACTIVE_MS
        no_heartbeat = f"no heartbeat for {membership.INACTIVE_MS / 1000:g} s. Check its power and its link"
        if gateway.lost is not None:
            kind, lost, cause = Kind.LINK, gateway.mac, f"its port {port} is gone. Check the cable"
        elif gateway.at_repl:
            kind, lost, cause = Kind.COMPUTATION, gateway.mac, "its firmware stopped"
        elif board in self._restarted or (board.on_usb and latest.boots != board.about["boots"]):
            kind, lost, cause = Kind.RESTART, board.mac, "it restarted. Check its power supply"
        elif silent:
            relay_lives = self.state(gateway.mac, now) == membership.ALIVE
            kind, lost, cause = Kind.DEVICE, board.mac if relay_lives else gateway.mac, no_heartbeat
        else:
            return None
        relayed = f" Board {shown(gateway.mac)} relays for it. On USB, what it prints would be shown here."
        more = gateway.last_words() if lost == gateway.mac else relayed
        return Failure(kind, f"Lost board {shown(lost)}: {cause}.{more}", lost)

    def deaf(
        self, boards: Sequence[Board], asked_at: Mapping[Board, int], since: int, now: int
    ) -> list[bytes]:
        """The MACs of those that have passed on no heartbeat, or answered no check, from `since` on."""
        relays = dict.fromkeys(board.gateway for board in boards) if len(boards) > 1 else {}
        last_heard = {gateway.mac: self.heard_others_at.get(gateway, 0) for gateway in relays}
        last_heard |= {board.mac: at for board, at in asked_at.items() if not board.on_usb}
        return [mac for mac, at in last_heard.items() if mac and now - max(since, at) >= DEAF_MS]
