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
    """With the model's own float weights, so the error of rounding them to int8 counts too."""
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
    return torch.nn.functional.cross_entropy(logits[window.unscored :], ids[window.unscored + 1 :])


def cosines(llama: Llama, adapter: Adapter, window: Window) -> list[float]:
    """For each layer, between its two gradients by all its masters."""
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
    products = np.zeros((len(llama.blocks), 2, 2))
    for stage, matrix in adapted:
        a, b = (np.asarray(each.grad) for each in factors[stage.layer, matrix])
        for name, exact in zip(stage.tensor_names(matrix), (a, b.T / stage.gain(matrix)), strict=True):
            both = np.stack([exact.ravel(), np.ldexp(sums[name].gradient.ravel(), sums[name].exponent)])
            products[stage.layer] += both @ both.T
    return [*products[:, 0, 1] / np.sqrt(products[:, 0, 0] * products[:, 1, 1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+", type=Path, help="checkpoints of one run in --mode pipeline")
    paths = parser.parse_args().adapters
    settings = Run.holding(paths[0])[0].record["settings"]
    given = {name: settings[name] for name in ("model", "tokenizer", "data", "val", "seed", "context")}
    task = open_task(given, Observer())
    assert isinstance(task, TextTask)
    windows = task.read().held_out[ALL][:WINDOWS]
    print(f"Each layer's mean cosine over {len(windows)} held-out windows, from the reference on this PC.")
    for path in paths:
        adapter = Adapter.load(path, task.model)
        found = np.array([cosines(task.model.source.llama, adapter, window) for window in windows])
        means = " ".join(f"{each:.4f}" for each in found.mean(axis=0))
        print(f"{path.name}: {means}; the lowest of any window is {found.min():.3f}", flush=True)


if __name__ == "__main__":
    main()
