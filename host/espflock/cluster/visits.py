"""Using boards for a while without changing them: at their REPLs, and with uploads that evict nothing."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Failure
from espflock.errors import RunError, UserError

Result = TypeVar("Result")


def confine(cluster: Cluster, boards: Sequence[Board]) -> None:
    """From now on no recovery recruits other boards, and no upload evicts a file that a board first had.

    Each of `boards` is on USB. The other ports are closed for good.
    """
    macs = {board.mac for board in boards}
    cluster.only, cluster.boards, cluster.kept_files = [board.key for board in boards], [], {}
    others = [console for console, gateway in cluster.gateways.items() if gateway.mac not in macs]
    for console in others:
        console.close()
    cluster.pump()  # what they have read
    for console in others:
        del cluster.gateways[console]
    for mac in cluster.heard_through.keys() - macs:
        del cluster.heard_through[mac]
    find_ports, closed = cluster.find_ports, {console.port for console in others}
    cluster.find_ports = lambda: [port for port in find_ports() if port not in closed]


def lend_ports(
    cluster: Cluster, boards: Sequence[Board], work: Callable[[bytes, str], Result]
) -> dict[bytes, Result | UserError | RunError]:
    """Calls `work` with each board's MAC and port, all at once. Ctrl-C waits for those calls to end."""

    def attempt(board: Board) -> Result | UserError | RunError:
        board.gateway.console.close()
        try:
            return work(board.mac, board.gateway.console.port)
        except (UserError, RunError) as error:
            return error

    cluster.boards = []
    cluster.next_plan()
    try:
        for board in boards:
            board.gateway.lost = "lent"
        with ThreadPoolExecutor(len(boards)) as pool:
            return dict(zip((board.mac for board in boards), pool.map(attempt, boards), strict=True))
    finally:
        cluster.pump()  # heartbeats from before would pass for those of a board that is back
        for board in boards:
            with contextlib.suppress(UserError):  # a search opens it once it is back
                board.gateway.console.open()
                board.gateway.lost, board.gateway.at_repl = None, False


def meet_again(cluster: Cluster, boards: Sequence[Board], wait_s: float) -> list[Board]:
    """Those of `boards` that answer on their own ports within `wait_s`, or in the first search."""
    macs = {board.mac for board in boards}
    deadline = cluster.now + 1000 * wait_s
    while True:
        found = []
        with contextlib.suppress(Failure):
            found = discovery.discover_again(cluster, boards, len(macs))
        found = [board for board in found if board.mac in macs and board.on_usb]
        if len(found) == len(macs) or cluster.now > deadline:
            return found
