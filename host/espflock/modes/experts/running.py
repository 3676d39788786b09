"""Experts on boards. The first board routes, and each prompt waits for a free board with its expert."""

from collections.abc import Iterator, Mapping

from espflock.cluster.upload import key_of
from espflock.models.panel import Panel
from espflock.models.quantise import QuantisedModel
from espflock.models.router import route
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.pipeline import Loading, Pipeline, generate_call, loading_of
from espflock.modes.reference import OnThePC


class Mesh(Pipeline):
    def _loadings(self, model: QuantisedModel) -> list[Loading]:
        self._panel: Panel = self._plan.details.panel
        stages = range(len(model.stages))
        each = [loading_of(model, adapter, stages, []) for adapter in self._panel.adapters]
        self._held = [loading.held for loading in each]
        self._worn = [own[0] for own in self._plan.details.experts]
        loadings = []
        for board, own in zip(self._cluster.boards, self._plan.details.experts, strict=True):
            files = list(dict.fromkeys(file for expert in own for file in each[expert].files))
            loadings.append(Loading(files, self._held[own[0]], [board.address] * len(stages), ["experts"]))
        loadings[0].files.append(self._panel.table.tobytes())
        return loadings

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        cluster, panel, seats = self._cluster, self._panel, self._plan.details.experts
        router = ("route", key_of(panel.table.tobytes()), len(panel.experts))
        waiting = {}  # each prompt's expert
        for number, prompt in prompts.items():
            (expert,) = cluster.answers([cluster.ask(cluster.boards[0], *router, prompt.given)])
            waiting[number] = panel.choose(number, expert)
        running: dict[int, tuple[int, int]] = {}  # by ticket: the board's place, and the prompt's number
        while waiting or running:
            for place in set(range(len(seats))) - {place for place, _ in running.values()}:
                if own := [number for number, expert in waiting.items() if expert in seats[place]]:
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


class PanelOnThePC(OnThePC):
    def __init__(self, model: QuantisedModel, panel: Panel) -> None:
        super().__init__(model, None)
        self._panel = panel

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        panel = self._panel
        for number, prompt in prompts.items():
            self.restore(panel.adapters[panel.choose(number, route(panel.table, prompt.given))])
            yield from super().generate({number: prompt}, sampling)
