"""The integer model in numpy. It is the specification: boards must give its bits."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.reference.arithmetic import NOTHING, Ints, Vector, cross_entropy, pack
from espflock.models.reference.fixed import NO_LIMITS, WEIGHT_ONE, Limits, Update
from espflock.models.reference.stage import Cache, LastStage, Order, ReferenceStage
from flockcore.formats import MAX_CONTEXT

if TYPE_CHECKING:
    from espflock.models.classifier.rows import IntegerRows
    from espflock.models.model import Model
    from espflock.models.stages.head import Head

ROW_EXPONENT = -8  # a classifier's row counts in 256ths of a deviation

_TOGETHER = 256  # positions, with padding. Numpy's calls take most of the time of fewer.
_WRITTEN_TOGETHER = 2048  # positions, whose keys and values are all kept
_LOGITS_TOGETHER = 1 << 21
_MOST_SAVED = 600_000_000  # bytes for a backward pass. Further stages go forward again on the way back.
_SAVED_A_BYTE = 11  # that a board saves, since it has 16 bits for our 64, and computes more again

Places = tuple[Ints, Ints]  # of tokens: their windows and their positions


class Example(NamedTuple):
    """A window. Its first `unscored` targets have no loss of their own, but later tokens attend to them."""

    tokens: Sequence[int]
    unscored: int = 0
    weight: int = WEIGHT_ONE


class Reference:
    """Tokens go through a language model, and rows through a classifier."""

    def __init__(self, model: "Model", adapter: Adapter | None = None) -> None:
        if adapter is not None and adapter.base_sha256 != model.sha256:
            raise UserError("The adapter was trained on another base model. Use that model, or train again.")
        self._classes = model.stages[-1].header.inner
        self._start = adapter
        self._saved_bytes = [_SAVED_A_BYTE * stage.token_bytes for stage in model.stages[:-1]]
        self._inputs: dict[ReferenceStage, Vector] = {}  # of the stages that saved nothing
        *self.body, last = (stage.reference(adapter) for stage in model.stages)
        self.last = cast(LastStage, last)
        # In the order in which boards update them.
        self._factors = {name: f for stage in (last, *self.body[::-1]) for name, f in stage.factors.items()}

    @property
    def head(self) -> "Head":
        return cast("Head", self.last)

    @property
    def adapter(self) -> Adapter | None:
        """As it stands after the updates so far."""
        if (start := self._start) is None:
            return None
        tuned = start.with_rows({name: factor.masters for name, factor in self._factors.items()})
        if not start.prior:
            return tuned
        importance = start.with_rows({name: factor.importance for name, factor in self._factors.items()})
        return tuned.with_prior(start.prior.adapter, importance)

    def forward(self, x: Vector, cache: Cache | None = None) -> Vector:
        """As far as the last stage, with nothing saved for a backward pass."""
        for stage in self.body:
            x = stage.forward(x, {} if cache is None else cache)
            stage.forget()
        return x

    def _forward_saving(self, x: Vector) -> Vector:
        self._inputs, tokens = {}, x.values[..., 0].size
        for index, stage in enumerate(self.body):
            x = stage.forward(given := x, {})
            if tokens * sum(self._saved_bytes[index:]) > _MOST_SAVED:
                self._inputs[stage] = given
                stage.forget()
        return x

    def classify(self, x: Vector, targets: Ints) -> tuple[Ints, Ints, Ints]:
        """For each vector: its loss in Q12 nats, its likeliest class, and all probabilities in Q29."""
        return self._judge(self._forward_saving(x), targets)

    def _judge(self, x: Vector, targets: Ints) -> tuple[Ints, Ints, Ints]:
        logits = self.last.logits(x)
        losses, probabilities = cross_entropy(logits, targets, self.last.is_fine)
        return losses, logits.values.argmax(axis=1), probabilities

    def backward(self, x: Vector, order: Order = slice(None)) -> None:
        """Adds to the sums, in that order, the gradients of the last `classify`, given the last stage's."""
        for factor in self.last.factors.values():
            factor.gather(order)
        for stage in reversed(self.body):
            if stage in self._inputs:
                stage.forward(self._inputs.pop(stage), {})
            x = stage.backward(x)
            for factor in stage.factors.values():
                factor.gather(order)
            stage.forget()

    def descend(self, update: Update) -> list[Vector]:
        """Returns the squared length of each factor's gradient."""
        return [factor.update(update) for factor in self._factors.values()]

    def update(self, update: Update) -> tuple[int, int]:
        """Returns the whole gradient's squared length, and its exponent."""
        squares = Vector(np.array([0]), np.array([-32768]))
        for each in self.descend(update):
            squares = pack(each, onto=squares)
        return squares.values.item(), squares.exponent.item()

    def predict(self, values: Ints) -> tuple[Ints, Ints]:
        """For each scaled row: its class, and the confidence in Q29."""
        _, tops, probabilities = self.classify(packed_rows(values), np.zeros(len(values), np.int64))
        return tops, probabilities[np.arange(len(tops)), tops]

    def total(self, rows: "IntegerRows") -> tuple[int, int]:
        """The summed loss, and the number right."""
        losses, tops, _ = self.classify(packed_rows(rows.values), rows.labels)
        return int(losses.sum()), int((tops == rows.labels).sum())

    def score(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each of the targets tokens[1:], its loss and the id that the model ranks first."""
        return next(self.score_all([Example(tokens)]))

    def score_all(self, examples: Iterable[Example]) -> Iterator[tuple[list[int], list[int]]]:
        """The same for each window, from after its `unscored`."""
        for group in _groups(examples):
            scored, parts = self._scored(group, self.forward(self._ids(group)))
            judged = (self._judge(x, targets)[:2] for x, targets, _ in parts)
            losses, tops = map(np.concatenate, zip(*judged, strict=True))
            for window in range(len(group)):
                yield losses[scored[0] == window].tolist(), tops[scored[0] == window].tolist()

    def learn(self, tokens: Sequence[int], unscored: int = 0, weight: int = WEIGHT_ONE) -> list[int]:
        """Adds a window's gradient to the sums, and returns its losses from after the `unscored`."""
        return self.learn_all([Example(tokens, unscored, weight)])

    def learn_all(self, examples: Iterable[Example]) -> list[int]:
        """The same for each window in turn, from its last token to its first."""
        found: list[int] = []
        for group in _groups(examples):
            _, parts = self._scored(group, last := self._forward_saving(self._ids(group)))
            x = Vector(np.zeros_like(last.values), np.full_like(last.exponent, NOTHING))
            for own, targets, places in parts:
                losses, _, probabilities = self._judge(own, targets)
                self.head.weigh(np.array([[each.weight] for each in group])[places[0]])
                x.values[places], x.exponent[places] = self.last.from_probabilities(
                    probabilities, targets, losses
                )
                found += losses.tolist()
            self.backward(x, _places([range(len(each.tokens) - 1)[::-1] for each in group]))
        return found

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
        """The `count` ids after `prompt`; an end token does not stop it."""
        return (token for _, token in self.generate_all({stream: (prompt, count)}, temperature, seed, limits))

    def generate_all(
        self,
        texts: Mapping[int, tuple[Sequence[int], int]],
        temperature: int,
        seed: int,
        limits: Limits = NO_LIMITS,
        ends: Collection[int] = (),
        is_wanted: Callable[[int], bool] = lambda _: True,
        lone: Cache | None = None,
    ) -> Iterator[tuple[int, int]]:
        """The same for each stream's prompt and count, until one of the `ends`. Yields a stream and an id.

        Each draw depends on the stream, and on the position of the token that was fed last. A stream also
        ends once it is not wanted. `lone` is that of `side_by_side`.
        """
        for prompt, count in texts.values():
            self._check(prompt, len(prompt) + max(count - 1, 0) if prompt else 0)
        lengths = {stream: len(prompt) + count for stream, (prompt, count) in texts.items() if count > 0}
        known = {stream: list(texts[stream][0]) for stream in lengths}
        for stream, x in self.side_by_side(known, max(lengths.values(), default=1), lone):
            tokens = known[stream]
            token = self.head.sample(x, temperature, seed, stream, len(tokens) - 1, limits, tokens)
            if token not in ends and is_wanted(stream):
                yield stream, token
                if len(tokens) + 1 < lengths[stream] and is_wanted(stream):
                    tokens.append(token)

    def side_by_side(
        self, texts: Mapping[int, list[int]], longest: int, lone: Cache | None = None
    ) -> Iterator[tuple[int, Vector]]:
        """Yields a text's key, and the head's input for its last id. It goes on if the caller adds an id.

        Texts of like lengths share each pass, which takes little longer for many than for one. A `lone`
        text goes on from those keys and values, and leaves its own there.
        """
        keys, most = sorted(texts, key=lambda key: len(texts[key])), max(_WRITTEN_TOGETHER // longest, 1)
        for first in range(0, len(keys), most):
            group, cache = keys[first : first + most], {} if lone is None else lone
            fed = positions_in(cache)
            while group:
                new = slice(fed, fed := min(fed + _TOGETHER, *(len(texts[key]) for key in group)))
                x = self.forward(packed_ids([texts[key][new] for key in group]), cache)
                for place, key in enumerate(group):
                    if len(texts[key]) == fed:
                        yield key, Vector(x.values[place, -1:], x.exponent[place, -1:])
                if not all(going := [len(texts[key]) > fed for key in group]):
                    group = list(itertools.compress(group, going))
                    cache = {stage: (kept[0][going], kept[1][going]) for stage, kept in cache.items()}

    def _ids(self, group: Sequence[Example]) -> Vector:
        """Windows lie side by side. The shorter are padded at their ends, which no real token attends to."""
        for each in group:
            self._check(each.tokens, len(each.tokens) - 1)
        longest = max(len(each.tokens) for each in group)
        return packed_ids([[*each.tokens[:-1], *[0] * (longest - len(each.tokens))] for each in group])

    def _scored(
        self, group: Sequence[Example], x: Vector
    ) -> tuple[Places, list[tuple[Vector, Ints, Places]]]:
        """The places of the scored tokens. Then their vectors, targets and places, a few at a time."""
        scored = _places([range(each.unscored, len(each.tokens) - 1) for each in group])
        targets, step, parts = _targets(group), max(_LOGITS_TOGETHER // self._classes, 1), []
        for first in range(0, max(len(targets), 1), step):
            run = slice(first, first + step)
            places = scored[0][run], scored[1][run]
            parts.append((Vector(x.values[places], x.exponent[places]), targets[run], places))
        return scored, parts

    def _check(self, tokens: Sequence[int], positions: int) -> None:
        if not 1 <= positions <= MAX_CONTEXT:
            raise UserError(
                f"The model was given {positions} positions to compute. Give it 1 to {MAX_CONTEXT}."
            )
        if not all(0 <= token < self._classes for token in tokens):
            raise UserError(
                f"A token lies outside the model's {self._classes} ids. Use the model's own tokenizer."
            )


def positions_in(cache: Cache) -> int:
    return next((keys.shape[-2] for keys, _ in cache.values()), 0)


def _groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    group: list[Example] = []
    for example in examples:
        if group and (len(group) + 1) * max(len(each.tokens) - 1 for each in (*group, example)) > _TOGETHER:
            yield group
            group = []
        group.append(example)
    if group:
        yield group


def _places(positions: Sequence[range]) -> Places:
    """An index for those of each window in turn."""
    windows = np.repeat(np.arange(len(positions)), [*map(len, positions)])
    return windows, np.array([position for own in positions for position in own], np.int64)


def _targets(group: Sequence[Example]) -> Ints:
    return np.array([token for each in group for token in each.tokens[each.unscored + 1 :]], np.int64)


def packed_ids(tokens: Sequence[int] | Sequence[Sequence[int]]) -> Vector:
    return Vector(np.array(tokens, np.int64)[..., None], np.array([0]))


def packed_rows(values: Ints) -> Vector:
    return Vector(values, np.full((len(values), 1), ROW_EXPONENT))
