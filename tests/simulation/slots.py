"""A planner for stages that all take one slot of memory, so that it is plain what fits."""

import dataclasses

from espflock.modes.pipeline_costs import Estimate
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard

SLOT = 1000  # bytes


def can_hold(slots, stages):
    """The embedding and the head share a board."""
    return sum(slots) >= stages and max(slots) >= 2


def plan(width, stages, offers, workload):
    """Spreads over `width` boards, or more if it must. The rest are spares."""
    slots = [offer.capacity // SLOT for offer in offers]
    if not can_hold(slots, stages):
        raise DoesNotFitError("The model does not fit.")
    roomiest = sorted(range(len(slots)), key=lambda board: -slots[board])
    while sum(slots[board] for board in roomiest[:width]) < stages:
        width += 1
    counts = dict.fromkeys(roomiest[:width], 0) | {roomiest[0]: 2}
    for _ in range(stages - 2):
        counts[min((board for board in counts if counts[board] < slots[board]), key=counts.get)] += 1
    ring = [stages - 1, *range(stages - 1)]
    split = {}
    for board, count in counts.items():
        if count:
            split[board], ring = tuple(ring[:count]), ring[count:]
    return _plan_of(split, stages, offers, workload)


def by_hand(job, placed, boards, offers, link, bounds):
    split = {boards.index(board): stages for board, stages in placed.items()}
    if any(len(stages) > offers[board].capacity // SLOT for board, stages in split.items()):
        raise DoesNotFitError("The split does not fit.")
    return _plan_of(split, len(job.model.stages), offers, job.workload)


def _plan_of(split, stages, offers, workload):
    shards = []
    for board, own in split.items():
        size, keeps = len(own) * SLOT, workload.training and len(own) % 3 == board % 2  # some, of any role
        shards.append(Shard(board, offers[board], own, size, size, keeps=keeps))
    workload = dataclasses.replace(workload, streams=min(workload.streams, workload.in_flight))
    estimate = Estimate(20.0 * len(shards), len(shards), "a board")
    return Plan(tuple(map(str, range(stages))), workload, tuple(shards), estimate, len(offers))
