"""Each board holds the whole model, and the adapter for one subject. A router deals out the prompts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from espflock.cluster.links import Link
from espflock.cluster.loading import Loading, key_of
from espflock.cluster.planner import Offer, shortage
from espflock.devices import speeds
from espflock.models.experts import Experts, route
from espflock.models.model import Model
from espflock.modes.interface import Job, Prompt, Sampling
from espflock.modes.pipeline import Pipeline, loading_of
from espflock.modes.pipeline_costs import Estimate, PipelineCosts, text_seconds
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard
from espflock.modes.reference import OnThePC

_CODE_BYTES = 3500  # the mode's module, and the call that changes its adapter
_ROUTER_BYTES_A_TOKEN = 3 * 1024  # littlefs reads about 1 kB to reach each of three entries


@dataclass(frozen=True)
class Placement:
    experts: Experts | None  # None when only the speed is asked for
    held: Sequence[Sequence[int]]  # for each of the plan's shards


def fits(job: Job, offers: Sequence[Offer], link: Link) -> bool:
    costs = PipelineCosts(job, link, extra=(_CODE_BYTES, 0))
    return any(costs.fits(offer, job.model.indices) for offer in offers)


def plan(job: Job, offers: Sequence[Offer], link: Link) -> Plan:
    """With more prompts than experts, further boards repeat them. Without experts, each board is one."""
    costs, stages, texts = (
        PipelineCosts(job, link, extra=(_CODE_BYTES, 0)),
        job.model.indices,
        job.workload.streams,
    )
    rates = {
        board: costs.estimate(offers, ((board, stages),)).tokens_per_s
        for board, offer in enumerate(offers)
        if costs.fits(offer, stages)
    }
    if not rates:
        cause = shortage(job.model.name, costs.least_heap_bytes(stages), costs.file_bytes(stages), offers)
        cure = " To use one expert, give --adapter its file." * bool(job.experts)
        raise DoesNotFitError(f"Each expert's board holds the whole model. {cause}{cure}")
    experts = len(job.experts.experts) if job.experts else len(rates)
    boards = sorted(sorted(rates, key=lambda board: -rates[board])[: max(experts, texts)])
    count = len(boards)
    placement = [list(range(place % experts, experts, count)) for place in range(count)]
    names = list(job.experts.experts) if job.experts else []
    shards = tuple(
        Shard(board, offers[board], stages, *costs.holding(offers[board], stages), holds=_holding(names, own))
        for board, own in zip(boards, placement, strict=True)
    )
    reading = speeds.file_read_seconds(job.prompt * _ROUTER_BYTES_A_TOKEN, offers[boards[0]].slowness)
    routing = (
        texts * text_seconds(replace(job, window=job.prompt), offers[boards[0]], reading) / job.tokens
    )  # all before the first text begins
    rate = texts / (routing + math.ceil(texts / count) / min(rates[board] for board in boards))
    alone = texts / (routing + texts / max(rates.values()))
    limit = "one board's processor" if texts == 1 else "the busiest expert, if prompts are spread evenly"
    estimate = Estimate(rate, rate / alone, limit)
    common = (job.model.stage_names, costs.workload, shards, estimate, len(offers))
    return Plan(*common, mode="experts", topology="mesh", details=Placement(job.experts, placement))


def _holding(names: Sequence[str], own: Sequence[int]) -> str | None:
    return f"all, for {', '.join(names[at] for at in own)}" if names else None


class Mesh(Pipeline):
    """The first board routes, and each prompt waits for a free board with its expert."""

    def _loadings(self, model: Model) -> list[Loading]:
        self._experts: Experts = self._plan.details.experts
        stages = model.indices
        each = [loading_of(model, adapter, stages, []) for adapter in self._experts.adapters]
        self._held = [loading.held for loading in each]
        self._worn = [own[0] for own in self._plan.details.held]
        loadings = []
        plan = self._plan
        for board, own, shard in zip(self._cluster.boards, plan.details.held, plan.shards, strict=True):
            files = list(dict.fromkeys(file for expert in own for file in each[expert].files))
            loadings.append(
                Loading(
                    files, self._held[own[0]], [board.address] * len(stages), "experts", shard.stored.settings
                )
            )
        loadings[0].files.append(self._experts.table.tobytes())
        return loadings

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        cluster, experts, held = self._cluster, self._experts, self._plan.details.held
        (texts := self._texts).abandon()
        router = ("route", key_of(experts.table.tobytes()), len(experts.experts))
        waiting = {}  # each prompt's expert
        for number, prompt in prompts.items():
            expert = cluster.call(cluster.boards[0], *router, prompt.given)
            waiting[number] = experts.choose(number, expert)
        while waiting or texts:
            for place, board in enumerate(cluster.boards):
                own = [number for number, expert in waiting.items() if expert in held[place]]
                if own and texts.is_free(board, 0):
                    self._wear(place, waiting.pop(own[0]))
                    texts.begin(board, 0, own[0], prompts[own[0]], sampling)
            yield from texts.news()

    def _wear(self, place: int, expert: int) -> None:
        if self._worn[place] != expert:
            cluster = self._cluster
            cluster.replies([cluster.ask(cluster.boards[place], "wear", self._held[expert])])
            self._worn[place] = expert


load = Mesh


class ExpertsOnThePC(OnThePC):
    def __init__(self, model: Model, experts: Experts) -> None:
        super().__init__(model, None)
        self._experts = experts

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        experts = self._experts
        for number, prompt in prompts.items():
            self.restore(experts.adapters[experts.choose(number, route(experts.table, prompt.given))])
            yield from super().generate({number: prompt}, sampling)
