"""Planning with no boards at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from espflock import defaults
from espflock.cluster.where import Where
from espflock.errors import check_range
from espflock.files import FilePath
from espflock.models.adapter import check_targets
from espflock.models.catalog import open_checkpoint
from espflock.models.cost import Workload
from espflock.modes.choice import AUTO, check_mode
from espflock.modes.planning import Planning
from espflock.modes.session import choose_context
from espflock.tasks.bases import with_base


def plan(
    model: FilePath,
    boards: str | None = None,
    *,
    training: bool = True,
    context: int | None = None,
    rank: int | None = None,
    targets: str | Sequence[str] = defaults.TARGETS,
    batch: int = defaults.TEXT_IN_BATCHES["batch"],
    streams: int = 1,
    split: str | None = None,
    mode: str | None = None,
    temperature: float = defaults.TEMPERATURE,
    link: str | None = None,
    baud: int | None = None,
    topology: str | None = None,
    radio_rate: str | None = None,
) -> dict[str, Any]:
    """Without `boards`: what it takes of each kind under `options`, and the plan for the fewest boards.

    A `mode` other than the pipeline implies generating; `modes` then has the plan of each, or its refusal.
    If no cluster can run the model, `fits` is then false and there are no shards.
    """
    check_mode(mode or AUTO)
    check_range("--batch", batch, 1, defaults.MAX_BATCH)
    checkpoint = open_checkpoint(with_base({"model": model})["model"])
    context = choose_context(checkpoint.name, checkpoint.shape, context)
    if training and streams == 1 and (mode is None or defaults.mode_named(mode).splits):
        workload = Workload.for_training(context, defaults.RANK if rank is None else rank)
    else:
        workload = Workload.for_generating(context, rank or 0, streams)
    workload = dataclasses.replace(workload, targets=check_targets(targets))
    where = Where(boards, link=link, baud=baud, topology=topology, radio_rate=radio_rate, split=split)
    return Planning(checkpoint, workload, where, mode, batch=batch, temperature=temperature).result()
