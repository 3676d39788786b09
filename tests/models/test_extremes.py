"""Weights chosen to overflow, at the limits of `check_shape`. The reference asserts every word's range."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from espflock.models.adapter import MASTER_LIMIT, Adapter
from espflock.models.float_reference import FloatReference
from espflock.models.llama import BIASED, NORMED
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.models.reference.fixed import LOSS_ONE
from espflock.models.stages.matrix import MAX_WEIGHT, MAX_WIDTH, input_bits
from tests.tiny import random_llama, tiny_shape

SMALL = {"dim": 4, "hidden": 4, "heads": 2, "kv_heads": 1, "layers": 1, "vocabulary": 8, "tied": False}
SHAPES = [
    {"vocabulary": 65535},
    {"hidden": MAX_WIDTH},
    {"dim": MAX_WIDTH, "head_size": 2, "norm_epsilon": 0.0},
    {"dim": 4097, "head_size": 2, "norm_epsilon": 1.0},
    {"head_size": 512, "heads": 16, "rope_base": 1.0},
    {"head_size": 2, "heads": 256, "kv_heads": 16},
    {"dim": 1, "hidden": 1, "head_size": 2, "rope_base": 1e12},
    {"dim": 513, "hidden": 257, "head_size": 130},
    {"head_size": 512, "heads": 16, "attention": BIASED},
    {"head_size": MAX_WIDTH, "heads": 1, "attention": NORMED, "norm_epsilon": 0.0},
    {"head_size": 2, "attention": NORMED},
]


def one_outlier(array, rng):
    array.flat[rng.integers(array.size)] = MAX_WEIGHT
    return array


WEIGHTS = {
    "largest": lambda array, rng: MAX_WEIGHT,
    "rank one": lambda array, rng: -((-1.0) ** np.indices(array.shape).sum(axis=0)),
    "one outlier": one_outlier,
    "rows far apart": lambda array, rng: (np.sign(array).T * 2.0 ** rng.integers(-9, 1, len(array))).T,
    "smallest": lambda array, rng: np.sign(array) * 1e-38,
    "zero": lambda array, rng: 0,
}


def hostile_model(shape, kinds, seed=0):
    llama, rng = random_llama(tiny_shape(**SMALL | shape), seed), np.random.default_rng(seed)
    layers = (array for block in llama.blocks for array in vars(block).values())
    for array in (llama.embedding, llama.final_gain, llama.classifier, *layers):
        array[...] = WEIGHTS[rng.choice(kinds)](array, rng)
    return quantise(llama)


def trains_in_range(model, tokens):
    adapter = Adapter.fresh(model, 16, 0)
    masters = {name: np.full_like(values, MASTER_LIMIT) for name, values in adapter.masters.items()}
    losses = Reference(model, replace(adapter, masters=masters)).train(tokens, 65535)
    return len(losses) == len(tokens) - 1 and 0 <= min(losses) <= max(losses) < 190 * LOSS_ONE


def test_a_base_product_stays_within_30_bits_at_every_row_length():
    """An odd input of n bits is at most 2**n + 1 from zero, and a weight at most 127."""
    assert all(127 * (2 ** input_bits(terms) + 1) * terms < 2**30 for terms in range(1, MAX_WIDTH + 1))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_hostile_weights_stay_within_32_bits(shape):
    for kinds in [["largest"], ["rank one"], ["one outlier"], list(WEIGHTS)]:
        assert trains_in_range(hostile_model(shape, kinds), [1, 2, 3, 3]), kinds


def test_the_deepest_model_stays_within_32_bits():
    assert trains_in_range(hostile_model({"layers": 120}, ["largest"]), [1, 2, 3])


@pytest.mark.parametrize(("base", "size"), [*itertools.product([1.0, 500.0, 5e6], [2, 30, 256])])
def test_any_rope_base_and_head_size_follows_the_float_model(base, size):
    llama = random_llama(tiny_shape(layers=1, heads=2, head_size=size, rope_base=base))
    tokens = [token * 37 % 320 for token in range(48)]

    def error(against):
        losses = np.array(Reference(quantise(llama)).score(tokens)[0]) / LOSS_ONE
        return np.abs(losses - FloatReference(against).score(tokens)[0]).mean()

    assert error(llama) < 0.02
    if size > 2:  # the first pair turns alike at any base
        assert error(replace(llama, shape=replace(llama.shape, rope_base=1e4))) > 0.02
