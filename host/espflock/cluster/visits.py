"""Using boards for a while without changing them: at their REPLs, and with uploads that evict nothing."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from espflock.cluster import discovery
from espflock.cluster.arrivals import PacedWait
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Failure
from espflock.errors import RunError, UserError
from espflock.progress import Observer

Result = TypeVar("Result")


class KeepingCluster(Cluster):
    """Keeps what is not under test out of sight: other boards, and the files that a board first had.

    So no recovery recruits those boards, and no upload evicts those files.
    """

    def __init__(self, ports: Sequence[str], observer: Observer, paced_wait: PacedWait | None = None) -> None:
        super().__init__(ports, observer, paced_wait)
        self._inventories: dict[int, bytes] = {}  # each ticket's MAC
        self._kept: dict[bytes, set[str]] = {}

    def confine_to(self, boards: Sequence[Board]) -> None:
        """Closes the other ports for good. Each of `boards` is on USB."""
        macs = {board.mac for board in boards}
        self.only, self.boards = [board.key for board in boards], []
        others = [console for console, gateway in self.gateways.items() if gateway.mac not in macs]
        for console in others:
            console.close()
        self.pump()  # what they have read
        for console in others:
            del self.gateways[console]
        for mac in self.heard_through.keys() - macs:
            del self.heard_through[mac]
        find_ports, closed = self.find_ports, {console.port for console in others}
        self.find_ports = lambda: [port for port in find_ports() if port not in closed]

    def ask(self, board: Board, *call: object) -> int:
        ticket = super().ask(board, *call)
        if call[0] == "inventory":
            self._inventories[ticket] = board.mac
        return ticket

    def answers(self, tickets: Sequence[int], grace_ms: int = 0) -> list[Any]:
        answers = super().answers(tickets, grace_ms)
        for ticket, answer in zip(tickets, answers, strict=True):
            if mac := self._inventories.pop(ticket, None):
                kept = self._kept.setdefault(mac, set(answer))
                for key in kept:
                    answer.pop(key, None)
        return answers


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
