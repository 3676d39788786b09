"""Planning with no boards at hand."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from espflock import defaults
from espflock.cluster import measurements
from espflock.cluster.links import Radio, Wires
from espflock.cluster.planner import Offer
from espflock.cluster.where import Where
from espflock.devices.profiles import MAX_BOARDS, Profile, parse_boards, profiles
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import MAX_RANK, check_targets
from espflock.models.catalog import open_checkpoint
from espflock.models.footprint import Workload
from espflock.models.llama import parameter_count
from espflock.models.quantise import shape_problems
from espflock.modes import hand_split, tensor
from espflock.modes.choice import AUTO, EXPERTS, check_mode, check_takes_split, fastest, survey, with_cures
from espflock.modes.job import Job
from espflock.modes.pipeline_needs import Needs, needs_of
from espflock.modes.pipeline_plan import ROOMIEST, DoesNotFitError, Plan, offer_of, plan_by_hand
from espflock.modes.session import choose_context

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
    boards: str | None = None,
    *,
    training: bool = True,
    context: int | None = None,
    rank: int | None = None,
    targets: str | Sequence[str] = defaults.TARGETS,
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
    checkpoint = open_checkpoint(model)
    name, shape = checkpoint.name, checkpoint.shape
    context = choose_context(name, shape, context)
    check_mode(mode or AUTO)
    if training and streams == 1 and mode in (None, "pipeline"):
        workload = training_workload(context, defaults.RANK if rank is None else rank)
    else:
        workload = generating_workload(context, rank or 0, streams)
    names = targets.split(",") if isinstance(targets, str) else targets
    workload = dataclasses.replace(workload, targets=check_targets(names))
    where = Where(boards, link=link, baud=baud, topology=topology, radio_rate=radio_rate, split=split)
    if where.hand_split and boards is None:
        raise UserError("--split needs to know the boards. Add --boards, as in --boards 2xesp32-s3.")
    stored = measurements.load()

    def link_of(profile: Profile) -> str:
        return "uart" if where.wired or not profile.radio else "espnow"

    def measured(profile: Profile) -> Offer | None:
        return measurements.typical(profile, link_of(profile), stored)

    def offer(profile: Profile) -> Offer:
        return measured(profile) or offer_of(profile, link_of(profile) == "uart")

    def plan_for(spec: str) -> dict[str, Any]:
        cluster = dataclasses.replace(where, sim=spec)
        chosen, wires = parse_boards(spec), cluster.wires()
        wired = Wires([(wire.source, wire.target) for wire in wires], baud or defaults.BAUD)
        between = wired if cluster.wired else Radio(chosen, where.fast_radio)
        job, offers = Job(name, shape, workload, temperature=temperature), [*map(offer, chosen)]
        found: dict[str, Plan | UserError]
        if where.hand_split is None:
            found = survey(job, offers, between, (*defaults.GENERATING_MODES, EXPERTS))
        else:
            check_takes_split(mode or AUTO)
            numbers = [str(number) for number in range(len(offers))]
            placed = hand_split.place(where.hand_split, shape, numbers)
            found = {"pipeline": plan_by_hand(job, placed, numbers, offers, between)}
        wanted = [mode] if mode and mode != AUTO else defaults.GENERATING_MODES
        if boards and mode and isinstance(refusal := found.get(mode), UserError):
            raise with_cures(refusal, mode, job, offers, between)
        best = fastest({each: made for each, made in found.items() if each in wanted})
        return best.summary() | {
            "modes": {
                each: {"mode": each, "refusal": str(made)} if isinstance(made, UserError) else made.summary()
                for each, made in found.items()
            },
            "boards": spec,
            "wiring": [wire._asdict() for wire in wires],
            "measured": [profile.name for profile in dict.fromkeys(chosen) if measured(profile)],
        }

    def needs(profile: Profile) -> Needs:
        return needs_of(
            shape, offer(profile), Radio([profile]), workload
        )  # memory does not depend on the link

    about = {"model": name, "parameters": parameter_count(shape), "fits": True}
    roomiest = needs(profiles()[ROOMIEST])
    if boards is not None:
        if shape_problems(shape):
            raise DoesNotFitError(f"{name} does not fit. {roomiest.text()}\nChoose a smaller model.")
        return about | plan_for(boards)
    options, plans, refusals = [], [], []
    for each in map(needs, profiles().values()):
        options.append(each.summary() | {"tokens_per_s": None, "link": link_of(each.profile)})
        if where.asks_for_radio and not each.profile.radio:
            options[-1]["obstacle"] = "it has no radio"
        elif each.possible and not (topology == "line" and each.boards > 2 and len(each.profile.uarts) < 2):
            try:
                plans.append(plan_for(f"{each.boards}x{each.profile.name}"))
            except UserError as refusal:  # the count is the pipeline's, and another mode may need more
                refusals.append(refusal)
                options[-1]["obstacle"] = f"too few for {mode or 'any'} mode"
                continue
            options[-1] |= {key: plans[-1]["estimate"][key] for key in ("tokens_per_s", "upload_s")}
    if not (plans or workload.training or roomiest.problems):  # tensor mode divides a stage that is too large
        for count in range(max(roomiest.boards, 2), MAX_BOARDS + 1):
            with contextlib.suppress(DoesNotFitError):
                plans.append(plan_for(f"{count}x{ROOMIEST}"))
                break
    if plans:
        best = min(plans, key=lambda each: (len(each["shards"]), -each["estimate"]["tokens_per_s"]))
        return about | best | {"options": options}
    if refusals:
        raise refusals[0]
    verdict, most = roomiest.text(), [offer(roomiest.profile)] * MAX_BOARDS
    writing = Job(name, shape, generating_workload(context, 0, 1))
    if workload.training and not roomiest.problems and tensor.fits(writing, most, Radio([roomiest.profile])):
        verdict += "\nTo generate, `plan --mode tensor` divides the stages."
    return about | {
        "fits": False,
        "workload": dataclasses.asdict(workload),
        "shards": [],
        "estimate": roomiest.summary(),
        "verdict": verdict,
        "options": options,
    }
