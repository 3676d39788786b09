"""Every stage divided among the boards, which all work on the same token."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from espflock.cluster.loading import Loading, key_of
from espflock.devices.stored import File
from espflock.models.model import Model
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.pipeline import Pipeline
from espflock.modes.tensor import slices
from espflock.modes.tensor.planning import fits, plan

__all__ = ["fits", "load", "plan"]

_PART_S = 0.5  # by the estimate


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
            files: list[File] = [file for pair in pairs for file in pair if file]
            loadings.append(Loading(files, [], [], "tensor", settings))
        return loadings

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """Boards in step cannot be told to stop, so a text that may have to is asked for in parts."""
        texts, (lead, *others) = self._texts, self._cluster.boards
        texts.abandon()
        for number, prompt in prompts.items():
            most = max(int(_PART_S * self._plan.rate), 1) if prompt.is_wanted else prompt.count
            tokens, end = list(prompt.tokens), len(prompt.tokens) + prompt.count
            while (wanted := min(len(tokens) + most, end)) > len(tokens) and prompt.wanted():
                resumes = prompt.resumes or len(tokens) > len(prompt.tokens)
                part = replace(prompt, tokens=tokens[:], count=wanted - len(tokens), resumes=resumes)
                texts.begin(lead, 0, number, part, sampling, others)
                while texts:
                    for _, token in texts.news():
                        tokens.append(token)
                        yield number, token
                if len(tokens) < wanted:
                    break


load = InStep
