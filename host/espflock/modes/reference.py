"""No boards: the integer reference on the PC."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from espflock.data.corpus import Window
from espflock.models.adapter import Adapter
from espflock.models.model import Model
from espflock.models.reference import Example, positions_in
from espflock.models.reference.stage import Cache
from espflock.modes.interface import CHECKPOINT_S, Checkpoints, Learned, Prompt, Sampling, Step


class OnThePC:
    def __init__(self, model: Model, adapter: Adapter | None) -> None:
        self._reference = model.reference(adapter)
        self._cache: Cache = {}
        self._cached: list[int] = []  # the tokens whose keys and values that has

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        for losses, tops in self._reference.score_all(Example(w.tokens, w.unscored) for w in windows):
            yield sum(losses), tops

    def _take(self, step: Step) -> Learned:
        pairs = zip(step.windows, step.weights, strict=True)
        loss = sum(self._reference.learn_all(Example(w.tokens, w.unscored, weight) for w, weight in pairs))
        return Learned(loss, self._reference.update(step.update))

    def train(self, steps: Iterable[Step], checkpoints: Checkpoints) -> Iterator[Learned]:
        every_s = CHECKPOINT_S if checkpoints.every_s is None else checkpoints.every_s
        saved_at = time.monotonic()
        for done, step in enumerate(steps, 1):
            yield self._take(step)
            if time.monotonic() - saved_at >= every_s:
                checkpoints.save(done, self.adapter())
                saved_at = time.monotonic()

    def consolidate(self, steps: Sequence[Step]) -> Adapter:
        for step in steps:
            self._take(step)
        return self.adapter()

    def restore(self, adapter: Adapter) -> None:
        self._reference, self._cached = adapter.model.reference(adapter), []

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        texts = {number: (prompt.tokens, prompt.count) for number, prompt in prompts.items()}
        settings = (sampling.temperature, sampling.seed, sampling.limits, sampling.end_tokens)
        lone = next(iter(prompts.values())) if len(prompts) == 1 else None
        cache, known = (self._cache_for(lone), list(lone.tokens)) if lone and lone.resumes else (None, [])
        for number, token in self._reference.generate_all(
            texts, *settings, lambda number: prompts[number].wanted(), cache
        ):
            known.append(token)
            yield number, token
        self._cache, self._cached = cache or {}, known[: positions_in(cache or {})]

    def _cache_for(self, prompt: Prompt) -> Cache:
        kept = prompt.reusable(self._cached)
        return {stage: (k[..., :kept, :], v[..., :kept, :]) for stage, (k, v) in self._cache.items() if kept}

    def idle(self, is_idle: bool) -> None:
        """There is no board to hold on to."""

    def adapter(self) -> Adapter:
        assert self._reference.adapter
        return self._reference.adapter

    def report(self) -> dict[str, Any]:
        return {"plan": None, "boards": []}
