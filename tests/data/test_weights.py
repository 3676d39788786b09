import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.data.corpus import MAX_RATIO, balance, capped


@given(st.lists(st.sampled_from([1e-9, 0.001, 0.3, 1, 2, 100, 1e6]), min_size=1, max_size=60))
def test_any_weights_keep_their_ratios_and_at_least_half_of_the_rate(given):
    weights = np.array(given, float)
    within, (turns, shares) = capped(weights), balance(weights)
    assert within.max() <= MAX_RATIO * within.mean() * 1.0001
    assert (within == np.minimum(weights, within.max())).all()
    assert turns * shares / (turns * shares).max() == pytest.approx(within / within.max())
    assert turns.min() >= 1 and 0 < shares.min() <= shares.max() <= 1
    assert np.average(shares, weights=turns) >= 0.4999


@pytest.mark.parametrize("scale", [1e-3, 1, 8])
def test_only_ratios_count(scale):
    turns, shares = balance(scale * np.array([1, 0.5, 1]))
    assert (turns.tolist(), shares.tolist()) == ([1, 1, 1], [1, 0.5, 1])


def test_one_heavy_weight_leaves_the_others_most_of_the_rate():
    turns, shares = balance(np.array([100.0] + [1] * 49))
    assert turns.tolist() == [8] + [1] * 49 and shares == pytest.approx([1] + [6 / 7] * 49)
