"""A Llama-style model in float, as every importer delivers it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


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
class Llama:
    shape: Shape
    embedding: Floats  # (vocabulary, dim)
    blocks: tuple[Block, ...]
    final_gain: Floats
    classifier: Floats  # the same array as `embedding` when tied


def block_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Of each field of a Block."""
    dim, hidden = shape.dim, shape.hidden
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    return {
        "attention_gain": (dim,),
        "q": (queries, dim),
        "k": (keys, dim),
        "v": (keys, dim),
        "o": (dim, queries),
        "feedforward_gain": (dim,),
        "gate": (hidden, dim),
        "up": (hidden, dim),
        "down": (dim, hidden),
    }


def parameter_count(shape: Shape) -> int:
    block = sum(map(math.prod, block_sizes(shape).values()))
    return shape.layers * block + shape.dim + (1 if shape.tied else 2) * shape.vocabulary * shape.dim
