"""A board's slice of the model, and its files."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from espflock.models.adapter import Adapter, tensor_names
from espflock.models.llama import Shape
from espflock.models.quantise import Attention, Embedding, FeedForward, Head, Matrix, QuantisedModel, Stage
from flockcore.formats import Header, padded

_PANEL = 16
_PAIR = 2  # inputs round differently at odd places, so a slice begins at an even one


@dataclass(frozen=True)
class Slice:
    groups: range  # KV heads, each with the heads that share it
    rows: range  # of attention's output
    hidden: range
    tokens: range

    def heads(self, shape: Shape) -> range:
        """The places of its heads' values."""
        width = shape.heads // shape.kv_heads * shape.head_size
        return range(self.groups.start * width, self.groups.stop * width)

    def widest(self, shape: Shape, boards: int) -> int:
        """Of the working vectors. Notes travel behind the sums, and one element imposes an exponent."""
        return max(shape.dim + boards + 1, shape.heads * shape.head_size, len(self.hidden) + 1)

    def scores(self, shape: Shape, context: int) -> int:
        return max(padded(len(self.tokens)) + 2, shape.heads // shape.kv_heads * context)


def most_boards(shape: Shape) -> int:
    return min(shape.dim, shape.hidden, shape.vocabulary) // _PAIR


def divide(shape: Shape, weights: Sequence[float]) -> list[Slice]:
    """In proportion, in whole panels where there are enough. Only heads may leave a board out."""

    def runs(total: int) -> list[range]:
        return _runs(total, weights, _PANEL if total >= _PANEL * len(weights) else _PAIR, least=1)

    groups = _runs(shape.kv_heads, weights, 1, least=0)
    return list(map(Slice, groups, runs(shape.dim), runs(shape.hidden), runs(shape.vocabulary)))


def _runs(total: int, weights: Sequence[float], unit: int, least: int) -> list[range]:
    units = -(-total // unit)
    counts = [max(int(units * weight / sum(weights)) - 1, least) for weight in weights]
    while sum(counts) > units:
        counts[counts.index(max(counts))] -= 1
    while sum(counts) < units:
        counts[min(range(len(counts)), key=lambda at: (counts[at] + 1) / weights[at])] += 1
    ends = [min(unit * end, total) for end in itertools.accumulate(counts, initial=0)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


@dataclass(frozen=True)
class _Raw:
    data: bytes

    def section(self) -> bytes:
        return self.data


@dataclass(frozen=True, eq=False)
class _FeedForward(FeedForward):
    scales: _Raw  # of `down`, which is transposed


@dataclass(frozen=True, eq=False)
class _Factors(Stage):
    masters: _Raw


def files(model: QuantisedModel, adapter: Adapter | None, own: Slice) -> list[tuple[bytes, bytes | None]]:
    """For each stage, its weights and its adapter."""
    heads, pairs = own.heads(model.shape), []
    parts = {"q": (None, heads), "o": (None, own.rows), "down": (own.hidden, None)}
    for index, whole in enumerate(model.stages):
        stage, masters = _sliced(whole, own, heads), b""
        for name in whole.adapted if adapter else ():
            masters += _factors(adapter, index, name, *parts.get(name, (None, own.hidden)))
        pairs.append(
            (stage.blob(), _Factors("", stage.header, _Raw(masters)).blob() if any(masters) else None)
        )
    return pairs


def _factors(
    adapter: Adapter | None, index: int, name: str, columns: range | None, rows: range | None
) -> bytes:
    """The rank, or 0 for a matrix without an adapter; then A, and the transpose of B."""
    if not adapter or name not in adapter.targets:
        return b"\0"
    a, b = (adapter.masters[tensor] for tensor in tensor_names(index, name))
    kept = (
        each if run is None else each[:, run.start : run.stop] for each, run in ((a, columns), (b.T, rows))
    )
    return bytes([adapter.rank]) + b"".join(
        (each.astype(int) + 32768).astype("<u2").tobytes() for each in kept
    )


def _rows(matrix: Matrix, run: range) -> Matrix:
    return Matrix(matrix.weights[run.start : run.stop], matrix.scales[run.start : run.stop], matrix.exponent)


def _sliced(stage: Stage, own: Slice, heads: range) -> Stage:
    old = stage.header

    def header(inner: range, kv_heads: int = 0) -> Header:
        sizes = (old.dim, len(inner), kv_heads, old.head_size, old.key_exponent, old.value_exponent)
        return Header(old.kind, old.follows_embedding, *sizes)

    if isinstance(stage, Embedding):
        return Embedding(stage.name, header(own.tokens), _rows(stage.table, own.tokens))
    if isinstance(stage, Head):
        classifier = stage.classifier and _rows(stage.classifier, own.tokens)
        return Head(stage.name, header(own.tokens), stage.norm, classifier)
    if isinstance(stage, Attention):
        keys = range(own.groups.start * old.head_size, own.groups.stop * old.head_size)
        q, k, v, o = map(_rows, (stage.q, stage.k, stage.v, stage.o), (heads, keys, keys, own.rows))
        return dataclasses.replace(stage, header=header(heads, len(own.groups)), q=q, k=k, v=v, o=o)
    assert isinstance(stage, FeedForward)
    turned = Matrix(stage.down.weights.T, np.zeros(old.inner, np.uint8), stage.down.exponent)
    matrices = (_rows(each, own.hidden) for each in (stage.gate, stage.up, turned))
    gate, up, down = matrices
    return _FeedForward(
        stage.name, header(own.hidden), stage.norm, gate, up, down, _Raw(stage.down.scales.tobytes())
    )
