"""Has boards probe their links. The boards do the measuring."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster.arrangement import Hearing
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.timings import MESSAGE_BYTES
from espflock.devices import speeds
from flockcore import frames
from flockcore.wire import IDLE_BAUD

_PROBES_IN_ALL = 1500
_PROBES_A_LINK = (10, 100)  # the least and the most
_CALLS_A_LINK = 5  # each ends after 0.4 s, so a dead link is not probed for long
_TIMEOUT_MS = 30  # beyond the time on a wire
_MS_A_FRAME = 10  # for each further one of a burst, at the radio's slowest rate


@dataclass(frozen=True)
class Load:
    """What a board sends before it waits for the answers."""

    frames: int
    size: int
    phase: str


LIGHT = Load(1, MESSAGE_BYTES, "Probing links")
FULL = Load(8, frames.MAX_FRAME - frames.HEADER, "Loading links")  # a connection's whole window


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


def probe_links(
    cluster: Cluster, boards: Sequence[Board], hearing: Hearing, load: Load = LIGHT
) -> Iterator[Probed]:
    """One link at a time, since the air is shared. Each hearer counts what arrives."""
    least, most = _PROBES_A_LINK
    count = min(max(_PROBES_IN_ALL // max(len(hearing), 1), least), most)
    timeout_ms = _timeout_ms(boards, load)
    cluster.observer.phase(load.phase, len(hearing), "links")
    for sender in boards:
        hearers = [hearer for hearer in boards if (sender, hearer) in hearing]
        before = cluster.call_all("statistics", boards=hearers)
        times = {hearer: _probe(cluster, sender, hearer, count, load, timeout_ms) for hearer in hearers}
        after = cluster.call_all("statistics", boards=hearers)
        for hearer, trips in times.items():
            answered = [trip / 1000 for trip in trips if trip is not None]
            median = statistics.median(answered) if answered else None
            sent, arrived = len(trips) * load.frames, after[hearer]["strays"] - before[hearer]["strays"]
            yield Probed(sender, hearer, sent, min(arrived, sent), median)


def _timeout_ms(boards: Sequence[Board], load: Load) -> int:
    installed = boards[0].about["installed"]
    waiting = _TIMEOUT_MS + _MS_A_FRAME * (load.frames - 1)
    if installed["link"] != "uart":
        return waiting
    # On a one-way ring, the answer goes all the way round.
    bits = speeds.BITS_A_BYTE * (load.frames * frames.MAX_FRAME + 2 * frames.HEADER * len(boards))
    return waiting + 2 * len(boards) + int(1000 * bits / min(installed["baud"], IDLE_BAUD))


def _probe(
    cluster: Cluster, sender: Board, hearer: Board, count: int, load: Load, timeout_ms: int
) -> list[int | None]:
    bursts = -(-count // load.frames)
    trips: list[int | None] = []
    for _ in range(_CALLS_A_LINK):
        if len(trips) < bursts:
            left = bursts - len(trips)
            trips += cluster.call(sender, "probe", hearer.address, left, load.size, timeout_ms, load.frames)
    cluster.observer.advance(1)
    return trips
