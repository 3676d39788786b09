"""What a pipeline costs in memory and time."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from espflock.cluster import links, speeds
from espflock.cluster.planner import Offer, Split, Stages
from espflock.devices.profiles import Profile
from espflock.models import footprint
from espflock.models.footprint import Workload
from espflock.models.llama import Shape
from espflock.models.quantise import stage_kinds

QUEUED_WINDOWS = 2
_WORKING_BYTES = 6500  # connections, calls, and garbage between collections
_MESSAGE_BYTES = 64  # headers of a queued vector
_BYTES_AN_ID = 12  # in a queued window: as JSON, then in a list
_FLASH_FOR_THE_REST = 200_000  # firmware, and littlefs's own blocks


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    speedup: float  # against one board of the quickest kind used, were its memory no limit
    bottleneck: str


class PipelineCosts:
    def __init__(self, shape: Shape, workload: Workload, link: links.Link) -> None:
        self._link = link
        self._shape = shape
        self._workload = workload
        self._kinds = [kind for _, kind in stage_kinds(shape)]
        self._vector = 2 * shape.dim + 2
        self._passes = 2 if workload.training else 1
        self._stage_seconds = functools.cache(self._time_stage)
        self._stage_bytes = functools.cache(lambda kinds: footprint.heap_bytes(shape, kinds, workload))
        self._file_bytes = {
            kind: footprint.file_bytes(shape, kind, workload.rank) for kind in set(self._kinds)
        }

    def heap_bytes(self, stages: Stages) -> int:
        queues = self._workload.in_flight * (self._vector + _MESSAGE_BYTES)
        windows = QUEUED_WINDOWS * self._workload.context * _BYTES_AN_ID if 0 in stages else 0
        kinds = tuple(self._kinds[stage] for stage in sorted(stages))
        return self._stage_bytes(kinds) + queues + windows + _WORKING_BYTES

    def file_bytes(self, stages: Stages) -> int:
        return sum(self._file_bytes[self._kinds[stage]] for stage in stages)

    def seconds(self, offer: Offer, stages: Stages) -> float:
        """A board's time a token, or infinity if the stages do not fit it."""
        flash = offer.profile.filesystem - _FLASH_FOR_THE_REST
        if self.heap_bytes(stages) > offer.capacity or self.file_bytes(stages) > flash:
            return math.inf
        if len(stages) == len(self._kinds):
            return self._computing(offer, stages)
        frames = 2 * self._passes * links.frame_count(self._vector)
        return self._computing(offer, stages) + frames * self._link.frame_seconds

    def _time_stage(self, kind: str, profile: Profile) -> float:
        work = footprint.stage_work(self._shape, kind, self._workload, profile.architecture)
        return speeds.compute_seconds(work, profile)

    def _computing(self, offer: Offer, stages: Stages) -> float:
        return offer.slowness * sum(
            self._stage_seconds(self._kinds[stage], offer.profile) for stage in stages
        )

    def estimate(self, offers: Sequence[Offer], split: Split) -> Estimate:
        traffic = links.Traffic()
        ring = [board for board, _ in split]
        for source, target in itertools.pairwise([*ring, ring[0]] if len(ring) > 1 else ()):
            self._link.carry(self._vector, source, target, traffic)
            if self._workload.training:
                self._link.carry(self._vector, target, source, traffic)
        for board, stages in split:
            traffic.processors[board] += self._computing(offers[board], stages)
        limits = {
            f"board {board}'s processor": time for board, time in traffic.processors.items()
        } | traffic.media
        round_trip = sum(limits.values())
        limits["each token's trip round the boards"] = round_trip / self._workload.in_flight
        bottleneck = max(limits, key=limits.__getitem__)
        # The pipeline empties at the end of each window.
        window = self._workload.context
        rate = window / ((window - 1) * limits[bottleneck] + round_trip)
        alone = min(self._computing(offers[board], tuple(range(len(self._kinds)))) for board in ring)
        return Estimate(rate, rate * alone, bottleneck)
