"""After a failure: which boards are there now, and which of them hear one another."""

from collections import Counter
from collections.abc import Collection, Iterator

from espflock.cluster import discovery
from espflock.cluster.arrangement import survey
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link
from flockcore.messages import HEARTBEAT_MS
from flockcore.wire import LEASE_MS


def find_again(
    cluster: Cluster, before: Collection[Board], expected: int, left_out: Collection[bytes]
) -> list[Board]:
    """Listening ends early once `expected` are heard that are not left out. `before` served last."""
    first = next(iter(before))
    installed = first.about["installed"]
    cluster.start_afresh()
    if installed["link"] == "uart":  # a board that has restarted listens at the idle rate
        cluster.pause(LEASE_MS + 2 * HEARTBEAT_MS)
    return [
        board
        for board in discovery.discover_again(cluster, expected, left_out)
        if not discovery.unfit(board, bool(first.deployed))
        and board.about["installed"]["network"] == installed["network"]
    ]


def sides(
    cluster: Cluster, boards: list[Board], baud: int | None, fast_radio: bool
) -> Iterator[tuple[list[Board], Link]]:
    """Groups that hear one another, the larger side of a partition first."""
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
