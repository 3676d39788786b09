import math
from dataclasses import replace

import numpy as np
import pytest

from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from tests.tiny import random_llama, tiny_shape


def test_it_writes_the_story_that_llama2c_writes(stories260k):
    model = load_model(stories260k)
    prompt = model.tokenizer.encode("")
    story = model.tokenizer.decode(prompt + FloatReference(model.llama).generate(prompt, 200))
    assert story + "\n" == stories260k.with_name("greedy-200.txt").read_text()


@pytest.mark.parametrize("changes", [{}, {"kv_heads": 4}, {"kv_heads": 1}, {"head_size": 6}])
def test_a_whole_window_ranks_first_what_generation_chose(changes):
    reference = FloatReference(random_llama(tiny_shape(tied=False, **changes)))
    prompt = [1, 50, 60]
    tokens = reference.generate(prompt, 20)
    _, top = reference.score(prompt + tokens)
    assert len(set(tokens)) > 5
    assert top[len(prompt) - 1 :].tolist() == tokens


def test_the_losses_of_every_possible_target_make_one_distribution():
    reference = FloatReference(random_llama(tiny_shape(vocabulary=16)))
    scores = [reference.score([1, 7, target]) for target in range(16)]
    losses = np.array([losses[-1] for losses, _ in scores])
    assert np.exp(-losses).sum() == pytest.approx(1)
    assert losses.argmin() == scores[0][1][-1]


def test_an_untied_head_of_zeros_knows_nothing():
    llama = random_llama(tiny_shape(tied=False))
    losses, top = FloatReference(replace(llama, classifier=0 * llama.classifier)).score([1, 9, 8])
    assert losses == pytest.approx([math.log(320)] * 2)
    assert top.tolist() == [0, 0]


@pytest.mark.filterwarnings("error")
def test_large_activations_do_not_overflow():
    llama = random_llama()
    for weights in (llama.blocks[0].gate, llama.blocks[0].q, llama.final_gain):
        weights *= 1000
    assert np.isfinite(FloatReference(llama).score([1, 2, 3, 4])[0]).all()
