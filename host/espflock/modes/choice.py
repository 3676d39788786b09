"""The modes by name, and the choice among them.

A mode is a module with `plan(job, offers, link)`, which raises UserError if it cannot do the job, and
`load(cluster, boards, plan, model, adapter, fast_radio)`, which puts that plan on the boards as a `Mode`.
The pipeline's refusal names its cures. The others have `fits(job, offers, link)`, with which to find them.
"""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from espflock import defaults
from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.modes.interface import Job
from espflock.modes.pipeline_plan import Plan, cures_for

AUTO = "auto"
EXPERTS = "experts"
_WORTH_LEAVING_THE_PIPELINE = 1.05  # in rate: about what an estimate can tell


def module_of(mode: str) -> Any:
    return importlib.import_module(f"espflock.modes.{mode}")


def check_mode(mode: str) -> None:
    if mode not in defaults.GENERATING_CHOICES:
        raise UserError(f"--mode is '{mode}'. Choose from {', '.join(defaults.GENERATING_CHOICES)}.")


def check_takes_split(mode: str) -> None:
    if mode != AUTO and not defaults.mode_named(mode).splits:
        raise UserError(
            f"--split is for the pipeline, and {mode} mode places its own work. Leave one of them out."
        )


def survey(
    job: Job, offers: Sequence[Offer], link: Link, modes: Sequence[str] = defaults.GENERATING_MODES
) -> dict[str, Plan | UserError]:
    """Each mode's plan, or why it has none."""
    found: dict[str, Plan | UserError] = {}
    for mode in modes[: 1 if job.workload.training else None]:
        try:
            found[mode] = module_of(mode).plan(job, offers, link)
        except UserError as refusal:
            found[mode] = refusal
    return found


def _moves_stages(plan: Plan) -> bool:
    """Files that fill half of a flash leave no room for the pipeline's, which all other work uses."""
    is_large = any(2 * shard.file_bytes > shard.offer.flash for shard in plan.shards)
    return is_large and len(plan.shards) > 1 and not defaults.MODES[plan.mode].splits


def fastest(found: dict[str, Plan | UserError]) -> Plan:
    """Raises the pipeline's refusal, which names the cures, if no mode has a plan."""
    plans = [plan for plan in found.values() if isinstance(plan, Plan)]
    if not plans:
        raise next(refusal for refusal in found.values() if isinstance(refusal, UserError))

    def merit(plan: Plan) -> tuple[bool, float]:
        rate = plan.rate * (_WORTH_LEAVING_THE_PIPELINE if defaults.MODES[plan.mode].splits else 1)
        return not _moves_stages(plan), rate

    return max(plans, key=merit)


def with_cures(
    refusal: UserError,
    mode: str,
    job: Job,
    offers: Sequence[Offer],
    link: Link,
    pipeline: str = "--mode pipeline",
) -> UserError:
    """For the mode that the user has asked for. Finding them takes too long to do it for every mode."""
    if defaults.MODES[mode].splits:
        return refusal

    def fits(offers: Sequence[Offer], workload: Workload) -> bool:
        return bool(module_of(mode).fits(dataclasses.replace(job, workload=workload), offers, link))

    cures = cures_for(fits, offers, link, job)
    if not job.experts and isinstance(survey(job, offers, link, ["pipeline"])["pipeline"], Plan):
        cures.insert(0, pipeline)
    cure = f"It fits with {', or '.join(cures)}." if cures else "Choose a smaller model, or use --reference."
    return type(refusal)(f"{refusal}\n{cure}")


def choose(mode: str, job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    if mode != AUTO:
        try:
            chosen: Plan = module_of(mode).plan(job, offers, link)
        except UserError as refusal:
            raise with_cures(refusal, mode, job, offers, link) from None
        return chosen
    # Looking at the weights takes seconds, so it is done only for a mode that might win.
    found = survey(dataclasses.replace(job, weights=None), offers, link)
    best = fastest(found).mode
    if defaults.MODES[best].guesses and job.weights:
        found[best] = choose(best, job, offers, link)
    return fastest(found)
