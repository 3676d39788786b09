"""Compares the integer gradient with the exact float one, for docs/reference/performance.md. Needs torch."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from espflock.data.corpus import Window
from espflock.models.adapter import Adapter
from espflock.models.llama import Floats, Llama
from espflock.models.quantise import with_rounded_weights
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.tasks import open_task
from espflock.tasks.task import ALL
from espflock.tasks.text import TextTask

WINDOWS = 32

Tensor = Any
Factors = Mapping[tuple[int, str], tuple[Tensor, Tensor]]  # A and B, by layer and matrix


def tensor(values: Floats) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def float_loss(llama: Llama, factors: Factors, window: Window) -> Tensor:
    shape, ids, count = llama.shape, torch.tensor(window.tokens), window.positions
    steps = shape.rope_base ** (-torch.arange(0, shape.head_size, 2).double() / shape.head_size)
    turns = torch.exp(1j * torch.arange(count)[:, None] * steps)

    def normed(x: Tensor, gain: Floats) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + shape.norm_epsilon) * tensor(gain)

    def project(x: Tensor, layer: int, name: str) -> Tensor:
        weights = tensor(getattr(llama.blocks[layer], name))
        if (layer, name) in factors:
            a, b = factors[layer, name]
            weights = weights + b @ a
        return x @ weights.T

    def by_head(x: Tensor) -> Tensor:
        heads = x.reshape(count, -1, shape.head_size).transpose(0, 1)
        return heads.repeat_interleave(shape.heads // len(heads), 0)

    def rotated(heads: Tensor) -> Tensor:
        return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    x = tensor(llama.embedding)[ids[:-1]]
    for layer, block in enumerate(llama.blocks):
        q, k, v = (by_head(project(normed(x, block.attention_gain), layer, name)) for name in "qkv")
        mixed = torch.nn.functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + project(mixed.transpose(0, 1).flatten(1), layer, "o")
        gate, up = (project(normed(x, block.feedforward_gain), layer, name) for name in ("gate", "up"))
        x = x + project(torch.nn.functional.silu(gate) * up, layer, "down")
    logits = normed(x, llama.final_gain) @ tensor(llama.classifier).T
    first = window.unscored
    return torch.nn.functional.cross_entropy(logits[first:], ids[first + 1 :], reduction="sum")


def gradients(llama: Llama, adapter: Adapter, window: Window) -> Any:
    """(layers, 2, masters): the float gradient, and the integer one."""
    adapted = [(stage, name) for stage in adapter.model.stages for name in stage.targeted(adapter.targets)]
    factors = {
        (stage.layer, name): tuple(
            torch.tensor(each, requires_grad=True) for each in adapter.factors(stage, name)
        )
        for stage, name in adapted
    }
    float_loss(llama, factors, window).backward()
    reference = adapter.model.reference(adapter)
    reference.learn(window.tokens, window.unscored)
    sums = {name: factor for stage in reference.body for name, factor in stage.factors.items()}
    layers: list[list[Any]] = [[] for _ in llama.blocks]
    for stage, matrix in adapted:
        a, b = (np.asarray(each.grad) for each in factors[stage.layer, matrix])
        for name, exact in zip(stage.tensor_names(matrix), (a, b.T / stage.gain(matrix)), strict=True):
            ours = np.ldexp(sums[name].gradient.ravel(), sums[name].exponent)
            layers[stage.layer].append([exact.ravel(), ours])
    return np.array([np.hstack(each) for each in layers])


def cosines(both: Any) -> Any:
    return both.prod(axis=-2).sum(axis=-1) / np.linalg.norm(both, axis=-1).prod(axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+", type=Path, help="checkpoints of one run in --mode pipeline")
    paths = parser.parse_args().adapters
    settings = Run.holding(paths[0])[0].record["settings"]
    given = {name: settings[name] for name in ("model", "tokenizer", "data", "val", "seed", "context")}
    task = open_task(given, Observer())
    assert isinstance(task, TextTask)
    windows = task.read().held_out[ALL][:WINDOWS]
    print(f"Each layer's cosine over {len(windows)} held-out windows, from the reference on this PC.")
    llama = task.model.source.llama
    by_name = {"float": llama, "int8": with_rounded_weights(llama, task.model)}
    for path in paths:
        adapter = Adapter.load(path, task.model)
        for name, weights in by_name.items():
            found = np.array([gradients(weights, adapter, window) for window in windows])
            mean, summed = cosines(found).mean(axis=0), cosines(found.sum(axis=0))
            print(f"{path.name}, {name} weights: mean {mean.round(4)}, of the sum {summed.round(4)}")


if __name__ == "__main__":
    main()
