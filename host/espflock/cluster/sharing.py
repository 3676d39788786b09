"""Keeping out of the way of other hosts whose boards are within reach."""

from collections.abc import Sequence

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.devices import leases


def outwait_dead_hosts(cluster: Cluster, boards: Sequence[Board]) -> bool:
    """Until each busy board's lease has run out, or shows that it is renewed. False if none is busy."""
    if not (busy := [board for board in boards if board.busy and _is_allowed(cluster, board)]):
        return False
    cluster.observer.phase("Asking whether another run still uses its boards")
    started, heard = cluster.now, cluster.membership
    while busy and not leases.is_settled(1, cluster.now - started):
        cluster.pump()
        busy = [
            board
            for board in busy
            if not leases.is_settled(heard.latest[board.mac].lease, heard.heard_at[board.mac] - started)
        ]
    return True


def keep_clear(cluster: Cluster, boards: Sequence[Board]) -> list[Board]:
    """Those that --only allows. None is then reached through a busy board, or else has an `obstacle`."""
    on_usb = [board for board in boards if board.on_usb]
    for board in on_usb:
        board.gateway.busy = board.busy
    relays = {board.gateway: board for board in on_usb}
    for board in boards:
        peers = [other for other in boards if other.network == board.network]
        if board.link == "uart" and any(peer.busy for peer in peers):
            board.obstacle = f"another run uses its wires. {leases.CURE}"
        elif board.gateway.busy and not board.on_usb:
            if free := next((peer for peer in peers if peer.on_usb and not peer.busy), None):
                board.gateway = cluster.heard_through[board.mac] = free.gateway
            elif relay := relays.get(board.gateway):
                board.obstacle = (
                    f"it is reached only through board {relay.name}, which is busy. "
                    "Give --port the port of a free board"
                )
    cluster.unavailable = {
        board.mac for board in boards if board.busy or board.obstacle or not _is_allowed(cluster, board)
    }
    return [board for board in boards if _is_allowed(cluster, board)]


def _is_allowed(cluster: Cluster, board: Board) -> bool:
    return not cluster.only or board.key in cluster.only
