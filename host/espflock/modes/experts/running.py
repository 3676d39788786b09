"""Experts on boards. The first board routes, and each prompt waits for a free board with its expert."""

from collections.abc import Iterator, Mapping

from espflock.cluster.loading import Loading
from espflock.cluster.upload import key_of
from espflock.models.experts import Experts
from espflock.models.model import Model
from espflock.models.router import route
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.pipeline import Pipeline, generate_call, loading_of
from espflock.modes.reference import OnThePC


class Mesh(Pipeline):
    def _loadings(self, model: Model) -> list[Loading]:
        self._experts: Experts = self._plan.details.experts
        stages = range(len(model.stages))
        each = [loading_of(model, adapter, stages, []) for adapter in self._experts.adapters]
        self._held = [loading.held for loading in each]
        self._worn = [own[0] for own in self._plan.details.held]
        loadings = []
        for board, own in zip(self._cluster.boards, self._plan.details.held, strict=True):
            files = list(dict.fromkeys(file for expert in own for file in each[expert].files))
            loadings.append(Loading(files, self._held[own[0]], [board.address] * len(stages), "experts"))
        loadings[0].files.append(self._experts.table.tobytes())
        return loadings

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        cluster, experts, held = self._cluster, self._experts, self._plan.details.held
        router = ("route", key_of(experts.table.tobytes()), len(experts.experts))
        waiting = {}  # each prompt's expert
        for number, prompt in prompts.items():
            (expert,) = cluster.answers([cluster.ask(cluster.boards[0], *router, prompt.given)])
            waiting[number] = experts.choose(number, expert)
        running: dict[int, tuple[int, int]] = {}  # by ticket: the board's place, and the prompt's number
        while waiting or running:
            for place in set(range(len(held))) - {place for place, _ in running.values()}:
                if own := [number for number, expert in waiting.items() if expert in held[place]]:
                    self._wear(place, waiting.pop(own[0]))
                    call = generate_call(0, own[0], prompts[own[0]], sampling)
                    running[cluster.ask(cluster.boards[place], *call)] = (place, own[0])
            ticket, tokens, is_last = cluster.tokens(running)
            yield from ((running[ticket][1], token) for token in tokens)
            if is_last:
                del running[ticket]

    def _wear(self, place: int, expert: int) -> None:
        if self._worn[place] != expert:
            self._cluster.replies(
                [self._cluster.ask(self._cluster.boards[place], "wear", self._held[expert])]
            )
            self._worn[place] = expert


class ExpertsOnThePC(OnThePC):
    def __init__(self, model: Model, experts: Experts) -> None:
        super().__init__(model, None)
        self._experts = experts

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        experts = self._experts
        for number, prompt in prompts.items():
            self.restore(experts.adapters[experts.choose(number, route(experts.table, prompt.given))])
            yield from super().generate({number: prompt}, sampling)
