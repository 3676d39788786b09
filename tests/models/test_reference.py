import hashlib
import itertools
from dataclasses import replace

import numpy as np
import pytest

from espflock.data.corpus import read_corpus
from espflock.defaults import PROJECTIONS
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from espflock.models.llama import Block, Llama
from espflock.models.quantise import quantise, with_rounded_weights
from espflock.models.reference import Example, Reference, arithmetic, packed_ids
from espflock.models.reference.fixed import (
    LOSS_ONE,
    Limits,
    Update,
    gradient_length,
    rate_to_fixed,
    temperature_to_fixed,
)
from tests.tiny import SHAPE, random_llama, tiny_shape

LLAMA = random_llama()
MODEL = quantise(LLAMA)
TOKENS = [token * 37 % 320 for token in range(41)]


def hashed_llama():
    """Its weights come from a hash, as numpy does not promise the same random numbers for ever."""
    numbers = itertools.count()

    def like(array, offset=0.0):
        noise = hashlib.shake_256(bytes([next(numbers)])).digest(2 * array.size)
        return (np.frombuffer(noise, "<i2").reshape(array.shape) / 2**17 + offset).astype(np.float32)

    blocks = tuple(
        Block(**{name: like(array, array.ndim == 1) for name, array in vars(block).items()})
        for block in LLAMA.blocks
    )
    embedding = like(LLAMA.embedding)
    return Llama(SHAPE, embedding, blocks, like(LLAMA.final_gain, 1), embedding)


def with_random_b(adapter):
    rng = np.random.default_rng(0)
    noise = {name: rng.integers(-2000, 2000, values.shape) for name, values in adapter.masters.items()}
    return replace(adapter, masters=noise)


def test_golden_hashes():
    """The first two hold for ever. The rest change only together with the kernels."""
    model = quantise(hashed_llama())
    reference = Reference(model, Adapter.fresh(model, 2, seed=7))
    found = {"base": model.sha256[:16], "fresh": reference.adapter.sha256[:16]}
    found["files"] = hashlib.sha256(b"".join(stage.blob() for stage in model.stages)).hexdigest()[:16]
    found["losses"] = [sum(reference.train(tokens, 2621)) for tokens in (TOKENS, TOKENS * 3, TOKENS[:2])]
    found["tuned"] = reference.adapter.sha256[:16]
    found["greedy"] = list(reference.generate([1, 2], 5, 0, 0))
    found["sampled"] = list(reference.generate([1, 2], 5, 3277, 99, stream=1))
    assert found == {
        "base": "47b13c20649c225a",
        "fresh": "f81b0c7c82a189f5",
        "files": "12d5fef31abab9ac",
        "losses": [936857, 2911461, 26019],
        "tuned": "225cd9fa2c00d9fa",
        "greedy": [15, 15, 15, 15, 155],
        "sampled": [168, 28, 207, 21, 279],
    }


@pytest.mark.parametrize(
    "shape",
    [
        SHAPE,
        tiny_shape(dim=21, hidden=37, heads=3, kv_heads=1, head_size=6, tied=False, norm_epsilon=0.03),
        tiny_shape(dim=192, hidden=1536, heads=3, kv_heads=1, vocabulary=4096, rope_base=1e5),
    ],
)
def test_losses_follow_the_float_model_with_and_without_an_adapter(shape):
    model, tokens = quantise(random_llama(shape)), TOKENS * 4
    llama = with_rounded_weights(random_llama(shape), model)
    adapter = with_random_b(Adapter.fresh(model, 4, 0, PROJECTIONS))
    for integer, floats in ((Reference(model), llama), (Reference(model, adapter), adapter.merged(llama))):
        errors = np.array(integer.score(tokens)[0]) / LOSS_ONE - FloatReference(floats).score(tokens)[0]
        assert np.abs(errors).mean() < 0.01
        assert abs(errors.mean()) < 0.002


@pytest.mark.parametrize("name", [*(f"layers.0.{each}" for each in PROJECTIONS), "layers.1.k", "layers.1.v"])
@pytest.mark.parametrize("factor", "AB")
def test_steps_point_down_the_float_models_gradient(name, factor):
    """Much of the first layer's gradient comes through the keys and values of a prompt."""
    adapter = with_random_b(Adapter.fresh(MODEL, 1, 0, PROJECTIONS))
    llama = with_rounded_weights(LLAMA, MODEL)
    name, tokens, unscored = f"{name}.{factor}", TOKENS[:17], 12

    def loss(index, change):
        masters = adapter.masters[name].copy()
        masters.flat[index] += change
        changed = replace(adapter, masters=adapter.masters | {name: masters})
        return FloatReference(changed.merged(llama)).score(tokens)[0][unscored:].sum()

    gradient = np.array([loss(i, 400) - loss(i, -400) for i in range(adapter.masters[name].size)])
    reference = Reference(MODEL, adapter)
    reference.learn(tokens, unscored)
    squares = reference._factors[name].update(Update(rate_to_fixed(0.01)))
    length = gradient_length(squares.values.item(), squares.exponent.item())
    assert length == pytest.approx(np.linalg.norm(gradient) / 800 * 2**14, rel=0.05)
    step = (reference.adapter.masters[name] - adapter.masters[name]).ravel() / 2**14
    assert -step @ gradient / np.linalg.norm(step) / np.linalg.norm(gradient) > 0.995
    assert np.abs(step).mean() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize("lift", [0, 4, 8])
