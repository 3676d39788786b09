"""A Llama-style model in float, as every importer delivers it."""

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
