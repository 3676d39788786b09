"""The integer model in numpy. It is the specification: boards must give its bits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from espflock.errors import UserError
from espflock.models import quantise
from espflock.models.adapter import Adapter, tensor_names
from espflock.models.reference.arithmetic import Vector
from espflock.models.reference.projection import Factor, Projection
from espflock.models.reference.stages import Attention, Cache, Embedding, FeedForward, Head
from flockcore.shard import MAX_CONTEXT

__all__ = ["LOSS_ONE", "Reference", "rate_to_fixed", "temperature_to_fixed"]

LOSS_ONE = 1 << 12


def _to_16_bits(name: str, value: float, one: int) -> int:
    """Only zero becomes zero."""
    if not 0 <= value <= 65536 / one:
        raise UserError(f"The {name} is {value}. Choose one from 0 to {65536 / one:g}.")
    return min(max(round(value * one), int(value > 0)), 65535)


def rate_to_fixed(rate: float) -> int:
    return _to_16_bits("learning rate", rate, 1 << 18)


def temperature_to_fixed(temperature: float) -> int:
    return _to_16_bits("temperature", temperature, 1 << 12)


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
        self.stages = [self._stage(index, stage) for index, stage in enumerate(middle, 1)]
        self.head = Head(head.norm, head.classifier or embedding.table)

    def _stage(self, index: int, stage: quantise.Stage) -> Attention | FeedForward:
        adapted = {name: Projection(getattr(stage, name)) for name in stage.adapted}
        if self._start is not None:
            for name, projection in adapted.items():
                a, b = tensor_names(index, name)
                self._factors[a] = Factor(self._start.masters[a].astype(np.int64))
                self._factors[b] = Factor(self._start.masters[b].T.astype(np.int64))
                projection.lora = self._factors[a], self._factors[b]
        if isinstance(stage, quantise.Attention):
            return Attention(stage, adapted)
        assert isinstance(stage, quantise.FeedForward)
        return FeedForward(stage, adapted)

    @property
    def adapter(self) -> Adapter | None:
        """As it stands after the updates so far."""
        if self._start is None:
            return None
        masters = {
            name: f.masters if name.endswith("A") else f.masters.T for name, f in self._factors.items()
        }
        return replace(
            self._start, masters={name: values.astype(np.int16) for name, values in masters.items()}
        )

    def score(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each of the targets tokens[1:], its loss and the id that the model ranks first."""
        self._check(tokens, len(tokens) - 1)
        return self.head.score(self._forward(tokens[:-1], {}), tokens[1:])

    def train(self, tokens: Sequence[int], rate: int) -> list[int]:
        """One window and one update. Returns the losses from before it."""
        losses, _ = self.score(tokens)
        x = self.head.backward()
        for stage in reversed(self.stages):
            x = stage.backward(x)
        self.update(rate)
        return losses

    def update(self, rate: int) -> None:
        for factor in self._factors.values():
            factor.update(rate)

    def generate(
        self, prompt: Sequence[int], count: int, temperature: int, seed: int, stream: int = 0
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
                self.head.sample(Vector(x.values[-1:], x.exponent[-1:]), temperature, seed, stream, position)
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