def test_the_heads_gradient_keeps_its_direction_once_a_token_is_learned(lift):
    """Then all wrong tokens together have a probability of as little as a millionth."""
    reference = Reference(MODEL)
    reference.score(TOKENS[:2])
    head, wrong = reference.last, np.random.default_rng(0).integers(0, 4, (1, SHAPE.vocabulary))

    def gradient(bits):
        values, exponent = head.from_probabilities(wrong << bits, np.array([7]), np.array([0]))
        return np.ldexp(values, exponent - bits).ravel()

    assert np.linalg.norm(gradient(lift) - gradient(18)) < 0.001 * np.linalg.norm(gradient(18))


def test_saving_the_pcs_memory_changes_no_bit(monkeypatch):
    def results():
        reference = Reference(MODEL, with_random_b(Adapter.fresh(MODEL, 3, 0, PROJECTIONS)))
        losses = (
            reference.train(TOKENS, 2621),
            reference.score(TOKENS),
            [*reference.generate(TOKENS, 3, 0, 0)],
        )
        return losses, reference.adapter.sha256

    expected = results()
    for name, value in {"_MOST_SAVED": 200_000, "_LOGITS_TOGETHER": 1000, "_TOGETHER": 16}.items():
        monkeypatch.setattr(f"espflock.models.reference.{name}", value)
    assert results() == expected


def test_windows_side_by_side_give_the_bits_of_one_after_another():
    """Enough for several groups, with much padding."""
    adapter = with_random_b(Adapter.fresh(MODEL, 3, 0, PROJECTIONS))
    windows = [(0, 41, 30, 256), (3, 5, 0, 1), (9, 30, 19, 100), (20, 41, 0, 256), (1, 8, 2, 7)] * 3
    examples = [Example(TOKENS[first:end], *rest) for first, end, *rest in windows]
    together, alone = Reference(MODEL, adapter), Reference(MODEL, adapter)
    scores = [tuple(part[each.unscored :] for part in alone.score(each.tokens)) for each in examples]
    assert [*together.score_all(examples)] == scores
    assert together.learn_all(examples) == [loss for each in examples for loss in alone.learn(*each)]
    for name, factor in together._factors.items():
        assert factor.exponent == alone._factors[name].exponent
        assert (factor.gradient == alone._factors[name].gradient).all()


@pytest.mark.parametrize(
    "limit",
    [{"vocabulary": 65535}, {"hidden": 8192}, {"dim": 8192, "head_size": 2}, {"head_size": 512, "heads": 16}],
)
@pytest.mark.parametrize("same", [False, True], ids=["random", "all alike"])
def test_the_largest_shapes_stay_within_32_bits(limit, same):
    """The reference asserts the range at each step. Equal weights make every sum as large as it can be."""
    llama = random_llama(
        tiny_shape(**{"dim": 4, "heads": 2, "kv_heads": 1, "layers": 1, "vocabulary": 8} | limit)
    )
    if same:
        for array in (llama.embedding, *vars(llama.blocks[0]).values()):
            array[...] = 1
    model = quantise(llama)
    Reference(model, with_random_b(Adapter.fresh(model, 16, 0, PROJECTIONS))).train([1, 2, 3, 4], 65535)
    reference = Reference(model, with_random_b(Adapter.fresh(model, 16, 0)))
    expected = FloatReference(reference.adapter.merged(llama)).score([1, 2, 3, 4])[0]
    assert np.array(reference.train([1, 2, 3, 4], 65535)) / LOSS_ONE == pytest.approx(
        expected, rel=0.05, abs=0.05
    )


def test_generating_token_by_token_agrees_with_scoring_at_once():
    reference = Reference(MODEL)
    text = [5, 6, *reference.generate([5, 6], 30, 0, 0)]
    assert reference.score(text)[1][1:] == text[2:]


