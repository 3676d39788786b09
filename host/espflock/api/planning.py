"""Planning with no boards at hand."""

from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.boards import Where
from espflock.api.session import FilePath, check_range, choose_context
from espflock.cluster import measurements
from espflock.cluster.links import Radio, Wires
from espflock.devices.profiles import parse_boards
from espflock.models.adapter import MAX_RANK
from espflock.models.catalog import read_shape
from espflock.models.footprint import Workload
from espflock.modes.pipeline_plan import offer_of, plan_pipeline

_MAX_PROMPTS = 1000


def training_workload(context: int, rank: int) -> Workload:
    check_range("--rank", rank, 1, MAX_RANK)
    return Workload(context=context, in_flight=context, streams=1, rank=rank, training=True)


def generating_workload(context: int, rank: int, streams: int) -> Workload:
    """A stream has one token in flight, since each waits for the one before it."""
    check_range("The number of streams", streams, 1, _MAX_PROMPTS)
    check_range("--rank", rank, 0, MAX_RANK)
    return Workload(context=context, in_flight=streams, streams=streams, rank=rank, training=False)


def plan(
    model: FilePath,
    boards: str,
    *,
    training: bool = True,
    context: int | None = None,
    rank: int | None = None,
    streams: int = 1,
    link: str | None = None,
    baud: int | None = None,
    topology: str | None = None,
    radio_rate: str | None = None,
) -> dict[str, Any]:
    name, shape = Path(model).stem, read_shape(model)
    context = choose_context(name, shape, context)
    if training and streams == 1:
        workload = training_workload(context, defaults.RANK if rank is None else rank)
    else:
        workload = generating_workload(context, rank or 0, streams)
    where = Where(boards, link=link, baud=baud, topology=topology, radio_rate=radio_rate)
    profiles, wires = parse_boards(boards), where.wires()
    stored = measurements.load()
    measured = {profile: measurements.typical(profile, link or "espnow", stored) for profile in profiles}
    offers = [measured[profile] or offer_of(profile, where.wired) for profile in profiles]
    wired = Wires([(wire.source, wire.target) for wire in wires], baud or defaults.BAUD)
    planned = plan_pipeline(
        name, shape, offers, wired if where.wired else Radio(profiles, where.fast_radio), workload
    )
    return planned.summary() | {
        "wiring": [wire._asdict() for wire in wires],
        "measured": [profile.name for profile, offer in measured.items() if offer],
    }
