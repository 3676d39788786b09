"""A Llama-style model in float, as every importer delivers it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LARGE = 8_000_000  # parameters, from which the PC saves memory and time

_TWO_PI = Decimal("6.283185307179586476925286767")


@dataclass(frozen=True)
class Shape:
    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_context: int
    tied: bool
    rope_base: float = 10000.0
    norm_epsilon: float = 1e-5
    rope_divisors: tuple[float, ...] = ()  # of each pair's frequency, if RoPE is scaled
    attention: str = "attention"  # its kind of stage, which is a key of BLOCKS


@dataclass(frozen=True)
class Block:
    """Matrices are (outputs, inputs). RoPE turns adjacent pairs of `q` and `k` rows."""

    attention_gain: Floats
    q: Floats
    k: Floats
    v: Floats
    o: Floats
    feedforward_gain: Floats
    gate: Floats
    up: Floats
    down: Floats


@dataclass(frozen=True)
class BiasedBlock(Block):
    q_bias: Floats
    k_bias: Floats
    v_bias: Floats
    o_bias: Floats


@dataclass(frozen=True)
class NormedBlock(Block):
    """Each head's query and key pass through an RMSNorm before RoPE. All heads share these gains."""

    q_gain: Floats
    k_gain: Floats


BIASED, NORMED = "biased_attention", "normed_attention"
BLOCKS: dict[str, type[Block]] = {Shape.attention: Block, BIASED: BiasedBlock, NORMED: NormedBlock}


@dataclass(frozen=True)
class Llama:
    shape: Shape
    embedding: Floats  # (vocabulary, dim)
    blocks: Sequence[Block]
    final_gain: Floats
    classifier: Floats  # the same array as `embedding` when tied

    def with_blocks(self, change: Callable[[int, Block], Block]) -> "Llama":
        """`change` takes a layer's number and its block."""
        return replace(self, blocks=blocks_of(self.shape, lambda layer: change(layer, self.blocks[layer])))


def blocks_of(shape: Shape, make: Callable[[int], Block]) -> Sequence[Block]:
    """Those of a large model are made whenever they are asked for, so that few are in memory at once."""
    return _LazyBlocks(shape.layers, make) if is_large(shape) else tuple(map(make, range(shape.layers)))


class _LazyBlocks(Sequence[Block]):
    def __init__(self, layers: int, make: Callable[[int], Block]) -> None:
        self._layers, self._make = range(layers), functools.lru_cache(1)(make)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Block]:
        return map(self._make, self._layers)

    def __getitem__(self, index: int | slice) -> Any:
        layers = self._layers[index]
        return self._make(layers) if isinstance(layers, int) else tuple(map(self._make, layers))


def block_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Of each field of a Block."""
    dim, hidden = shape.dim, shape.hidden
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    sizes: dict[str, tuple[int, ...]] = {
        "attention_gain": (dim,),
        "q": (queries, dim),
        "k": (keys, dim),
        "v": (keys, dim),
        "o": (dim, queries),
        "feedforward_gain": (dim,),
        "gate": (hidden, dim),
        "up": (hidden, dim),
        "down": (dim, hidden),
        **{"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,), "o_bias": (dim,)},
        **{"q_gain": (shape.head_size,), "k_gain": (shape.head_size,)},
    }
    return {field.name: sizes[field.name] for field in fields(BLOCKS[shape.attention])}


def frequencies(base: float, head_size: int) -> list[Decimal]:
    """Of each pair of RoPE before any scaling, in turns a position."""
    exact = Decimal(float(np.float32(base)))
    return [1 / _TWO_PI / exact ** (Decimal(i) / head_size) for i in range(0, head_size, 2)]


def with_scores_times(llama: Llama, factor: float) -> Llama:
    """Of attention's scores. The queries carry it."""
    names = {BIASED: ("q", "q_bias"), NORMED: ("q_gain",)}.get(llama.shape.attention, ("q",))
    if factor == 1:
        return llama
    return llama.with_blocks(
        lambda _, block: replace(block, **{n: getattr(block, n) * factor for n in names})
    )


def is_large(shape: Shape) -> bool:
    return parameter_count(shape) >= LARGE


def row_runs(matrix: NDArray[Any]) -> list[slice]:
    """Runs of rows that stay in the processor's cache, even as float64."""
    step = max((1 << 18) // max(math.prod(matrix.shape[1:]), 1), 1)
    return [slice(first, first + step) for first in range(0, len(matrix), step)]


def peak(tensor: Floats) -> float:
    """The largest magnitude, or NaN if there is one. It takes no copy."""
    return float(np.maximum(tensor.max(), -tensor.min()))


def parameter_count(shape: Shape) -> int:
    block = sum(map(math.prod, block_sizes(shape).values()))
    return shape.layers * block + shape.dim + (1 if shape.tied else 2) * shape.vocabulary * shape.dim
