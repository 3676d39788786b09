"""Turns a Llama in float into integer stages.

Only correctly rounded float operations are used, so every PC makes the same files.
"""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from espflock.errors import UserError
from espflock.models.llama import Block, Floats, Llama, Shape, block_sizes, peak, row_runs
from espflock.models.model import Model, stages_of
from espflock.models.stages import attention
from espflock.models.stages.matrix import MAX_WEIGHT, MAX_WIDTH, Layout
from espflock.models.stages.norm import LOG2_E, quantise_norm
from espflock.models.stages.spec import StageSpec
from espflock.progress import Observer
from flockcore.formats import Header

MAX_VOCABULARY = 200_000  # Even if all are equally likely, their probabilities then sum to under 2**31.
MAX_GROUP = 16  # Query heads that share a key.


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
    if not all(1 <= divisor < math.inf for divisor in shape.rope_divisors):
        problems.append("its RoPE scaling has a factor that is not 1 or more")
    if not 0 <= shape.norm_epsilon <= 1:
        problems.append(f"its norm epsilon is {shape.norm_epsilon}, and must be 0 to 1")
    return problems


def outline(name: str, shape: Shape, layout: type[Layout] = Layout) -> Model[Shape]:
    """Enough to plan with, even for a shape that has problems."""
    dim, size = shape.dim, shape.head_size
    headers = [Header("embedding", False, dim, shape.vocabulary)]
    for layer in range(shape.layers):
        headers.append(Header(shape.attention, layer == 0, dim, shape.heads * size, shape.kv_heads, size))
        headers.append(Header("feedforward", False, dim, shape.hidden))
    headers.append(Header("head", shape.tied, dim, shape.vocabulary))
    return Model(name, "", stages_of(headers, layout), shape)


def quantise(llama: Llama, observer: Observer | None = None) -> Model[Llama]:
    check_shape(shape := llama.shape)
    observer = observer or Observer()
    observer.phase("Rounding the weights", 2 * shape.layers + 2, "stages")
    sha256, table = _identity(llama), Layout.quantise(llama.embedding)
    stages = []
    for stage in outline("", shape).stages:
        sections: dict[str, Any] = {}
        if stage.kind == "embedding":
            sections["table"] = table
        elif isinstance(stage, attention.Spec):
            sections = _attention(stage, shape, llama.blocks[stage.layer])
        elif stage.kind == "feedforward":
            block = llama.blocks[stage.layer]
            sections["norm"] = quantise_norm(block.feedforward_gain, shape.norm_epsilon)
            sections |= {matrix: Layout.quantise(getattr(block, matrix)) for matrix in stage.layouts}
        elif stage.kind == "head":
            sections["norm"] = quantise_norm(llama.final_gain, shape.norm_epsilon, LOG2_E)
            sections["classifier"] = table if shape.tied else Layout.quantise(llama.classifier)
        stages.append(replace(stage, sections=sections))
        observer.advance(1)
    return Model("The model", sha256, tuple(stages), llama)


def _attention(stage: attention.Spec, shape: Shape, block: Block) -> dict[str, Any]:
    """Its sections. Also gives its header the exponents of the cache."""
    norm = quantise_norm(block.attention_gain, shape.norm_epsilon)
    q, v, o = map(Layout.quantise, (block.q, block.v, block.o))
    k = Layout.quantise(block.k, stage.gain("k"))
    rope = attention.rope_steps(shape)
    return stage.completed({"norm": norm, "rope": rope, "q": q, "k": k, "v": v, "o": o}, shape, block)


def _identity(llama: Llama) -> str:
    """Also checks every weight. The context is left out: formats disagree on it, and no result does."""
    shape = llama.shape
    dim, hidden, vocabulary = shape.dim, shape.hidden, shape.vocabulary

    def tensors() -> Iterator[tuple[str, Floats, tuple[int, ...]]]:
        yield "embedding", llama.embedding, (vocabulary, dim)
        for layer, block in zip(range(shape.layers), llama.blocks, strict=True):
            for name, size in block_sizes(shape).items():
                yield f"{name} of layer {layer}", getattr(block, name), size
        yield "final gain", llama.final_gain, (dim,)
        yield "classifier", llama.classifier, (vocabulary, dim)

    counts = (dim, hidden, shape.layers, shape.heads, shape.kv_heads, shape.head_size, vocabulary)
    digest = hashlib.sha256(struct.pack("<7I2f", *counts, shape.rope_base, shape.norm_epsilon))
    digest.update(np.array(shape.rope_divisors, "<f4").tobytes())
    for name, tensor, size in tensors():
        if tensor.shape != size:
            raise UserError(
                f"The model's {name} has shape {tensor.shape}, not {size}. Export the model again."
            )
        if not peak(tensor) <= MAX_WEIGHT:
            raise UserError(
                f"The model's {name} holds a value that is not a number, or beyond {MAX_WEIGHT:.0f}. "
                "The file is damaged or its training diverged; use another checkpoint."
            )
        for run in row_runs(tensor):
            digest.update(np.ascontiguousarray(tensor[run] + 0, "<f4").data)  # Adding 0 turns -0.0 into 0.0.
    return digest.hexdigest()


def with_rounded_weights(llama: Llama, model: Model[Any]) -> Llama:
    """The float model with the integer model's matrices, so that only the arithmetic differs."""

    def floats(stage: StageSpec, name: str) -> Floats:
        matrix = stage.matrices[name]
        values = np.ldexp(matrix.weights * matrix.scales[:, None].astype(float), matrix.exponent)
        return np.asarray(values / stage.gain(name), np.float32)

    embedding, *body, head = model.stages

    def rounded(layer: int, block: Block) -> Block:
        own = (stage for stage in body if stage.layer == layer)
        return replace(block, **{name: floats(stage, name) for stage in own for name in stage.adapted})

    return replace(
        llama.with_blocks(rounded),
        embedding=floats(embedding, "table"),
        classifier=floats(head, "classifier"),
    )
