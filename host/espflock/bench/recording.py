"""Generates and trains on one virtual board, and records the kernel calls that it makes."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from espflock import defaults
from espflock.bench.trace import Step, read_steps
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import virtual_boards
from espflock.cluster.discovery import discover
from espflock.cluster.links import Wires
from espflock.cluster.where import Where
from espflock.data.corpus import Window
from espflock.devices.profiles import Profile
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.language import LanguageModel
from espflock.models.reference import Reference
from espflock.models.reference.fixed import WEIGHT_ONE, Update, rate_to_fixed, temperature_to_fixed
from espflock.modes import pipeline_plan
from espflock.modes.interface import Checkpoints, Job, Prompt, Sampling
from espflock.modes.interface import Step as Batch
from espflock.modes.pipeline import Pipeline
from espflock.modes.pipeline_plan import Plan, offer_of
from espflock.progress import Observer

BOARD_CODE = Path(__file__).parent / "board"
TEMPERATURE = temperature_to_fixed(defaults.TEMPERATURE)
_RATE = rate_to_fixed(defaults.RATE)

Positions = Mapping[str, Sequence[int]]  # from 0, for "generating", "adapted" and "training" in that order


def sampled_positions(context: int, count: int) -> list[int]:
    """Evenly spread about the middle. A token's cost is linear in its position, so they keep its mean.

    At a context of 64, eight lie 7 apart, and so meet every remainder of a loop that is unrolled by 8.
    """
    if count >= context:
        return list(range(context))
    lower = [(context - 1) * turn // (count + 1) for turn in range(1, count // 2 + 1)]
    return sorted({*lower, *(context - 1 - position for position in lower)})


def record(
    model: LanguageModel, profile: Profile, context: int, positions: Positions, kernels: Iterable[str]
) -> tuple[dict[str, list[Step]], Adapter]:
    """Gives each position's steps, by workload, with the window's "update"; and the adapter in use."""
    workloads = ((0, False), (defaults.RANK, False), (defaults.RANK, True))
    plans = [_plan(model, profile, context, rank, training) for rank, training in workloads]
    tokens = [turn * context + at for turn, chosen in enumerate(positions.values()) for at in chosen]
    back = sorted(4 * context - 1 - at for at in positions["training"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calls")
        boot = f"import recorder\nrecorder.start{(str(path), list(kernels), tokens + back)!r}\n"
        files = {"/boot.py": boot.encode(), "/lib/recorder.py": (BOARD_CODE / "recorder.py").read_bytes()}
        with (
            # The recorder keeps a copy of every buffer.
            virtual_boards(Where(profile.name, link="uart"), stored=files, extra_heap=profile.heap) as boards,
            Cluster(boards.ports, Observer()) as cluster,
        ):
            adapter = _work(cluster, model, plans)
        with path.open("rb") as file:
            steps = read_steps(file)
    if [step.name for step in steps] != (due := ["token"] * len(tokens) + ["back"] * len(back) + ["update"]):
        raise RunError(f"The virtual board recorded {len(steps)} steps, and {len(due)} were due.")
    remaining = iter(steps)
    by_workload = {name: [next(remaining) for _ in chosen] for name, chosen in positions.items()}
    *returning, update = remaining
    return by_workload | {"training": by_workload["training"] + returning, "update": [update]}, adapter


def _plan(model: LanguageModel, profile: Profile, context: int, rank: int, training: bool) -> Plan:
    """One token is in flight, so that the calls of two do not mingle. In training, it goes forward twice."""
    workload = Workload(context, in_flight=1, streams=1, rank=rank, training=training)
    offers, link = [offer_of(profile, wired=True)], Wires([], defaults.BAUD)
    try:
        plan = pipeline_plan.plan(Job(model, workload), offers, link)
    except UserError as error:  # its cure is more boards
        cause = str(error).splitlines()[0]
        raise UserError(f"{cause}\nThe bench runs on one {profile.name}. Give a smaller model.") from None
    if any(shard.weights_on_flash for shard in plan.shards):
        raise UserError(
            f"The bench runs on one {profile.name}, with all weights in its memory. Give a smaller model."
        )
    return replace(plan, workload=workload, shards=tuple(replace(each, keeps=False) for each in plan.shards))


def _work(cluster: Cluster, model: LanguageModel, plans: Sequence[Plan]) -> Adapter:
    """A window of tokens for each plan, checked against the reference. Gives the adapter that they use."""
    plain, adapted, training = plans
    prompt, context = [model.source.tokenizer.start], plain.workload.context
    boards = discover(cluster, expected=1)

    def generate(plan: Plan, adapter: Adapter | None) -> list[int]:
        pipeline = Pipeline(cluster, boards, plan, model, adapter)
        written = pipeline.generate({0: Prompt(prompt, context)}, Sampling(TEMPERATURE, 0, ()))
        text = [token for _, token in written]
        _check("text", text, list(Reference(model, adapter).generate(prompt, context, TEMPERATURE, 0)))
        return text

    window = prompt + generate(plain, None)
    # A fresh adapter is half zeros, which would hide a wrong kernel.
    learner = Reference(model, Adapter.fresh(model, defaults.RANK, 0))
    learner.train(window, _RATE)
    adapter = learner.adapter
    assert adapter
    generate(adapted, adapter)

    pipeline = Pipeline(cluster, boards, training, model, adapter)
    losses = pipeline.train(
        [Batch([Window(window)], [WEIGHT_ONE], Update(_RATE))],
        Checkpoints(lambda *_: None, context, every_s=math.inf),
    )
    _check("loss", [each.loss for each in losses], [sum(learner.train(window, _RATE))])
    assert learner.adapter
    _check("adapter", pipeline.adapter().sha256, learner.adapter.sha256)
    return adapter


def _check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise RunError(f"The viper tier is wrong on the virtual board: its {what} is not the reference's.")
