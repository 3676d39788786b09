"""Slices on boards. Every board gets each prompt, and the lead sends back the text."""

from collections.abc import Iterator, Mapping

from espflock.cluster.upload import key_of
from espflock.models.quantise import QuantisedModel
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.pipeline import Loading, Pipeline, generate_call
from espflock.modes.tensor import slices


class InStep(Pipeline):
    def _loadings(self, model: QuantisedModel) -> list[Loading]:
        shape, boards, division = model.shape, self._cluster.boards, self._plan.details
        context, loadings = self._plan.workload.context, []
        for place, (own, steps) in enumerate(zip(division.slices, division.pattern.steps, strict=True)):
            pairs = slices.files(model, self._adapter, own)
            keys = [[key_of(weights), adapter and key_of(adapter)] for weights, adapter in pairs]
            sizes = [shape.hidden, own.widest(shape, len(boards)), own.scores(shape, context)]
            heads = [own.heads(shape).start, shape.heads * shape.head_size]
            layout = [keys, context, sizes, [own.rows.start, own.rows.stop], heads, own.tokens.start]
            files = [file for pair in pairs for file in pair if file]
            addresses = [board.address for board in boards]
            loadings.append(Loading(files, [], addresses, ["tensor", place, steps, *layout]))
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
