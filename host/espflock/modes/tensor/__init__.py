"""Every stage divided among the boards, which all work on the same token."""

from collections.abc import Iterator, Mapping

from espflock.cluster.loading import Loading, key_of
from espflock.models.model import Model
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.pipeline import Pipeline, generate_call
from espflock.modes.tensor import slices
from espflock.modes.tensor.planning import fits, plan

__all__ = ["fits", "load", "plan"]


class InStep(Pipeline):
    """Slices on boards. Every board gets each prompt, and the lead sends back the text."""

    def _loadings(self, model: Model) -> list[Loading]:
        widths, boards = slices.Widths.of(model), self._cluster.boards
        context, loadings = self._plan.workload.context, []
        for place, (own, steps) in enumerate(self._plan.details):
            pairs = slices.files(model, self._adapter, own)
            settings = {
                **self._plan.shards[place].stored.settings,
                "group": [board.address for board in boards],
                "place": place,
                "steps": steps,
                "slices": [[key_of(weights), adapter and key_of(adapter)] for weights, adapter in pairs],
                "sizes": [widths.hidden, widths.widest(own, len(boards)), *widths.scores(own, context)],
                "kind": model.stages[1].kind,
                "rows": [own.rows.start, own.rows.stop],
                "heads": [own.heads.start, widths.heads],
                "first_token": own.tokens.start,
            }
            settings |= {"narrow": True} if model.bits < 8 else {}
            files = [file for pair in pairs for file in pair if file]
            loadings.append(Loading(files, [], [], "tensor", settings))
        return loadings

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        cluster = self._cluster
        for number, prompt in prompts.items():
            call = generate_call(0, number, prompt, sampling)
            lead, *others = (cluster.ask(board, *call) for board in cluster.boards)
            is_last = False
            while not is_last:
                _, tokens, is_last = cluster.tokens([lead])
                yield from ((number, token) for token in tokens)
            cluster.replies(others)


load = InStep
