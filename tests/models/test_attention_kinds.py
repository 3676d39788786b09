"""Attention with biases or with norms on its heads, and scaled RoPE: in integers against float."""

from dataclasses import replace

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.defaults import PROJECTIONS
from espflock.errors import UserError
from espflock.models.adapter import MASTER_LIMIT, Adapter
from espflock.models.calibration import narrowed
from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from espflock.models.formats.checkpoint import pairs_to_halves, reordered, zero_biases
from espflock.models.formats.gguf_model import NAMING
from espflock.models.kernel_costs import CALLS_A_RUN, sequencing
from espflock.models.language import open_language_model, rescaled
from espflock.models.llama import BIASED, NORMED
from espflock.models.quantise import quantise, with_rounded_weights
from espflock.models.reference import Reference
from espflock.models.reference.fixed import LOSS_ONE
from espflock.progress import Observer
from tests.firmware.test_stages import EXTREMES, check_against_reference, each_matrix
from tests.models import test_cost
from tests.models.test_reference import TOKENS, with_random_b
from tests.modes.test_tensor import agrees, every_board, noisy_adapter  # noqa: F401
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_gguf

DIVISORS = (1.0, 1.5, 8.0, 8.0)
SHAPES = {
    "biases": tiny_shape(attention=BIASED),
    "norms": tiny_shape(attention=NORMED, head_size=12),
    "scaled": tiny_shape(rope_divisors=DIVISORS),
}


def with_outliers(kind):
    """Heads as large as Qwen's, with vectors that are a hundred times the rest in RoPE's slowest pairs."""
    heads, size = (14, 64) if kind == BIASED else (4, 128)
    llama = random_llama(tiny_shape(dim=128, heads=heads, head_size=size, rope_base=1e6, attention=kind))
    for block in llama.blocks:
        if kind == BIASED:
            block.k_bias.reshape(-1, size)[:, -4:] = [130, -90, 60, -150]
            block.q_bias.reshape(-1, size)[:, -4:] = [80, 30, -50, 20]
        else:
            block.k_gain[[-1, -7]] *= 100
            block.q_gain[[-1, -7]] /= 20
    return llama


LLAMAS = {name: random_llama(shape) for name, shape in SHAPES.items()}
LLAMAS |= {"large biases": with_outliers(BIASED), "large gains": with_outliers(NORMED)}


@pytest.mark.parametrize("name", LLAMAS)
def test_losses_follow_the_float_model_with_and_without_an_adapter(name):
    model = quantise(LLAMAS[name])
    llama = with_rounded_weights(LLAMAS[name], model)
    adapter = with_random_b(Adapter.fresh(model, 4, 0, PROJECTIONS))
    for integer, floats in ((Reference(model), llama), (Reference(model, adapter), adapter.merged(llama))):
        errors = np.array(integer.score(TOKENS)[0]) / LOSS_ONE - FloatReference(floats).score(TOKENS)[0]
        assert np.abs(errors).mean() < (0.01 if name in SHAPES else 0.02)


@pytest.mark.parametrize("name", ["biases", "norms"])
def test_gradients_are_those_of_the_float_model(name):
    """Along each of the first layer's gradients and across it, the float loss has the slope that they say."""
    model, tokens, rng = quantise(LLAMAS[name]), TOKENS[:17], np.random.default_rng(0)
    llama = with_rounded_weights(LLAMAS[name], model)
    adapter = with_random_b(Adapter.fresh(model, 1, 0, PROJECTIONS))
    (reference := Reference(model, adapter)).learn(tokens, 12)

    def loss(tensor, change):
        changed = replace(adapter, masters=adapter.masters | {tensor: adapter.masters[tensor] + change})
        return FloatReference(changed.merged(llama)).score(tokens)[0][12:].sum()

    for tensor, factor in reference.body[1].factors.items():
        ours = np.ldexp(factor.gradient, factor.exponent).reshape(adapter.masters[tensor].shape) * np.log(2)
        for way in (ours, *rng.normal(size=(3, *ours.shape))):
            way = way / np.linalg.norm(way)
            slope = (loss(tensor, 400 * way) - loss(tensor, -400 * way)) / 800 * 2**14
            assert slope == pytest.approx((ours * way).sum(), abs=0.02 * np.linalg.norm(ours)), tensor


@pytest.mark.parametrize("name", ["biases", "norms"])
def test_rescaling_changes_no_logit(name):
    llama = random_llama(SHAPES[name])
    for block in llama.blocks:
        block.o[:, 3] *= 100
        block.q[5] *= 1000
    ours, even = (FloatReference(each).logits(TOKENS) for each in (llama, rescaled(llama)))
    assert not np.array_equal(rescaled(llama).blocks[0].v, llama.blocks[0].v)
    np.testing.assert_allclose(even, ours, atol=1e-4)


