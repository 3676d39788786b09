"""Turns a float model into integer stages, and those into stage files.

Only correctly rounded float operations are used, so every PC makes the same files.
"""

import hashlib
import math
import struct
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.models.llama import Block, Floats, Llama, Shape, block_sizes
from flockcore import formats
from flockcore.formats import ATTENTION, EMBEDDING, FEEDFORWARD, HEAD

MAX_WIDTH = 8192  # Beyond it, a product's inputs would have fewer than 10 bits.
MAX_VOCABULARY = 65535
MAX_GROUP = 16  # Query heads that share a key.
MAX_WEIGHT = 2.0**16  # Keeps every exponent far inside an int16.

_LOG2_E = 1.4426950408889634
_TWO_PI = Decimal("6.283185307179586476925286767")


def ceil_log2(count: int) -> int:
    return (count - 1).bit_length()


def input_bits(terms: int) -> int:
    """Of the inputs to a product with a base matrix, so that the sum stays below 2**30."""
    return min(14, 23 - ceil_log2(terms))


@dataclass(frozen=True, eq=False)
class Matrix:
    """Element (i, j) is `weights[i, j] * scales[i] * 2**exponent`."""

    weights: NDArray[np.int8]
    scales: NDArray[np.uint8]
    exponent: int

    def panels(self) -> NDArray[np.uint8]:
        """(panels, padded columns, 16), each byte a weight plus 128."""
        rows, columns = self.weights.shape
        full = np.pad(self.weights, ((0, -rows % 16), (0, -columns % 16))).view(np.uint8) ^ np.uint8(128)
        return np.ascontiguousarray(full.reshape(-1, 16, full.shape[1]).swapaxes(1, 2))

    def section(self) -> bytes:
        return struct.pack("<h", self.exponent) + self.scales.tobytes() + self.panels().tobytes()


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, with the mean taken over a power of two; `gain` and `epsilon` make up the difference."""

    gain: NDArray[np.int16]
    exponent: int
    epsilon: int  # Stands for `epsilon * 2**(15 + epsilon_exponent)`.
    epsilon_exponent: int

    def section(self) -> bytes:
        settings = (self.exponent, self.epsilon, self.epsilon_exponent, ceil_log2(len(self.gain)))
        return self.gain.astype("<i2").tobytes() + struct.pack("<4h", *settings)


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    header: formats.Header

    adapted: ClassVar[tuple[str, ...]] = ()  # The matrices that have an adapter, in the blob's order.

    @property
    def kind(self) -> str:
        return self.header.kind

    def blob(self) -> bytes:
        """The stage file. Its sections are the fields that a kind adds, in order."""
        parts = [getattr(self, field.name) for field in fields(self)[2:]]
        body = b"".join(
            part.astype("<u4").tobytes() if isinstance(part, np.ndarray) else part.section()
            for part in parts
            if part is not None
        )
        h = self.header
        sizes = (h.dim, h.inner, h.kv_heads, h.head_size, h.key_exponent, h.value_exponent)
        header = struct.pack(
            formats.HEADER, formats.STAGE_MAGIC, formats.KINDS.index(h.kind), h.follows_embedding, *sizes
        )
        return header + formats.checksum(header) + body + formats.checksum(body)


@dataclass(frozen=True, eq=False)
class Embedding(Stage):
    table: Matrix


@dataclass(frozen=True, eq=False)
class Attention(Stage):
    norm: Norm
    steps: NDArray[np.int64]  # Each RoPE pair's angle a position, in 2**-30 turns.
    q: Matrix
    k: Matrix  # Carries log2(e) / sqrt(head size), so that scores are base 2.
    v: Matrix
    o: Matrix

    adapted = ("q", "o")


@dataclass(frozen=True, eq=False)
class FeedForward(Stage):
    norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix

    adapted = ("gate", "up", "down")


@dataclass(frozen=True, eq=False)
class Head(Stage):
    norm: Norm  # Carries log2(e), so that logits are base 2.
    classifier: Matrix | None  # None when tied to the embedding.


@dataclass(frozen=True, eq=False)
class QuantisedModel:
    shape: Shape
    sha256: str  # Of the float model, so it outlives any change of the integer scheme.
    stages: tuple[Stage, ...]


def stage_kinds(shape: Shape) -> list[tuple[str, str]]:
    """Each stage's name and kind."""
    blocks = [
        stage
        for layer in range(shape.layers)
        for stage in ((f"attention {layer}", ATTENTION), (f"feed-forward {layer}", FEEDFORWARD))
    ]
    return [("embedding", EMBEDDING), *blocks, ("head", HEAD)]


