"""What `doctor` measured on real boards, kept by MAC, and what the planner makes of it."""

import dataclasses
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from espflock.cluster.board import Board
from espflock.cluster.links import Link, Traffic
from espflock.cluster.planner import Offer
from espflock.devices.firmware import firmware_id
from espflock.devices.profiles import Profile
from espflock.devices.speeds import Slowness
from espflock.files import write_whole
from espflock.locations import state_dir

_VERSION = 2
_NOISE = 0.1  # a board within this share of its kind's speed counts as one of its kind
_STEP = 0.05  # figures are rounded to this, so that measuring again gives the same plan
_MAX_LOSS = 0.9
WORKS = tuple(field.name for field in dataclasses.fields(Slowness))


@dataclass(frozen=True)
class Measurement:
    profile: str
    link: str
    capacity: int
    filesystem: int | None
    slowness: dict[str, float]  # for those of WORKS that were timed
    losses: dict[str, float]  # of the frames that it sends, by the hearer's MAC

    def __post_init__(self) -> None:
        if not (
            all(isinstance(size, int) and size >= 0 for size in (self.capacity, self.filesystem or 0))
            and all(work in WORKS and 0 < x < math.inf for work, x in self.slowness.items())
            and all(0 <= x <= 1 for x in self.losses.values())
        ):
            raise ValueError("not a measurement")


def _path() -> Path:
    return state_dir() / "measurements.json"


def load() -> dict[str, Measurement]:
    """By MAC. A file that is damaged or from other firmware holds nothing, and `doctor` replaces it."""
    try:
        record = json.loads(_path().read_bytes())
        if (record["version"], record["firmware"]) == (_VERSION, firmware_id()):
            return {mac: Measurement(**fields) for mac, fields in record["boards"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return {}


def store(measured: Mapping[str, Measurement]) -> None:
    boards = {mac: dataclasses.asdict(each) for mac, each in (load() | dict(measured)).items()}
    _path().parent.mkdir(parents=True, exist_ok=True)
    record = {"version": _VERSION, "firmware": firmware_id(), "boards": boards}
    write_whole(_path(), json.dumps(record, indent=2).encode())


def of_boards(boards: Sequence[Board]) -> dict[str, Measurement]:
    """Those that hold for these boards as they are set up now."""
    stored = load()
    return {
        board.key: found
        for board in boards
        if board.is_hardware
        and (found := stored.get(board.key))
        and (found.profile, found.link) == (board.profile.name, board.link)
    }


def offers(boards: Sequence[Board], measured: Mapping[str, Measurement]) -> list[Offer]:
    """A board that was not measured is taken to be as quick as the others of its kind."""

    def slowness(board: Board) -> Slowness:
        kind = [each for each in measured.values() if each.profile == board.profile.name]
        return _slowness(kind, measured.get(board.key))

    # A virtual board runs viper for the PC, and stands in for a chip that runs its best kernels.
    return [
        Offer(
            board.profile,
            board.capacity,
            slowness(board),
            board.about["tier"] if board.is_hardware else None,
            board.about.get("filesystem"),
        )
        for board in boards
    ]


def typical(profile: Profile, link: str, measured: Mapping[str, Measurement]) -> Offer | None:
    """For planning without boards: the least capacity and the usual speed measured on that kind."""
    names = (profile.name, profile.kind)
    kind = [each for each in measured.values() if each.profile in names and each.link == link]
    if not kind:
        return None
    filesystem = min((each.filesystem for each in kind if each.filesystem and not profile.like), default=None)
    return Offer(profile, min(each.capacity for each in kind), _slowness(kind), filesystem=filesystem)


def with_losses(link: Link, boards: Sequence[Board], measured: Mapping[str, Measurement]) -> Link:
    losses = {
        (source, target): min(_rounded(found.losses.get(hearer.key, 0)), _MAX_LOSS)
        for source, sender in enumerate(boards)
        if (found := measured.get(sender.key))
        for target, hearer in enumerate(boards)
    }
    return _LossyLink(link, losses, link.ordered, link.frame_seconds, link.byte_seconds)


def _slowness(kind: Sequence[Measurement], own: Measurement | None = None) -> Slowness:
    def of(work: str) -> float:
        usual = statistics.median([each.slowness[work] for each in kind if work in each.slowness] or [1.0])
        figure = own.slowness.get(work, usual) if own else usual
        return _rounded(usual if abs(figure / usual - 1) < _NOISE else figure) or _STEP

    return Slowness(**{work: of(work) for work in WORKS})


def _rounded(value: float) -> float:
    return round(round(value / _STEP) * _STEP, 2)


@dataclass(frozen=True)
class _LossyLink:
    """Counts each frame as often as it must be sent. The waits for timeouts are not counted."""

    link: Link
    losses: Mapping[tuple[int, int], float]
    ordered: bool
    frame_seconds: float
    byte_seconds: float

    def room(self, source: int, target: int) -> int:
        return self.link.room(source, target)

    def carry(self, size: int, source: int, target: int, traffic: Traffic) -> None:
        once = Traffic()
        self.link.carry(size, source, target, once)
        traffic.add(once, 1 / (1 - self.losses.get((source, target), 0)))

    def broadcast(self, size: int, traffic: Traffic) -> None:
        self.link.broadcast(size, traffic)