def as_gguf(path, name):
    """As llama.cpp's converter writes such a model."""
    llama, tokenizer = LLAMAS[name], tiny_tokenizer()
    if name == "scaled":
        return write_gguf(path, llama, tokenizer, tensors={"rope_freqs.weight": np.float32(DIVISORS)})
    settings = {"general.architecture": {"biases": "qwen2", "norms": "qwen3"}[name]}
    return write_gguf(path, reordered(llama, pairs_to_halves), tokenizer, settings=settings)


@pytest.mark.parametrize(
    ("name", "lacking"), [("biases", "biases"), ("norms", "norms"), ("scaled", "scaled")]
)
def test_a_model_keeps_its_hash_from_gguf_to_peft_and_llama2c_refuses_it(tmp_path, name, lacking):
    model = open_language_model(path := as_gguf(tmp_path / "m.gguf", name))
    assert model.sha256 == quantise(LLAMAS[name]).sha256
    Adapter.fresh(model, 2, 0).save(tmp_path / "adapter")
    base = api.export(path, tmp_path / "out", format="peft", adapter=tmp_path / "adapter")["base"]
    assert open_language_model(base).sha256 == model.sha256
    with pytest.raises(UserError, match=f"llama2.c cannot run m: .*{lacking}"):
        api.export(path, tmp_path / "m.bin", format="llama2c")


@pytest.mark.parametrize("kind", [BIASED, NORMED])
@pytest.mark.parametrize("weights", ["ragged", "4 bits", *EXTREMES])
def test_boards_give_the_bits_of_the_reference(micropythons, tmp_path, weights, kind):
    llama = random_llama(tiny_shape(dim=21, heads=6, head_size=6, vocabulary=64, attention=kind))
    model = quantise(each_matrix(llama, EXTREMES.get(weights, lambda array: array)))
    model = narrowed(model, 4, Observer()) if weights == "4 bits" else model
    adapter, rng = Adapter.fresh(model, 2, 0, PROJECTIONS), np.random.default_rng(0)
    if weights in EXTREMES:
        masters = {n: rng.choice([MASTER_LIMIT, -MASTER_LIMIT], v.shape) for n, v in adapter.masters.items()}
        adapter = replace(adapter, masters=masters)
    check_against_reference(
        micropythons, tmp_path, model, adapter, 5, 3, 65535 if weights in EXTREMES else 2621
    )


@pytest.mark.parametrize("name", ["biases", "norms"])
@pytest.mark.usefixtures("every_board")
def test_tensor_mode_gives_the_references_tokens_even_with_a_board_that_has_no_heads(tmp_path, name):
    model = as_gguf(tmp_path / "m.gguf", name)
    adapter = noisy_adapter(model, tmp_path / "adapter", targets=PROJECTIONS)
    result = agrees(model, Where("3xesp32-s3"), adapter=adapter, temperature=0.8)
    assert len(result["plan"]["shards"]) == 3 and result["recoveries"] == 0


@pytest.mark.parametrize("name", ["biases", "norms"])
def test_a_pipeline_trains_to_the_references_adapter(tmp_path, name):
    model = as_gguf(tmp_path / "m.gguf", name)
    (text := tmp_path / "text.txt").write_text("ab cd ef\ngh ij\nkl mn op\nqr st\n")
    options = {"val": text, "tokens": 24, "context": 8, "targets": PROJECTIONS, "runs": tmp_path}
    runs = (
        api.train(model, text, where=where, **options)
        for where in (Where("2xesp32-s3"), Where(reference=True))
    )
    assert len({run["adapter_sha256"] for run in runs}) == 1


@pytest.mark.parametrize("kind", [BIASED, NORMED])
@pytest.mark.parametrize("workload", [test_cost.GENERATING, replace(test_cost.TRAINING, context=21)])
def test_costs_are_those_of_the_firmware(micropython64, qemu, tmp_path, kind, workload):
    shape = replace(test_cost.STORIES, attention=kind)
    test_cost.test_heap_is_a_tight_upper_bound(micropython64, tmp_path, shape, workload, (1, 3))
    test_cost.test_file_bytes_are_exact(shape, 3)
    counted, calls = test_cost.count_a_token(tmp_path, shape, workload, "rv32imc", "native", False)[
        "attention"
    ]
    work = test_cost.model_of(shape).stages[3].cost(workload).work("rv32imc", "native")
    assert work.calls * CALLS_A_RUN == pytest.approx(calls, abs=4 * workload.training + 0.01)
    in_kernels = work.instructions - work.calls * CALLS_A_RUN * sequencing("rv32imc", "native")
    assert in_kernels == pytest.approx(counted, rel=0.05)


def test_a_gguf_file_may_lack_the_bias_of_the_output(tmp_path):
    absent = dict.fromkeys(zero_biases(SHAPES["biases"], NAMING))
    path = write_gguf(tmp_path / "m.gguf", LLAMAS["biases"], tiny_tokenizer(), tensors=absent)
    block = load_model(path).llama.blocks[1]
    assert not block.o_bias.any() and np.array_equal(block.k_bias, LLAMAS["biases"].blocks[1].k_bias)


def test_scaling_rope_changes_the_hash():
    assert quantise(LLAMAS["scaled"]).sha256 != quantise(random_llama()).sha256