def check_shape(shape: Shape) -> None:
    if problems := shape_problems(shape):
        raise UserError(f"This model cannot run in 32-bit integers: {problems[0]}. Use another model.")


def shape_problems(shape: Shape) -> list[str]:
    limits = {
        "width": (shape.dim, MAX_WIDTH),
        "hidden size": (shape.hidden, MAX_WIDTH),
        "head size": (shape.head_size, MAX_WIDTH),
        "width of all heads": (shape.heads * shape.head_size, MAX_WIDTH),
        "vocabulary": (shape.vocabulary, MAX_VOCABULARY),
        "number of layers": (shape.layers, 120),
        "number of key heads": (shape.kv_heads, shape.heads),
        "number of heads to a key head": (shape.heads // max(shape.kv_heads, 1), MAX_GROUP),
    }
    problems = [
        f"its {name} is {value}, and must be 1 to {limit}"
        for name, (value, limit) in limits.items()
        if not 1 <= value <= limit
    ]
    if shape.head_size % 2:
        problems.append(f"its head size, {shape.head_size}, is odd, and RoPE turns pairs")
    if shape.kv_heads > 0 and shape.heads % shape.kv_heads:
        problems.append(f"its {shape.heads} heads do not divide among {shape.kv_heads} key heads")
    if not 1 <= shape.rope_base < math.inf:
        problems.append(f"its RoPE base is {shape.rope_base}, and must be 1 or more")
    if not 0 <= shape.norm_epsilon <= 1:
        problems.append(f"its norm epsilon is {shape.norm_epsilon}, and must be 0 to 1")
    return problems


def quantise(llama: Llama) -> QuantisedModel:
    shape = llama.shape
    check_shape(shape)
    names = (name for name, _ in stage_kinds(shape))
    sha256 = _identity(llama)
    header = formats.Header(EMBEDDING, False, shape.dim, shape.vocabulary)
    stages: list[Stage] = [Embedding(next(names), header, quantise_matrix(llama.embedding))]
    for layer, block in enumerate(llama.blocks):
        stages.append(_attention(next(names), shape, block, first=layer == 0))
        header = formats.Header(FEEDFORWARD, False, shape.dim, shape.hidden)
        matrices = map(quantise_matrix, (block.gate, block.up, block.down))
        stages.append(FeedForward(next(names), header, _norm(shape, block.feedforward_gain), *matrices))
    header = formats.Header(HEAD, shape.tied, shape.dim, shape.vocabulary)
    classifier = None if shape.tied else quantise_matrix(llama.classifier)
    stages.append(Head(next(names), header, _norm(shape, llama.final_gain, _LOG2_E), classifier))
    return QuantisedModel(shape, sha256, tuple(stages))


def quantise_matrix(matrix: Floats, factor: float = 1.0) -> Matrix:
    """Scales are rounded up before the weights are rounded, so their 8 bits add no error."""
    values = matrix.astype(np.float64) * factor
    steps = np.abs(values).max(axis=1) / 127
    exponent = _exponent(steps.max(), 255)
    scales = np.clip(np.ceil(np.ldexp(steps, -exponent)), 1, 255)
    weights = np.rint(np.ldexp(values, -exponent) / scales[:, None])
    return Matrix(weights.astype(np.int8), scales.astype(np.uint8), exponent)


def _exponent(largest: float, limit: int) -> int:
    """The lowest at which `largest` is below `limit`."""
    return math.frexp(max(largest, 2.0**-200) / limit)[1]


def _norm(shape: Shape, gain: Floats, factor: float = 1.0) -> Norm:
    share = shape.dim / 2 ** ceil_log2(shape.dim)
    values = gain.astype(np.float64) * (factor * math.sqrt(share))
    exponent = _exponent(np.abs(values).max(), 32767)
    epsilon = float(np.float32(shape.norm_epsilon)) * share
    scale = _exponent(epsilon, 32767)
    mantissas = np.rint(np.ldexp(values, -exponent)).astype(np.int16)
    return Norm(mantissas, exponent, round(math.ldexp(epsilon, -scale)), scale - 15)


def _attention(name: str, shape: Shape, block: Block, first: bool) -> Attention:
    size = shape.head_size
    norm = _norm(shape, block.attention_gain)
    q, v, o = map(quantise_matrix, (block.q, block.v, block.o))
    k = quantise_matrix(block.k, _LOG2_E / math.sqrt(size))
    base = Decimal(float(np.float32(shape.rope_base)))
    steps = np.array(
        [round(2**30 / _TWO_PI / base ** (Decimal(i) / size)) for i in range(0, size, 2)], np.int64
    )
    exponents = _cache_exponent(k, norm, together=2), _cache_exponent(v, norm, together=1)
    header = formats.Header(ATTENTION, first, shape.dim, shape.heads * size, shape.kv_heads, size, *exponents)
    return Attention(name, header, norm, steps, q, k, v, o)


def _cache_exponent(matrix: Matrix, norm: Norm, together: int) -> int:
    """One at which any output fits an int16, even after RoPE has mixed `together` rows.

    The norm's output has a known length, so the Cauchy-Schwarz inequality bounds each output.
    """
    dim = len(norm.gain)
    gained = matrix.weights.astype(np.int64) * norm.gain
    squares = (gained * gained).sum(axis=1) * matrix.scales.astype(np.float64) ** 2
    bound = math.sqrt(squares.reshape(-1, together).sum(axis=1).max() * 2 ** ceil_log2(dim))
    # The highest exponent that the product can have after RoPE: the shift into the cache is to the right.
    highest = 15 + ceil_log2(dim) // 2 + 2 - input_bits(dim) + 8 + 1
    return max(_exponent(bound, 32000), highest + 1) + matrix.exponent + norm.exponent


def _identity(llama: Llama) -> str:
    """Also checks every weight. The context is left out: formats disagree on it, and no result does."""
    shape = llama.shape
    dim, hidden, vocabulary, sizes = shape.dim, shape.hidden, shape.vocabulary, block_sizes(shape)
    tensors: list[tuple[str, Floats, tuple[int, ...]]] = [("embedding", llama.embedding, (vocabulary, dim))]
    for layer, block in zip(range(shape.layers), llama.blocks, strict=True):
        tensors += [(f"{name} of layer {layer}", getattr(block, name), size) for name, size in sizes.items()]
    tensors += [("final gain", llama.final_gain, (dim,)), ("classifier", llama.classifier, (vocabulary, dim))]

    counts = (dim, hidden, shape.layers, shape.heads, shape.kv_heads, shape.head_size, vocabulary)
    digest = hashlib.sha256(struct.pack("<7I2f", *counts, shape.rope_base, shape.norm_epsilon))
    for name, tensor, size in tensors:
        if tensor.shape != size:
            raise UserError(
                f"The model's {name} has shape {tensor.shape}, not {size}. Export the model again."
            )
        if not np.abs(tensor).max() <= MAX_WEIGHT:
            raise UserError(
                f"The model's {name} holds a value that is not a number, or beyond {MAX_WEIGHT:.0f}. "
                "The file is damaged or its training diverged; use another checkpoint."
            )
        digest.update((tensor + 0).astype("<f4").tobytes())  # Adding 0 turns -0.0 into 0.0.
    return digest.hexdigest()
