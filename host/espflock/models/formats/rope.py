"""RoPE scaling. Within a model's context, each kind only divides each pair's frequency by a constant.

Decimal arithmetic makes those constants the same on every PC.
"""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from espflock.models.formats.checkpoint import Settings, unsupported
from espflock.models.llama import Shape, frequencies

_ORIGINAL = "original_max_position_embeddings"
# Each kind by its name in `transformers`, with its settings.
_KINDS = {
    "default": (),
    "dynamic": (),  # it begins only beyond the context
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}
_OF_ALL = ("rope_type", "type", "rope_theta", "factor", "finetuned", "partial_rotary_factor", _ORIGINAL)


class Scaling(NamedTuple):
    divisors: tuple[float, ...]
    context: int  # within which they hold
    factor: float = 1  # of attention's scores


def divisors_of(values: Iterable[Decimal | float]) -> tuple[float, ...]:
    """In 32 bits, as GGUF has them, and none if they change nothing."""
    divisors = tuple(float(np.float32(float(value))) for value in values)
    return divisors if set(divisors) != {1} else ()


def scaling(rope: Settings, shape: Shape) -> Scaling:
    """`rope` has the keys of a config.json's `rope_scaling`."""
    key = "rope_type" if rope.values.get("rope_type") else "type"
    rope.require(key, "a kind of RoPE scaling", *_KINDS)
    kind, context, pairs = rope.values.get(key) or "default", shape.max_context, shape.head_size // 2
    rope.require("partial_rotary_factor", "RoPE on part of each head", 1)
    for name in sorted(rope.values.keys() - {*_OF_ALL, *_KINDS[kind]}):
        rope.require(name, "an unknown setting of RoPE")
    if kind == "default":
        rope.require("factor", "RoPE scaling of no stated kind", 1)
    if kind in ("default", "dynamic") or shape.rope_base <= 1:  # `check_shape` may refuse the base
        rope.require(key, "RoPE scaling with a base of 1 or less", "default", "dynamic")
        return Scaling((), context)
    original = rope.count(_ORIGINAL, context)
    factor = _positive(rope, "factor", context / original if kind in ("yarn", "longrope") else None)
    if kind == "linear":
        return Scaling(divisors_of([factor] * pairs), context)
    if kind == "longrope":
        return _by_lists(rope, shape, original, factor)
    kept = _kept_by_yarn(rope, shape, original) if kind == "yarn" else _kept_by_llama3(rope, shape, original)
    shares = (min(max(each, Decimal(0)), Decimal(1)) for each in kept)
    divisors = divisors_of(1 / (share + (1 - share) / factor) for share in shares)
    usual = 1 + max(factor, Decimal(1)).ln() / 10 if kind == "yarn" else 1
    return Scaling(divisors, context, rope.number("attention_factor", float(usual)) ** 2)


def _kept_by_llama3(rope: Settings, shape: Shape, original: int) -> list[Decimal]:
    """The share of each frequency that is not scaled, by its turns in the original context."""
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    width = max(high - low, Decimal("1e-9"))
    return [(original * each - low) / width for each in frequencies(shape.rope_base, shape.head_size)]


def _kept_by_yarn(rope: Settings, shape: Shape, original: int) -> list[Decimal]:
    """The same, between the pairs that make `beta_fast` and `beta_slow` turns."""
    size, turns = shape.head_size, original * frequencies(shape.rope_base, 2)[0]
    low, high = (
        size * (turns / _positive(rope, key, usual)).ln() / 2 / Decimal(shape.rope_base).ln()
        for key, usual in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(size - 1))
    return [1 - (pair - low) / (high - low or Decimal("0.001")) for pair in range(size // 2)]


def _by_lists(rope: Settings, shape: Shape, original: int, factor: Decimal) -> Scaling:
    """Beyond the original context another list holds, even for keys that are in the cache."""
    short = rope.values.get("short_factor")
    if not isinstance(short, list) or len(short) != shape.head_size // 2:
        raise unsupported(rope.path, "a `short_factor` that is not one number for each pair of RoPE")
    divisors = divisors_of(
        Settings(rope.path, {"short_factor": each}).number("short_factor") for each in short
    )
    usual = (1 + max(factor, Decimal(1)).ln() / Decimal(max(original, 2)).ln()).sqrt()
    context = (
        shape.max_context if short == rope.values.get("long_factor") else min(original, shape.max_context)
    )
    return Scaling(divisors, context, rope.number("attention_factor", float(usual)) ** 2)


def _positive(rope: Settings, key: str, default: float | None = None) -> Decimal:
    if not (value := rope.number(key, default)):
        rope.require(key, "RoPE scaling by zero")
    return Decimal(value)


def as_config(shape: Shape) -> dict[str, object] | None:
    """The `rope_scaling` that gives `transformers` the same frequencies."""
    if len(distinct := set(shape.rope_divisors)) < 2:
        return {"rope_type": "linear", "factor": distinct.pop()} if distinct else None
    lists = dict.fromkeys(("short_factor", "long_factor"), shape.rope_divisors)
    return {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": 1.0,
        _ORIGINAL: shape.max_context,
        **lists,
    }
