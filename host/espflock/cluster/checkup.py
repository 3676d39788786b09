"""Has boards time their kernels and probe their links. The boards do the measuring."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster import speeds
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.models.footprint import Work
from espflock.models.kernel_costs import Call, instructions
from flockcore import frames
from flockcore.messages import HEARTBEAT_MS
from flockcore.wire import IDLE_BAUD

_ROWS, _COLUMNS = 32, 64  # one piece of a matrix
_PRODUCTS = 64
_PROBE_BYTES = 138  # a message with a vector of 64 numbers
_PROBES_IN_ALL = 1500
_PROBES_A_LINK = (10, 100)  # the least and the most
_CALLS_A_LINK = 5  # each ends after 0.4 s, so a dead link is not probed for long
_TIMEOUT_MS = 30  # beyond the time on a wire


@dataclass(frozen=True)
class Kernels:
    failed: list[str]
    macs_per_s: float
    slowness: float | None  # the time taken, over the estimate. None unless a chip took it.


@dataclass(frozen=True)
class Probed:
    sender: Board
    hearer: Board
    sent: int
    arrived: int
    round_trip_ms: float | None  # the median; None if no answer came back

    @property
    def loss(self) -> float:
        return 1 - self.arrived / self.sent


def at_work(cluster: Cluster, boards: Sequence[Board]) -> bool:
    """For another program. A run that has just ended still shows in the next heartbeats."""
    deadline = cluster.now + 4 * HEARTBEAT_MS
    while any(cluster.membership.latest[board.mac].load for board in boards):
        if cluster.now > deadline:
            return True
        cluster.pump()
    return False


def time_kernels(cluster: Cluster, board: Board) -> Kernels:
    failed, microseconds = cluster.answers([cluster.ask(board, "kernels", _ROWS, _COLUMNS, _PRODUCTS)])[0]
    board.about["failed_kernels"] = failed
    seconds = max(microseconds, 1) / 1e6 / _PRODUCTS
    counted = instructions(Call("product", _COLUMNS, _ROWS), board.profile.architecture, board.about["tier"])
    # So small a matrix stays in the cache, also on a board with PSRAM.
    estimate = speeds.compute_seconds(Work(round(counted), calls=1, weight_bytes=0), board.profile)
    return Kernels(failed, _ROWS * _COLUMNS / seconds, seconds / estimate if board.is_hardware else None)


def probe_links(
    cluster: Cluster, boards: Sequence[Board], pairs: Sequence[tuple[Board, Board]]
) -> Iterator[Probed]:
    """One link at a time, since the air is shared. Each hearer counts what arrives."""
    least, most = _PROBES_A_LINK
    count = min(max(_PROBES_IN_ALL // max(len(pairs), 1), least), most)
    timeout_ms = _timeout_ms(boards)
    cluster.observer.phase("Probing links", len(pairs), "links")
    for sender in boards:
        hearers = [hearer for source, hearer in pairs if source is sender]
        before = _strays(cluster, hearers)
        times = [_probe(cluster, sender, hearer, count, timeout_ms) for hearer in hearers]
        for hearer, trips, start, end in zip(hearers, times, before, _strays(cluster, hearers), strict=True):
            answered = [trip / 1000 for trip in trips if trip is not None]
            median = statistics.median(answered) if answered else None
            yield Probed(sender, hearer, len(trips), min(end - start, len(trips)), median)


def _timeout_ms(boards: Sequence[Board]) -> int:
    installed = boards[0].about["installed"]
    if installed["link"] != "uart":
        return _TIMEOUT_MS
    # On a one-way ring, the answer goes all the way round.
    bits = speeds.BITS_A_BYTE * (frames.MAX_FRAME + 2 * frames.HEADER * len(boards))
    return _TIMEOUT_MS + 2 * len(boards) + int(1000 * bits / min(installed["baud"], IDLE_BAUD))


def _probe(cluster: Cluster, sender: Board, hearer: Board, count: int, timeout_ms: int) -> list[int | None]:
    trips: list[int | None] = []
    for _ in range(_CALLS_A_LINK):
        if len(trips) < count:
            call = ("probe", hearer.address, count - len(trips), _PROBE_BYTES, timeout_ms)
            trips += cluster.answers([cluster.ask(sender, *call)])[0]
    cluster.observer.advance(1)
    return trips


def _strays(cluster: Cluster, boards: Sequence[Board]) -> list[int]:
    return [
        each["strays"] for each in cluster.answers([cluster.ask(board, "statistics") for board in boards])
    ]
