"""What slices cost in memory and time."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from espflock.cluster.planner import Offer
from espflock.devices import speeds
from espflock.models.cost import Cost
from espflock.models.stages.spec import Calls, Slice
from espflock.modes.job import Job
from espflock.modes.pipeline_costs import LEAD_CODE_BYTES
from espflock.modes.tensor.exchanges import Clocks
from espflock.modes.tensor.slices import Widths
from flockcore.formats import padded

_CODE_BYTES = 17_300  # the mode's modules with the loader's, connections, and garbage between collections
_BYTES_A_STAGE = 450  # its entry in the call that loads it
_BYTES_AN_ID = 12
_COPIES = 3  # of a message in the heap: as frames, as it grows, and whole
_BYTES_AN_ELEMENT = 22  # of the working vectors


def needs(job: Job, own: Slice, boards: int) -> tuple[int, int]:
    """Of heap, and of flash."""
    model, workload, widths = job.model, job.workload.with_in_flight(1), Widths.of(job.model)
    costs = {stage: model.stages[stage].slice_cost(own, workload) for stage in set(model.alike)}
    cost = Cost.together(costs[stage] for stage in model.alike)
    counted = max(widths.rows, len(own.hidden), len(own.heads) or widths.heads // widths.groups)
    wider = _BYTES_AN_ELEMENT * max(padded(widths.widest(own, boards)) - counted, 0)
    messages = 4 * max(widths.rows, widths.heads) * (_COPIES + boards)
    calls = _BYTES_A_STAGE * len(model.stages) + workload.context * _BYTES_AN_ID
    return cost.heap_bytes + wider + messages + calls + _CODE_BYTES + LEAD_CODE_BYTES, cost.file_bytes


def token_seconds(
    job: Job, offers: Sequence[Offer], slices: Sequence[Slice], clocks: Clocks
) -> tuple[float, float]:
    """On average over a text, and how much of that is computing. One stage stands for all of its kind."""
    workload = dataclasses.replace(job.workload.with_in_flight(1), context=job.tokens)
    times: dict[str, float] = dict(Counter(stage.kind for stage in job.model.stages))
    times[job.model.stages[-1].kind] = 1 - (job.prompt - 1) / job.tokens
    whole = computing = 0.0
    for kind, stage in {stage.kind: stage for stage in job.model.stages}.items():
        began = max(clocks.now)
        calls = [Calls(stage, workload, offer.profile.psram) for offer in offers]
        boards = zip(slices, calls, strict=True)
        each = (stage.exchanges(own, made, len(slices), bool(job.temperature)) for own, made in boards)
        for exchanges in zip(*each, strict=True):
            seconds = [
                speeds.compute_seconds(made.take(*offer.kernels), offer.profile, offer.slowness)
                for offer, made in zip(offers, calls, strict=True)
            ]
            computing += times[kind] * max(seconds)
            clocks.compute(seconds)
            clocks.exchange([exchange.words for exchange in exchanges], exchanges[0].adds)
        whole += times[kind] * (max(clocks.now) - began)
    return whole, computing
