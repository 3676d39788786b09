"""The same model, with outlier channels evened out so that int8 holds its matrices.

A row of weights has one scale, so one large column leaves few bits for the others. Dividing a column and
multiplying the gain or the row that feeds it changes no output. Powers of two round nothing.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from espflock.models.llama import Block, Floats, Llama, Shape

_FEWEST_DOUBLINGS = 3  # a trained model's columns differ by less, and evening those out does harm
_MOST_DOUBLINGS = 16

Sizes = NDArray[np.float64]


def rescaled(llama: Llama) -> Llama:
    blocks = tuple(_feedforward(_attention(block, llama.shape)) for block in llama.blocks)
    if llama.shape.tied:  # the embedding's columns pass through norms, which would change
        return replace(llama, blocks=blocks)
    factors = _factors(_columns(llama.classifier))
    return replace(
        llama, blocks=blocks, final_gain=llama.final_gain * factors, classifier=llama.classifier / factors
    )


def _attention(block: Block, shape: Shape) -> Block:
    def shared(sizes: Sizes, together: int = 1) -> Sizes:
        """The largest of each channel of a key head, over its query heads and `together` neighbours."""
        grouped = sizes.reshape(shape.kv_heads, -1, shape.head_size // together, together)
        largest: Sizes = grouped.max(axis=(1, 3)).repeat(together)
        return largest

    def spread(factors: Floats) -> Floats:
        return factors.reshape(shape.kv_heads, -1).repeat(shape.heads // shape.kv_heads, axis=0).ravel()

    values = _factors(shared(_columns(block.o)))
    # RoPE mixes pairs of rows. Queries and keys get half of their difference each.
    keys = _factors(np.sqrt(shared(_columns(block.q.T), 2) / shared(_columns(block.k.T), 2)))
    q, k, v = block.q / spread(keys)[:, None], block.k * keys[:, None], block.v * values[:, None]
    inputs = _factors(np.max([_columns(each) for each in (q, k, v)], axis=0))
    gain, o = block.attention_gain * inputs, block.o / spread(values)
    return replace(block, attention_gain=gain, q=q / inputs, k=k / inputs, v=v / inputs, o=o)


def _feedforward(block: Block) -> Block:
    hidden = _factors(_columns(block.down))
    up, down = block.up * hidden[:, None], block.down / hidden
    inputs = _factors(np.maximum(_columns(block.gate), _columns(up)))
    gain = block.feedforward_gain * inputs
    return replace(block, feedforward_gain=gain, gate=block.gate / inputs, up=up / inputs, down=down)


def _columns(matrix: Floats) -> Sizes:
    """Each one's largest weight over the usual one, with all rows made alike. No sum, so no PC differs."""
    magnitudes = np.abs(matrix)
    rows = np.median(magnitudes, axis=1, keepdims=True)
    sizes = (magnitudes / np.where(rows > 0, rows, np.inf)).max(axis=0).astype(np.float64)
    usual = np.median(sizes) or 1.0
    return np.where(sizes > 0, sizes / usual, 1)


def _factors(sizes: Sizes) -> Floats:
    """For an outlier, the power of two that brings it within a factor of 2 of the usual size."""
    exponents = np.frexp(sizes)[1]
    doublings = np.clip(exponents - (exponents > 0), -_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    doublings[np.abs(doublings) < _FEWEST_DOUBLINGS] = 0
    return np.asarray(np.ldexp(1.0, doublings), np.float32)
