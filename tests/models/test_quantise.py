from dataclasses import replace

import numpy as np
import pytest

from espflock.errors import UserError
from espflock.models.quantise import check_shape, outline, quantise
from espflock.models.stages.matrix import Layout
from tests.tiny import SHAPE, random_llama

LLAMA = random_llama()


def with_up(up):
    return replace(LLAMA, blocks=(LLAMA.blocks[0], replace(LLAMA.blocks[1], up=up)))


def test_stages_are_those_that_the_shape_names():
    made, planned = quantise(LLAMA), outline("", SHAPE)
    assert [(s.name, s.likeness) for s in made.stages] == [(s.name, s.likeness) for s in planned.stages]
    assert planned.stage_names[:3] == ("embedding", "attention 0", "feed-forward 0")


def test_each_weight_is_within_half_a_step_and_large_rows_use_the_whole_range():
    values = LLAMA.embedding * np.geomspace(1, 1e-4, SHAPE.vocabulary, dtype=np.float32)[:, None]
    matrix = Layout.quantise(values)
    steps = matrix.scales[:, None] * 2.0**matrix.exponent
    assert (np.abs(matrix.weights * steps - values) <= steps / 2).all()
    assert matrix.weights.min() >= -127
    assert np.abs(matrix.weights[:30]).max(axis=1).min() >= 120


def test_panels_are_laid_out_as_documented():
    matrix = Layout.quantise(LLAMA.embedding[:19, :21])
    stored = matrix.panels().ravel().astype(int) - 128
    i, j = np.indices((19, 21))
    assert np.array_equal(stored[i // 16 * 16 * 32 + 16 * j + i % 16], matrix.weights)
    assert np.count_nonzero(stored) == np.count_nonzero(matrix.weights)


def test_a_tied_head_stores_no_matrix():
    assert len(quantise(LLAMA).stages[-1].blob()) < 200


def test_identity_follows_the_float_model_and_nothing_else():
    sha256 = quantise(LLAMA).sha256
    up = LLAMA.blocks[1].up
    assert quantise(with_up(np.asfortranarray(up))).sha256 == sha256
    assert quantise(replace(LLAMA, shape=replace(SHAPE, max_context=7, tied=False))).sha256 == sha256
    assert quantise(with_up(np.nextafter(up, np.float32(9)))).sha256 != sha256
    assert quantise(replace(LLAMA, shape=replace(SHAPE, rope_base=1e5))).sha256 != sha256


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_an_impossible_weight_is_named(value):
    up = LLAMA.blocks[1].up.copy()
    up[3, 4] = value
    with pytest.raises(UserError, match="up of layer 1 holds a value"):
        quantise(with_up(up))


def test_a_matrix_of_the_wrong_size_is_named():
    with pytest.raises(UserError, match="up of layer 1 has shape"):
        quantise(with_up(LLAMA.blocks[1].down))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden": 8193}, "hidden size is 8193"),
        ({"dim": 0}, "width is 0"),
        ({"vocabulary": 200001}, "vocabulary is 200001"),
        ({"head_size": 7}, "is odd"),
        ({"kv_heads": 3}, "do not divide"),
        ({"kv_heads": 0}, "key heads is 0"),
        ({"heads": 34}, "key head is 17"),
        ({"rope_base": 0.0}, "RoPE base"),
        ({"norm_epsilon": float("nan")}, "epsilon"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused_without_its_weights(change, cause):
    with pytest.raises(UserError, match=cause):
        check_shape(replace(SHAPE, **change))
