"""The integer model in numpy. It is the specification: boards must give its bits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from espflock.errors import UserError
from espflock.models import quantise
from espflock.models.adapter import Adapter, Prior, tensor_names
from espflock.models.reference.arithmetic import Ints, Vector, pack
from espflock.models.reference.fixed import (
    LOSS_ONE,
    NO_LIMITS,
    WEIGHT_ONE,
    Limits,
    Update,
    rate_to_fixed,
    temperature_to_fixed,
)
from espflock.models.reference.projection import Factor, Projection
from espflock.models.reference.stages import Attention, Cache, Embedding, FeedForward, Head
from flockcore.formats import MAX_CONTEXT

__all__ = ["LOSS_ONE", "Reference", "Update", "rate_to_fixed", "temperature_to_fixed"]


class Reference:
    def __init__(self, model: quantise.QuantisedModel, adapter: Adapter | None = None) -> None:
        if adapter is not None and adapter.base_sha256 != model.sha256:
            raise UserError("The adapter was trained on another base model. Use that model, or train again.")
        self._vocabulary = model.shape.vocabulary
        self._start = adapter
        self._factors: dict[str, Factor] = {}
        embedding, *middle, head = model.stages
        assert isinstance(embedding, quantise.Embedding) and isinstance(head, quantise.Head)
        self.embedding = Embedding(embedding.table)
        self._by_stage: list[list[Factor]] = []
        self.stages = [self._stage(index, stage) for index, stage in enumerate(middle, 1)]
        self.head = Head(head.norm, head.classifier or embedding.table)

    def _stage(self, index: int, stage: quantise.Stage) -> Attention | FeedForward:
        adapted = {name: Projection(getattr(stage, name)) for name in stage.adapted}
        for name, projection in adapted.items():
            if self._start is not None and name in self._start.targets:
                a, b = (self._factor(self._start, tensor) for tensor in tensor_names(index, name))
                projection.lora = a, b
        self._by_stage.append([factor for each in adapted.values() for factor in each.lora or ()])
        if isinstance(stage, quantise.Attention):
            return Attention(stage, adapted)
        assert isinstance(stage, quantise.FeedForward)
        return FeedForward(stage, adapted)

    def _factor(self, adapter: Adapter, name: str) -> Factor:
        def rows(holder: Adapter) -> Ints:
            return _turned(name, holder.masters[name].astype(np.int64))

        factor = self._factors[name] = Factor(rows(adapter))
        if adapter.prior:
            factor.prior, factor.importance = rows(adapter.prior.adapter), rows(adapter.prior.importance)
        return factor

    @property
    def adapter(self) -> Adapter | None:
        """As it stands after the updates so far."""
        if (start := self._start) is None:
            return None

        def holding(values: Callable[[Factor], Ints]) -> Adapter:
            masters = {name: _turned(name, values(f)).astype(np.int16) for name, f in self._factors.items()}
            return replace(start, masters=masters, prior=None)

        prior = start.prior and Prior(start.prior.adapter, holding(lambda factor: factor.importance))
        return replace(holding(lambda factor: factor.masters), prior=prior)

    def score(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each of the targets tokens[1:], its loss and the id that the model ranks first."""
        self._check(tokens, len(tokens) - 1)
        return self.head.score(self._forward(tokens[:-1], {}), tokens[1:])

    def learn(self, tokens: Sequence[int], unscored: int = 0, weight: int = WEIGHT_ONE) -> list[int]:
        """Adds a window's gradient to the sums, and returns its losses; both from after the `unscored`."""
        losses, _ = self.score(tokens)
        x = self.head.backward(weight)
        for stage in reversed(self.stages):
            x = stage.backward(x)
        self.gather(unscored)
        return losses[unscored:]

    def gather(self, unscored: int = 0) -> None:
        for factor in self._factors.values():
            factor.gather(unscored)

    def update(self, update: Update) -> tuple[int, int]:
        """Returns the gradient's squared length and its exponent, summed in the order that boards keep."""
        squares = Vector(np.array([0]), np.array([-32768]))
        for factors in reversed(self._by_stage):
            for factor in factors:
                squares = pack(factor.update(update), onto=squares)
        return squares.values.item(), squares.exponent.item()

    def train(self, tokens: Sequence[int], rate: int) -> list[int]:
        """One window and one plain update. Returns the losses from before it."""
        losses = self.learn(tokens)
        self.update(Update(rate))
        return losses

    def generate(
        self,
        prompt: Sequence[int],
        count: int,
        temperature: int,
        seed: int,
        stream: int = 0,
        limits: Limits = NO_LIMITS,
    ) -> Iterator[int]:
        """The `count` ids after `prompt`; an end token does not stop it.

        Each draw depends on the position of the token that was fed last.
        """
        self._check(prompt, len(prompt) + max(count - 1, 0) if prompt else 0)
        cache: Cache = {}
        tokens = list(prompt)
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            x = self._forward(tokens, cache)
            tokens = [
                self.head.sample(
                    Vector(x.values[-1:], x.exponent[-1:]), temperature, seed, stream, position, limits
                )
            ]
            yield tokens[0]

    def _forward(self, tokens: Sequence[int], cache: Cache) -> Vector:
        x = self.embedding.embed(tokens)
        for stage in self.stages:
            x = stage.forward(x, cache)
        return x

    def _check(self, tokens: Sequence[int], positions: int) -> None:
        if not 1 <= positions <= MAX_CONTEXT:
            raise UserError(
                f"The model was given {positions} positions to compute. Give it 1 to {MAX_CONTEXT}."
            )
        if not all(0 <= token < self._vocabulary for token in tokens):
            raise UserError(
                f"A token lies outside the model's {self._vocabulary} ids. Use the model's own tokenizer."
            )


def _turned(name: str, values: Ints) -> Ints:
    """Between an adapter's tensor and a factor's rows."""
    return values if name.endswith("A") else values.T
