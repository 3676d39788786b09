"""How many batches each board does in a round."""

import pytest

from espflock.errors import UserError
from espflock.settings import Settings
from espflock.training.cadence import Cadence, chosen, estimated_sync_seconds

RATE = 0.01


def batches(cadence, **profile_seconds):
    return cadence.batches(cadence.anchor(RATE), profile_seconds)


def play(cadence, *, rate=RATE, sync_share=0.07, drift=0.0, late=(), **batch_ms):
    """Records a round, and gives the anchor of the next."""
    line = {"anchor": cadence.anchor(rate), "rate": rate, "sync_share": sync_share, "drift": drift}
    cadence.observe(line | {"late": late, "batch_ms": batch_ms})
    return cadence.anchor(rate)


def cadence_of(**options):
    return Cadence(Settings(**options))


def test_equal_gives_every_board_the_anchor_even_one_that_was_late():
    cadence = cadence_of(cadence="equal")
    play(cadence, late=["slow"], slow=900, fast=10)
    assert batches(cadence, slow=3, fast=1) == {"slow": 10, "fast": 10}


def test_by_profile_boards_finish_together_whatever_they_measure():
    cadence = cadence_of()
    assert batches(cadence, slow=3, middle=2, fast=1) == {"slow": 10, "middle": 15, "fast": 30}
    play(cadence, slow=10, middle=10, fast=900)
    assert batches(cadence, slow=3, middle=2, fast=1) == {"slow": 10, "middle": 15, "fast": 30}


def test_a_very_slow_board_does_less_than_the_anchor_but_never_nothing():
    assert batches(cadence_of(), slow=8, slowest=1000, fast=1) == {"slow": 5, "slowest": 1, "fast": 40}


def test_measured_times_the_boards_in_a_short_round_and_then_follows_those_times():
    cadence = cadence_of(cadence="measured")
    assert batches(cadence, left=1, right=1) == {"left": 2, "right": 2}
    play(cadence, sync_share=0.9, left=100, right=50)  # so short a round says nothing about syncing
    assert batches(cadence, left=1, right=1) == {"left": 10, "right": 20}


def test_measured_forgets_a_boards_old_speed_within_five_rounds():
    cadence, counts = cadence_of(cadence="measured"), []
    for milliseconds in [100] * 5 + [300] * 5:
        play(cadence, left=milliseconds, right=100)
        counts.append(batches(cadence, left=1, right=1)["right"])
    assert counts[4:] == [10, 14, 18, 22, 26, 30]


def test_a_board_that_joins_is_taken_to_differ_from_its_profile_as_the_others_do():
    cadence = cadence_of(cadence="measured")
    play(cadence, old=500)
    assert batches(cadence, old=2, new=1) == {"old": 10, "new": 20}


def test_once_a_board_is_late_its_latest_time_replaces_its_profile():
    cadence = cadence_of()
    play(cadence, left=100, right=100)
    play(cadence, late=["left"], left=300, right=100)
    assert batches(cadence, left=1, right=1) == {"left": 10, "right": 30}


@pytest.mark.parametrize(
    ("sync_share", "options", "anchors"),
    [
        (0.11, {}, [13, 17, 22, 28, 30, 30]),
        (0.11, {"anchor": 40}, [40, 40]),
        (0.10, {}, [10, 10]),
        (0.05, {}, [10, 10]),
        (0.04, {"anchor": 3}, [2, 1, 1]),
    ],
)
def test_rounds_grow_while_syncing_is_costly_and_shrink_while_it_is_cheap(sync_share, options, anchors):
    cadence = cadence_of(**options)
    assert [play(cadence, sync_share=sync_share) for _ in anchors] == anchors


@pytest.mark.parametrize(
    ("drifts", "meta_controller", "anchors"),
    [
        ([0.02, 0.03, 0.04, 0.05, 0.06, 0.01], True, [13, 17, 17, 13, 10, 13]),
        ([0.02, 0.03, 0.04, 0.05, 0.06, 0.01], False, [13, 17, 17, 17, 17, 22]),
        ([0.002, 0.003, 0.004, 0.005], True, [13, 17, 22, 28]),
        ([0.05, 0.05, 0.05, 0.05], True, [13, 17, 22, 28]),
    ],
)
def test_a_rising_drift_stops_the_growth_and_then_shortens_rounds(drifts, meta_controller, anchors):
    cadence = cadence_of(meta_controller=meta_controller)
    assert [play(cadence, sync_share=0.5, drift=drift) for drift in drifts] == anchors


@pytest.mark.parametrize(
    ("share", "meta_controller", "anchor"), [(0.69, True, 5), (0.71, True, 10), (0.1, False, 10)]
)
def test_a_sharp_drop_of_the_rate_halves_a_round(share, meta_controller, anchor):
    cadence = cadence_of(meta_controller=meta_controller)
    play(cadence)
    assert cadence.anchor(share * RATE) == anchor


def test_a_fraction_draws_other_clients_each_round_and_the_same_for_a_seed():
    clients = list("abcdefgh")

    def draws(fraction, seed=0):
        return [chosen(Settings(fraction=fraction, seed=seed), clients, number) for number in range(1, 31)]

    assert draws(0.25) == draws(0.25) != draws(0.25, seed=1)
    assert {len(set(each)) for each in draws(0.25)} == {2}
    assert {client for each in draws(0.25) for client in each} == set(clients)
    assert {len(each) for each in draws(0.001)} == {1}
    assert draws(1) == [clients] * 30


def test_syncing_is_estimated_to_take_longer_for_more_clients_or_a_larger_adapter():
    usual = estimated_sync_seconds([500, 500], 2)
    assert 0 < usual < min(estimated_sync_seconds([500, 500], 8), estimated_sync_seconds([5000, 500], 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rounds", 0),
        ("fraction", 0),
        ("fraction", 1.5),
        ("anchor", 0),
        ("max_anchor", 0),
        ("cadence", "fast"),
    ],
)
def test_a_setting_out_of_range_is_refused_by_its_option(name, value):
    with pytest.raises(UserError, match=f"^--{name.replace('_', '-')} "):
        Settings(**{name: value})
