"""No boards: the integer reference on the PC."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from espflock.models.adapter import Adapter
from espflock.models.quantise import QuantisedModel
from espflock.models.reference import Reference
from espflock.modes.interface import CHECKPOINT_S, Checkpoints, Prompt, Sampling, Window


class OnThePC:
    def __init__(self, model: QuantisedModel, adapter: Adapter | None) -> None:
        self._reference = Reference(model, adapter)

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        for window in windows:
            losses, tops = self._reference.score(window)
            yield sum(losses), tops

    def train(self, steps: Iterable[tuple[Window, int]], checkpoints: Checkpoints) -> Iterator[int]:
        every_s = CHECKPOINT_S if checkpoints.every_s is None else checkpoints.every_s
        saved_at = time.monotonic()
        for done, (window, rate) in enumerate(steps, 1):
            yield sum(self._reference.train(window, rate))
            if time.monotonic() - saved_at >= every_s:
                checkpoints.save(done, self.adapter())
                saved_at = time.monotonic()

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
