"""The four kinds of stage. Each takes a run of tokens where a board's takes one."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from espflock.models import quantise
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import LOWEST, Ints, Vector
from espflock.models.reference.fixed import NO_LIMITS, WEIGHT_ONE, Limits
from espflock.models.reference.projection import Projection

_MAX_GAP = 256 << 12


class Embedding:
    def __init__(self, table: quantise.Matrix) -> None:
        self.table = table

    def embed(self, tokens: Sequence[int]) -> Vector:
        ids = list(tokens)
        rows = self.table.weights[ids].astype(np.int64) * self.table.scales[ids, None]
        return ar.pack(Vector(rows, np.full((len(ids), 1), self.table.exponent)))


class Norm:
    def __init__(self, norm: quantise.Norm) -> None:
        self.norm = norm
        self.gain = ar.gain_of(norm)

    def forward(self, x: Vector, factor: int = ar.ONE) -> Vector:
        self.unit, self.inverse = ar.normalise(x, self.norm, factor)
        self.normed = ar.multiply(self.unit, self.gain)
        return self.normed

    def backward(self, gradient: Vector) -> Vector:
        return ar.normalise_backward(ar.pack(ar.multiply(gradient, self.gain)), self.unit, self.inverse)


Cache = dict[object, tuple[Ints, Ints]]  # One text's keys and values so far, by stage.


class Attention:
    def __init__(self, stage: quantise.Attention, adapted: Mapping[str, Projection]) -> None:
        self.header = stage.header
        self.steps = stage.steps
        self.norm = Norm(stage.norm)
        self.q, self.k, self.v, self.o = adapted["q"], Projection(stage.k), Projection(stage.v), adapted["o"]

    def forward(self, x: Vector, cache: Cache) -> Vector:
        header, tokens = self.header, len(x.values)
        empty = np.zeros((header.kv_heads, 0, header.head_size), np.int64)
        keys, values = cache.get(self, (empty, empty))
        self.positions = keys.shape[1] + np.arange(tokens)[:, None]
        normed = self.norm.forward(x)
        odd = self.q.prepare(normed)
        q, k, v = (projection.forward(normed, odd) for projection in (self.q, self.k, self.v))
        q, k = (ar.rotate(vector, self.steps, self.positions) for vector in (q, k))
        self.query = ar.pack(q)
        self.keys = np.concatenate([keys, self._split(ar.remember(k, header.key_exponent))], axis=1)
        self.values = np.concatenate([values, self._split(ar.remember(v, header.value_exponent))], axis=1)
        cache[self] = self.keys, self.values
        mixed = self._mix(self.values, self._weigh(q)).swapaxes(0, 1).reshape(tokens, -1)
        attended = Vector(mixed, np.full((tokens, 1), header.value_exponent - 15))
        self.attended = ar.pack(attended)
        return ar.pack(self.o.forward(attended, self.o.prepare(attended)), onto=x)

    def backward(self, x: Vector) -> Vector:
        header, tokens = self.header, len(x.values)
        gradient = self.o.backward(ar.unpack(x), ar.unpack(self.attended))
        probabilities = self._weigh(ar.unpack(self.query))
        gradients = ar.softmax_backward(
            probabilities, self._dots(self.values, header.value_exponent, gradient)
        )
        count = probabilities.shape[2] * (self.positions + 1)
        by_query = Vector(np.zeros((tokens, 0), np.int64), np.full((tokens, 1), LOWEST))
        for keys, values, exponent in zip(self.keys, *gradients, strict=True):
            offered = Vector(values.reshape(tokens, -1), exponent[:, 0] + header.key_exponent)
            by_query, weights = ar.make_room(by_query, offered, count)
            mixed = self._mix(keys[None], weights.reshape(1, *values.shape))[0]
            by_query = Vector(np.concatenate([by_query.values, mixed], axis=1), by_query.exponent)
        gradient = self.q.backward(ar.rotate(by_query, self.steps, -self.positions), self.norm.normed)
        if header.follows_embedding:
            return x
        return ar.pack(self.norm.backward(ar.pack(gradient)), onto=x)

    def _split(self, values: Ints) -> Ints:
        """(KV heads, tokens, the elements that belong to one)"""
        return values.reshape(len(values), self.header.kv_heads, -1).swapaxes(0, 1)

    def _seen(self) -> NDArray[np.bool_]:
        seen: NDArray[np.bool_] = np.arange(self.keys.shape[1]) <= self.positions[:, None]
        return seen

    def _dots(self, rows: Ints, exponent: int, wide: Vector) -> Vector:
        """(KV heads, tokens, heads that share one, positions). Those heads are narrowed together."""
        groups = ar.narrow(Vector(self._split(wide.values), wide.exponent))
        kv_heads, tokens, _ = groups.values.shape
        dots = ar.exact_product(groups.values.reshape(kv_heads, -1, rows.shape[2]), rows.swapaxes(1, 2))
        dots = dots.reshape(kv_heads, tokens, -1, rows.shape[1]) * self._seen()
        return Vector(dots, groups.exponent[..., None] + exponent)

    def _weigh(self, q: Vector) -> Ints:
        return ar.softmax(self._dots(self.keys, self.header.key_exponent, q), 15, self._seen())[0]

    def _mix(self, rows: Ints, weights: Ints) -> Ints:
        kv_heads, tokens, _, positions = weights.shape
        return ar.exact_product(weights.reshape(kv_heads, -1, positions), rows).reshape(kv_heads, tokens, -1)


class FeedForward:
    def __init__(self, stage: quantise.FeedForward, adapted: Mapping[str, Projection]) -> None:
        self.norm = Norm(stage.norm)
        self.gate, self.up, self.down = adapted["gate"], adapted["up"], adapted["down"]

    def forward(self, x: Vector, cache: Cache) -> Vector:
        normed = self.norm.forward(x)
        odd = self.gate.prepare(normed)
        gate, up = ar.pack(self.gate.forward(normed, odd)), ar.pack(self.up.forward(normed, odd))
        self.hidden, self.by_up, self.by_gate = ar.swiglu(gate, up)
        return ar.pack(self.down.forward(self.hidden, self.down.prepare(self.hidden)), onto=x)

    def backward(self, x: Vector) -> Vector:
        hidden = ar.pack(self.down.backward(ar.unpack(x), self.hidden))
        gradient = ar.pack(self.gate.backward(ar.multiply(hidden, self.by_gate), self.norm.normed))
        gradient = ar.pack(self.up.backward(ar.multiply(hidden, self.by_up), self.norm.normed), onto=gradient)
        return ar.pack(self.norm.backward(gradient), onto=x)


class Head:
    def __init__(self, norm: quantise.Norm, classifier: quantise.Matrix) -> None:
        self.norm = Norm(norm)
        self.classifier = Projection(classifier)

    def logits(self, x: Vector, factor: int = ar.ONE) -> Vector:
        normed = self.norm.forward(x, factor)
        return self.classifier.forward(normed, self.classifier.prepare(normed))

    def score(self, x: Vector, targets: Sequence[int]) -> tuple[list[int], list[int]]:
        """Each token's loss in Q12 nats, and its most likely id."""
        logits = self.logits(x)
        self.targets = np.arange(len(targets)), list(targets)
        losses, self.probabilities = cross_entropy(logits, np.array(targets))
        return losses.tolist(), logits.values.argmax(axis=1).tolist()

    def backward(self, weight: int = WEIGHT_ONE) -> Vector:
        """The gradient of the last `score`'s losses, counted in bits."""
        self.norm.inverse = Vector(self.norm.inverse.values * weight >> 8, self.norm.inverse.exponent)
        self.probabilities[self.targets] -= 1 << 29
        gradient = ar.transposed(self.classifier.matrix, Vector(self.probabilities, np.array([-29])), 14)
        return ar.pack(self.norm.backward(ar.pack(gradient)))

    def sample(
        self, x: Vector, temperature: int, seed: int, stream: int, position: int, limits: Limits = NO_LIMITS
    ) -> int:
        """`x` holds one token."""
        if not temperature:
            return int(self.logits(x).values.argmax())
        shift = 16 - temperature.bit_length()
        logits = self.logits(x, ar.ONE // (temperature << shift) << 15)
        (probabilities,), _ = ar.softmax(Vector(logits.values, logits.exponent + shift - 3), 29)
        mass = 1 << 29
        if limits.top_k:
            mass = int((probabilities := ar.keep(probabilities, limits.top_k, by_mass=False)).sum())
        if limits.top_p:
            mass = int(
                (probabilities := ar.keep(probabilities, (mass * limits.top_p >> 15) + 1, by_mass=True)).sum()
            )
        return ar.draw(probabilities, mass, seed, stream, position, int(logits.values.argmax()))


def cross_entropy(logits: Vector, targets: Ints) -> tuple[Ints, Ints]:
    """Each row's loss in Q12 nats, and its probabilities in Q29. The logits are base 2."""
    gap = (logits.values.max(axis=1) >> 1) - (logits.values[np.arange(len(targets)), targets] >> 1)
    shift = -13 - logits.exponent[:, 0]
    gap = np.minimum(ar.down(gap, np.maximum(shift, 0)) << np.clip(-shift, 0, 9), _MAX_GAP)
    probabilities, mass = ar.softmax(logits, 29)
    bits = gap + _log2(mass[:, 0])
    return ar.word(bits * 355, 30) - (bits * 7 >> 6) + 256 >> 9, probabilities  # times ln 2


def _log2(values: Ints) -> Ints:
    """From Q14 to Q12."""
    whole = ar.bit_length(values) - 15
    fraction = (values >> whole) - 16384
    series = np.full_like(fraction, 1389)
    for coefficient in (5335, 11141, 23577):
        series = coefficient - (series * fraction >> 14)
    return ar.word((whole << 12) + (series * fraction + 32768 >> 16))
