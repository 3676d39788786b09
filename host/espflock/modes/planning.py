"""Planning with no boards at hand."""

import contextlib
import dataclasses
import itertools
from typing import Any

from espflock import defaults
from espflock.cluster import measurements
from espflock.cluster.links import Radio, Wires, with_psram
from espflock.cluster.planner import Offer
from espflock.cluster.where import Where
from espflock.devices.profiles import MAX_BOARDS, Profile, parse_boards, profiles
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.models.formats.checkpoint import Checkpoint
from espflock.models.llama import parameter_count
from espflock.models.quantise import outline, shape_problems
from espflock.models.stages.narrow_matrix import LAYOUTS
from espflock.modes import hand_split, tensor
from espflock.modes.choice import AUTO, check_takes_split, fastest, survey, with_cures
from espflock.modes.interface import Job
from espflock.modes.pipeline_needs import Needs, needs_of
from espflock.modes.pipeline_plan import ROOMIEST, DoesNotFitError, Plan, offer_of, plan_by_hand


def plan_or_offer(checkpoint: Checkpoint, bits: int, *work: Any, **hints: Any) -> dict[str, Any]:
    """As `Planning` gives it. If the model does not fit, this adds the narrower widths at which it would."""

    def fits(width: int) -> bool:
        with contextlib.suppress(UserError):
            return bool(Planning(checkpoint, width, *work, **hints).result()["fits"])
        return False

    def offers() -> str:
        widths = itertools.takewhile(fits, (width for width in defaults.NARROW_RATIOS if width < bits))
        return "".join(f"\nIt fits with --bits {width}. {defaults.width_cost(width)}" for width in widths)

    try:
        result = Planning(checkpoint, bits, *work, **hints).result()
    except DoesNotFitError as refusal:
        raise type(refusal)(f"{refusal}{offers()}") from None
    return result if result["fits"] else result | {"verdict": result["verdict"] + offers()}


class Planning:
    """For the boards that `where.sim` lists, or else for the fewest."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        bits: int,
        workload: Workload,
        where: Where,
        mode: str | None,
        **hints: Any,
    ) -> None:
        """`hints` are fields of the `Job`."""
        if where.hand_split and where.sim is None:
            raise UserError("--split needs to know the boards. Add --boards, as in --boards 2xesp32-s3.")
        name, shape = checkpoint.name, checkpoint.shape
        self._job = Job(outline(name, shape, LAYOUTS[bits]), workload, **hints)
        self._about = {"model": name, "parameters": parameter_count(shape), "fits": True}
        self._about |= {"bits": bits, "perplexity_ratios": [*defaults.NARROW_RATIOS.get(bits, ())] or None}
        self._about["batch"] = self._job.batch if workload.training else None
        self._where, self._mode, self._problems = where, mode, shape_problems(shape)
        self._stored = measurements.load()
        self._roomiest = self._needs(profiles()[ROOMIEST])

    def result(self) -> dict[str, Any]:
        if self._where.sim is None:
            return self._about | self._with_fewest_boards()
        if self._problems:
            cause = f"{self._job.model.name} does not fit. {self._roomiest.text()}"
            raise DoesNotFitError(f"{cause}\nChoose a smaller model.")
        return self._about | self._with_boards(self._where.sim)

    def _link_of(self, profile: Profile) -> str:
        return "uart" if self._where.wired or not profile.radio else "espnow"

    def _measured(self, profile: Profile) -> Offer | None:
        return measurements.typical(profile, self._link_of(profile), self._stored)

    def _offer(self, profile: Profile) -> Offer:
        return self._measured(profile) or offer_of(profile, self._link_of(profile) == "uart")

    def _needs(self, profile: Profile) -> Needs:
        return needs_of(self._job, self._offer(profile), self._problems)

    def _with_boards(self, boards: str) -> dict[str, Any]:
        job, mode, where = self._job, self._mode, dataclasses.replace(self._where, sim=boards)
        chosen, wires = parse_boards(boards), where.wires()
        wired = Wires(
            [(wire.source, wire.target) for wire in wires], where.baud or defaults.BAUD, with_psram(chosen)
        )
        link, offers = wired if where.wired else Radio(chosen, where.fast_radio), [*map(self._offer, chosen)]
        found: dict[str, Plan | UserError]
        if where.hand_split is None:
            found = survey(job, offers, link, defaults.GENERATING_CHOICES[1:])
        else:
            check_takes_split(mode or AUTO)
            numbers = [str(number) for number in range(len(offers))]
            placed = hand_split.place(where.hand_split, job.model, numbers)
            found = {"pipeline": plan_by_hand(job, placed, numbers, offers, link)}
        wanted = [mode] if mode and mode != AUTO else defaults.GENERATING_MODES
        if self._where.sim and mode and isinstance(refusal := found.get(mode), UserError):
            raise with_cures(refusal, mode, job, offers, link, "--mode pipeline --generate")
        best = fastest({each: made for each, made in found.items() if each in wanted})
        return best.summary() | {
            "modes": {
                each: {"mode": each, "refusal": str(made)} if isinstance(made, UserError) else made.summary()
                for each, made in found.items()
            },
            "boards": boards,
            "wiring": [wire._asdict() for wire in wires],
            "measured": [profile.name for profile in dict.fromkeys(chosen) if self._measured(profile)],
        }

    def _with_fewest_boards(self) -> dict[str, Any]:
        options, plans, refusals = [], [], []
        for needs in map(self._needs, profiles().values()):
            profile, count = needs.profile, needs.boards
            options.append(needs.summary() | {"tokens_per_s": None, "link": self._link_of(profile)})
            lacks_a_uart = self._where.topology == "line" and count > 2 and len(profile.uarts) < 2
            if self._where.asks_for_radio and not profile.radio:
                options[-1]["obstacle"] = "it has no radio"
            elif needs.possible and not lacks_a_uart:
                try:
                    plans.append(self._with_boards(f"{count}x{profile.name}"))
                except UserError as refusal:  # the count is the pipeline's, and another mode may need more
                    refusals.append(refusal)
                    options[-1]["obstacle"] = f"too few for {self._mode or 'any'} mode"
                    continue
                options[-1] |= {key: plans[-1]["estimate"][key] for key in ("tokens_per_s", "upload_s")}
        if not (plans or self._job.workload.training or self._problems):  # tensor mode divides a large stage
            for count in range(max(self._roomiest.boards, 2), MAX_BOARDS + 1):
                with contextlib.suppress(DoesNotFitError):
                    plans.append(self._with_boards(f"{count}x{ROOMIEST}"))
                    break
        if plans:
            best = min(plans, key=lambda each: (len(each["shards"]), -each["estimate"]["tokens_per_s"]))
            return best | {"options": options}
        if refusals:
            raise refusals[0]
        return self._verdict() | {"options": options}

    def _verdict(self) -> dict[str, Any]:
        workload, profile, verdict = self._job.workload, self._roomiest.profile, self._roomiest.text()
        writing = Job(self._job.model, Workload.for_generating(workload.context, 0, 1))
        most = [self._offer(profile)] * MAX_BOARDS
        if workload.training and not self._problems and tensor.fits(writing, most, Radio([profile])):
            verdict += "\nTo generate, `plan --mode tensor` divides the stages."
        return {
            "fits": False,
            "workload": workload.summary(),
            "shards": [],
            "estimate": self._roomiest.summary(),
            "verdict": verdict,
        }
