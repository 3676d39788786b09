"""Has a board time each kind of work that the cost model has a constant for."""

import functools
import math
from dataclasses import dataclass

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.devices import speeds
from espflock.devices.firmware import tier_of
from espflock.models.cost import Work
from espflock.models.kernel_costs import Call, instructions
from flockcore.delivery import ACK_EVERY

MESSAGE_BYTES = 138  # with a vector of 64 numbers
_ROWS, _COLUMNS = 32, 64  # one piece of a matrix, which stays in the cache
_SWEEP = (1024, 512)  # rows and columns: eight times the largest cache of an ESP32-S3
_CALLS = 64  # in a batch
_READS = 16
_LEAST = 0.01  # of the estimate; noise must not make a difference of two times negative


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


def of_board(cluster: Cluster, board: Board, neighbour: Board | None) -> Timings:
    """`neighbour` hears the board."""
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
        sending, delivering = ask("send", (neighbour or board).address, MESSAGE_BYTES)
        seconds = (sending + delivering / (2 * (ACK_EVERY + 1))) / 1e6
        by_work["frames"] = Timing(seconds, speeds.RADIO_FRAME_S if board.has_radio else speeds.WIRE_FRAME_S)

    microseconds, size = ask("read", _READS)
    a_read = microseconds / 1e6 / _READS / math.ceil(size / speeds.FLASH_READ_BYTES)
    by_work["flash"] = Timing(a_read, speeds.flash_read_seconds(speeds.FLASH_READ_BYTES))

    product = Timing(counted * an_instruction + a_call, counted * instruction + call)
    return Timings(by_work, _ROWS * _COLUMNS / max(whole, 1e-9), product)
