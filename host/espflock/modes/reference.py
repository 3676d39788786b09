"""No boards: the integer reference on the PC."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from espflock.models.adapter import Adapter
from espflock.models.quantise import QuantisedModel
from espflock.models.reference import Reference
from espflock.modes.interface import Prompt, Sampling, Window


class OnThePC:
    def __init__(self, model: QuantisedModel, adapter: Adapter | None) -> None:
        self._reference = Reference(model, adapter)

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        for window in windows:
            losses, tops = self._reference.score(window)
            yield sum(losses), tops

    def train(self, steps: Iterable[tuple[Window, int]]) -> Iterator[int]:
        return (sum(self._reference.train(window, rate)) for window, rate in steps)

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        for number, prompt in prompts.items():
            settings = (prompt.count, sampling.temperature, sampling.seed, number)
            for token in self._reference.generate(prompt.tokens, *settings):
                if token in sampling.end_tokens:
                    break
                yield number, token

    def adapter(self) -> Adapter:
        assert self._reference.adapter
        return self._reference.adapter

    def report(self) -> dict[str, Any]:
        return {"plan": None, "boards": []}
