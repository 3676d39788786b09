"""Has boards probe their links and time their work. The boards do the measuring, in `flock.checkup`."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from espflock.cluster.arrangement import Hearing
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.devices import speeds
from espflock.devices.firmware import tier_of
from espflock.models.cost import Work
from espflock.models.kernel_costs import Call, instructions
from flockcore import frames
from flockcore.delivery import ACK_EVERY
from flockcore.wire import IDLE_BAUD

_PROBES_IN_ALL = 1500
_PROBES_A_LINK = (10, 100)  # the least and the most
_CALLS_A_LINK = 5  # each ends after 0.4 s, so a dead link is not probed for long
_TIMEOUT_MS = 30  # beyond the time on a wire
_MS_A_FRAME = 10  # for each further one of a burst, at the radio's slowest rate

_MESSAGE_BYTES = 138  # with a vector of 64 numbers
_ROWS, _COLUMNS = 32, 64  # one piece of a matrix, which stays in the cache
_SWEEP = (1024, 512)  # rows and columns: eight times the largest cache of an ESP32-S3
_CALLS = 64  # in a batch
_READS = 16
_LEAST = 0.01  # of the estimate; noise must not make a difference of two times negative


@dataclass(frozen=True)
class Load:
    """What a board sends before it waits for the answers."""

    frames: int
    size: int
    phase: str


LIGHT = Load(1, _MESSAGE_BYTES, "Probing links")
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


@dataclass(frozen=True)
class Timing:
    """For one instruction, call, byte of PSRAM, frame or read."""

    seconds: float
    estimated_seconds: float

    @property
    def slowness(self) -> float:
        return max(self.seconds / self.estimated_seconds, _LEAST)


@dataclass(frozen=True)
class Timings:
    by_work: dict[str, Timing]  # by the fields of `Slowness`, less what the board does not have
    macs_per_s: float
    product: Timing  # of one piece of a matrix, with its call

    @property
    def slowness(self) -> dict[str, float]:
        return {work: timing.slowness for work, timing in self.by_work.items()}


def time_board(cluster: Cluster, board: Board, neighbour: Board | None) -> Timings:
    """At each kind of work that the cost model has a constant for. `neighbour` hears the board."""
    # A paced board runs viper for the PC, and takes the time of its chip's best kernels.
    tier = board.about["tier"] if board.is_hardware else tier_of(board.profile)
    ask = functools.partial(cluster.call, board)

    def count(kernel: str, width: int, rows: int) -> float:
        return instructions(Call(kernel, width, rows), board.profile.architecture, tier)

    instruction, call, byte = (
        speeds.compute_seconds(work, board.profile) for work in (Work(1, 0, 0), Work(0, 1, 0), Work(0, 0, 1))
    )
    # The two products differ only in their instructions.
    whole, half = (
        ask("product", _ROWS, rows, _COLUMNS, _CALLS) / 1e6 / _CALLS for rows in (_ROWS, _ROWS // 2)
    )
    counted = count("product", _COLUMNS, _ROWS)
    an_instruction = max(whole - half, 0) / (counted - count("product", _COLUMNS, _ROWS // 2))
    a_call = max(ask("forward", _CALLS) / 1e6 / _CALLS - count("multiply", 1, 1) * an_instruction, 0)
    by_work = {"instructions": Timing(an_instruction, instruction), "calls": Timing(a_call, call)}

    rows, columns = _SWEEP
    if board.profile.psram and board.capacity > 2 * rows * columns:  # its PSRAM may not have started
        sweep = ask("product", rows, rows, columns, 1) / 1e6
        reading = sweep - a_call - count("product", columns, rows) * an_instruction
        by_work["psram"] = Timing(max(reading, 0) / (rows * columns), byte)

    if neighbour or board.has_radio:  # with no neighbour, a frame would leave by every wire
        sending, delivering = ask("send", (neighbour or board).address, _MESSAGE_BYTES)
        seconds = (sending + delivering / (2 * (ACK_EVERY + 1))) / 1e6
        by_work["frames"] = Timing(seconds, speeds.RADIO_FRAME_S if board.has_radio else speeds.WIRE_FRAME_S)

    size = _ROWS * _COLUMNS
    by_work["flash"] = Timing(ask("read", size, _READS) / 1e6 / _READS, speeds.flash_read_seconds(size, 1))

    product = Timing(counted * an_instruction + a_call, counted * instruction + call)
    return Timings(by_work, _ROWS * _COLUMNS / max(whole, 1e-9), product)
