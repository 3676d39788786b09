"""Where earlier uploads have left a model's stages, so that the next plan can leave them there."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from espflock import defaults
from espflock.cluster.planner import Offer, Stages
from espflock.cluster.upload_costs import upload_seconds
from espflock.devices.stored import PART
from espflock.errors import UserError
from espflock.files import write_whole
from espflock.locations import state_dir
from espflock.modes.pipeline_plan import Plan

_VERSION = 1
_REMEMBERED = 4  # of a board's parts in plans for one model
_AS_QUICK = 1.05  # in rate: about what an estimate can tell
_TOKENS_TO_TRAIN, _TOKENS_TO_WRITE = 20_000, 1000  # in which a quicker plan must make up for its upload


@dataclass(frozen=True)
class Part:
    """What one board was sent for a plan."""

    stages: list[int]
    slice: str  # which, or "" if its stages are whole
    files: dict[str, int]  # sizes by key
    split: dict[str, list[int]]  # of the whole plan by MAC, if that is a pipeline
    bounds: list[int]  # of its boards' rows, if they divide the embedding and the head


class Placement(NamedTuple):
    split: dict[str, Stages]  # by MAC, from the lead on
    bounds: list[int]


def _slice_of(plan: Plan, place: int) -> str:
    if rows := plan.shards[place].rows:
        return f"rows {rows.start} {rows.stop}"
    is_shared = sum(0 in shard.stages for shard in plan.shards) > 1 and not plan.shards[0].rows
    return f"{plan.mode} {place} of {len(plan.shards)}" if is_shared else ""


class Earlier:
    """The PC's notes are only hints: `confirm` takes from them what the boards do not have."""

    def __init__(self, model: str, macs: Collection[str], lasting: bool) -> None:
        """`model` is its hash. Virtual boards that end with their run are not `lasting`."""
        self._model, self._lasting = model, lasting
        self._noted = {mac: self._read(mac) if lasting else [] for mac in macs}
        self._held = {mac: list(parts) for mac, parts in self._noted.items()}

    @property
    def boards(self) -> set[str]:
        return {mac for mac, parts in self._held.items() if parts}

    def _path(self, mac: str) -> Path:
        return state_dir() / "placements" / f"{self._model[:16]}-{mac.replace(':', '')}.json"

    def _read(self, mac: str) -> list[Part]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            record = json.loads(self._path(mac).read_bytes())
            if record["version"] == _VERSION:
                return [_checked(**part) for part in record["parts"]]
        return []

    def confirm(self, mac: str, stored: Mapping[str, int]) -> None:
        """`stored` has the size of each file in that board's folder of stages."""

        def arrived(key: str) -> int:
            return stored.get(key) or stored.get(key + PART, 0)

        self._held[mac] = [
            dataclasses.replace(part, files={key: arrived(key) for key in part.files})
            for part in self._held.get(mac, ())
        ]

    def note(self, plan: Plan, files: Mapping[str, Mapping[str, int]]) -> None:
        """Before an upload, so that one which is interrupted goes on with the same boards."""
        placed = {plan.macs[shard.board]: list(shard.stages) for shard in plan.shards}
        split = placed if defaults.MODES[plan.mode].splits else {}
        rows = [shard.rows for shard in plan.shards if shard.rows]
        bounds = [each.start for each in rows] + [each.stop for each in rows[-1:]]
        for place, (mac, stages) in enumerate(placed.items()):
            part = Part(stages, _slice_of(plan, place), dict(files[mac]), split, bounds)
            for known in (self._held, self._noted):
                others = (
                    old for old in known.get(mac, ()) if dataclasses.replace(old, files=part.files) != part
                )
                known[mac] = parts = [part, *others][:_REMEMBERED]
            if self._lasting:
                record = {"version": _VERSION, "parts": list(map(dataclasses.asdict, parts))}
                with contextlib.suppress(OSError, UserError):
                    self._path(mac).parent.mkdir(parents=True, exist_ok=True)
                    write_whole(self._path(mac), json.dumps(record).encode())

    def bytes_held(self, mac: str, plan: Plan, place: int) -> float:
        """Of that shard, by that board. The stages of a part count as equally large."""
        wanted = _slice_of(plan, place)
        parts = [part for part in self._held.get(mac, ()) if part.slice == wanted]
        return sum(
            max(
                (sum(part.files.values()) / len(part.stages) for part in parts if stage in part.stages),
                default=0,
            )
            for stage in plan.shards[place].stages
        )

    def placement(self, macs: Collection[str], stages: int) -> Placement | None:
        """The pipeline on some of those boards of which most has arrived."""

        def arrived(plan: Part) -> int:
            parts = (part for mac in plan.split for part in self._held[mac])
            alike = (part for part in parts if (part.split, part.bounds) == (plan.split, plan.bounds))
            return sum(sum(part.files.values()) for part in alike)

        def is_possible(plan: Part) -> bool:
            placed = {stage for own in plan.split.values() for stage in own}
            return set(plan.split) <= set(macs) & set(self._held) and placed == set(range(stages))

        parts = (part for mac in macs for part in self._held.get(mac, ()))
        best = max(filter(is_possible, parts), key=arrived, default=None)
        if not (best and arrived(best)):
            return None
        return Placement({mac: tuple(own) for mac, own in best.split.items()}, best.bounds)

    def upload_seconds(self, plan: Plan, one_port: bool = False) -> float:
        shares = [
            (
                round(max(shard.file_bytes - self.bytes_held(plan.macs[shard.board], plan, at), 0)),
                shard.offer.profile,
            )
            for at, shard in enumerate(plan.shards)
        ]
        return upload_seconds(shares)["upload_one_port_s" if one_port else "upload_s"]

    def is_worth_staying(self, staying: Plan, best: Plan, one_port: bool = False) -> bool:
        saved_s = self.upload_seconds(best, one_port) - self.upload_seconds(staying, one_port)
        tokens = _TOKENS_TO_TRAIN if best.workload.training else _TOKENS_TO_WRITE
        lost_s = tokens * (1 / staying.rate - 1 / best.rate)
        return saved_s > 0 and (best.rate <= _AS_QUICK * staying.rate or lost_s < saved_s)

    def with_least_upload(self, plan: Plan, offers: Mapping[int, Offer]) -> Plan:
        """Those boards change places with others of their kind, so that most bytes stay where they are."""
        places = {shard.board: place for place, shard in enumerate(plan.shards)}

        def kept(board: int, place: int) -> float:
            if place not in places:
                return 0
            shard, offer = plan.shards[places[place]], offers[board]
            alike = (offer.profile, offer.slowness) == (shard.offer.profile, shard.offer.slowness)
            fits = alike and offer.holds(shard.heap_bytes, shard.file_bytes)
            return round(self.bytes_held(plan.macs[board], plan, places[place])) if fits else -1e12

        at = {board: board for board in offers}  # the board in each place
        swapped = bool(self.boards)
        while swapped:
            swapped = False
            for one, other in itertools.combinations(offers, 2):
                if kept(at[one], other) + kept(at[other], one) > kept(at[one], one) + kept(at[other], other):
                    at[one], at[other] = at[other], at[one]
                    swapped = True
        shards = (
            dataclasses.replace(shard, board=at[shard.board], offer=offers[at[shard.board]])
            if shard.board in offers
            else shard
            for shard in plan.shards
        )
        return dataclasses.replace(plan, shards=tuple(shards))


def _checked(stages: Any, slice: Any, files: Any, split: Any, bounds: Any) -> Part:
    """Raises for a damaged note."""
    sizes, placed = (
        {key: int(size) for key, size in files.items()},
        {mac: [*map(int, own)] for mac, own in split.items()},
    )
    return Part([*map(int, stages)], str(slice), sizes, placed, [*map(int, bounds)])