@pytest.mark.parametrize("together", [1, 40, 2048])
def test_texts_written_side_by_side_are_those_written_alone(monkeypatch, together):
    monkeypatch.setattr("espflock.models.reference._WRITTEN_TOGETHER", together)
    reference = Reference(MODEL)
    texts = {7: (TOKENS[:9], 6), 2: (TOKENS[3:4], 2), 5: (TOKENS[:4], 0), 3: (TOKENS[5:8], 12)}
    alone = {stream: list(reference.generate(*text, 4096, 1, stream)) for stream, text in texts.items()}
    end = alone[3][8]
    written = list(reference.generate_all(texts, 4096, 1, ends=[end]))
    for stream, tokens in alone.items():
        expected = list(itertools.takewhile(lambda token: token != end, tokens))
        assert [token for own, token in written if own == stream] == expected


@pytest.mark.parametrize("temperature", [0.3, 1.0, 3.0])
def test_draws_follow_the_float_models_chances(temperature):
    llama = random_llama(tiny_shape(vocabulary=8, layers=1))
    reference = Reference(quantise(llama))
    x = reference.forward(packed_ids([1]), {})
    draws = [reference.head.sample(x, temperature_to_fixed(temperature), seed, 0, 0) for seed in range(1500)]
    log_p = np.exp(FloatReference(llama).logits([1])[0] / temperature)
    assert np.bincount(draws, minlength=8) / 1500 == pytest.approx(log_p / log_p.sum(), abs=0.035)


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        (Limits(3, 0), 3),
        (Limits(0, 22000), 3),
        (Limits(0, 16000), 2),
        (Limits(2, 16000), 1),
        (Limits(9, 0), 5),
    ],
)
def test_top_k_and_then_top_p_keep_the_likeliest_in_proportion(limits, kept, monkeypatch):
    log_p = np.array([0.1, 0.35, 0.12, 0.25, 0.18])
    head = Reference(MODEL).head
    logits = arithmetic.Vector(np.rint(np.log2(log_p) * 2**20).astype(np.int64)[None], np.array([[-20]]))
    monkeypatch.setattr(head, "logits", lambda *_: logits)
    draws = [head.sample(None, 4096, seed, 0, 0, limits) for seed in range(1000)]
    log_p[np.argsort(-log_p)[kept:]] = 0
    assert set(draws) == set(np.flatnonzero(log_p))
    assert np.bincount(draws, minlength=5) / 1000 == pytest.approx(log_p / log_p.sum(), abs=0.04)


@pytest.mark.parametrize("axis", range(3), ids=["seed", "stream", "position"])
def test_neighbouring_draws_are_unrelated(axis):
    shares = np.full(8, 1 << 26)
    draws = np.array(
        [arithmetic.draw(shares, 1 << 29, *(n * (i == axis) for i in range(3)), -1) for n in range(6401)]
    )
    pairs = np.bincount(draws[1:] * 8 + draws[:-1], minlength=64)
    assert ((pairs - 100) ** 2 / 100).sum() < 110  # chi-squared, 63 degrees of freedom


def test_settings_become_16_bits_and_only_zero_becomes_zero():
    assert [rate_to_fixed(rate) for rate in (0, 1e-9, 0.01, 0.25)] == [0, 1, 2621, 65535]
    assert [temperature_to_fixed(value) for value in (0, 1e-9, 1, 16)] == [0, 1, 4096, 65535]
    for convert, value in itertools.product((rate_to_fixed, temperature_to_fixed), (-1, 17, float("nan"))):
        with pytest.raises(UserError, match="Choose one from 0 to"):
            convert(value)


@pytest.mark.parametrize("tokens", [[1], [1, 320], [-1, 1], [1] * 8194])
def test_impossible_windows_are_refused(tokens):
    with pytest.raises(UserError):
        Reference(MODEL).score(tokens)


def test_an_adapter_of_another_model_is_refused():
    with pytest.raises(UserError, match="another base model"):
        Reference(quantise(random_llama(seed=1)), Adapter.fresh(MODEL, 1, 0))


@pytest.mark.parametrize("context", [64, 512])
def test_stories260k_keeps_its_quality(test_data, stories260k, tmp_path, context):
    model, text = load_model(str(stories260k)), tmp_path / "start.txt"
    text.write_bytes((test_data / "test-only/tinystories-text/tinystories_val.txt").read_bytes()[:20_000])
    windows = [window.tokens for window in read_corpus(text, model.tokenizer, context)]
    losses, tops = np.hstack([*map(Reference(quantise(model.llama)).score, windows)])
    float_losses, float_tops = np.hstack([*map(FloatReference(model.llama).score, windows)])
    ratio, agreement = np.exp(losses.mean() / LOSS_ONE - float_losses.mean()), (tops == float_tops).mean()
    print(f"perplexity ratio {ratio:.4f}, top-1 agreement {agreement:.3f}")
    assert 0.99 < ratio < 1.01
    assert agreement >= 0.97
