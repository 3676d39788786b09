import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.data.corpus import Window
from espflock.settings import Settings
from espflock.training import schedule
from espflock.training.schedule import Rates
from espflock.training.trainer import best_of, is_exhausted


def lines(count):
    return [Window([1, line + 3, *[2] * 63]) for line in range(count)]


def steps(windows, tokens, **options):
    return list(schedule.Course(windows, tokens, Settings(**options)).ahead)


@given(st.integers(64, 2000), st.integers(0, 99), st.integers(1, 9))
def test_the_budget_is_met_exactly_at_a_falling_rate(tokens, seed, batch):
    planned = steps([*lines(6), Window([1] * 99, unscored=34)], tokens, seed=seed, batch=batch)
    assert sum(window.targets for each in planned for window in each.step.windows) == tokens
    rates = [each.rate for each in planned]
    assert rates[0] == 0.01 and rates == sorted(set(rates), reverse=True) and rates[-1] > 0


def test_a_short_window_takes_a_shorter_step():
    assert steps([Window([1] * 17)], 1000)[0].rate == 0.005


@pytest.mark.parametrize(("batch", "sizes"), [(1, [1] * 9), (4, [4, 5]), (6, [6, 3])])
def test_a_short_window_or_a_short_last_batch_gets_no_update_of_its_own(batch, sizes):
    planned = steps([*lines(9), *[Window([1, 2, 2])] * 9], 9 * 66, batch=batch)
    assert [sum(window.targets == 64 for window in each.step.windows) for each in planned] == sizes
    assert planned[-1].tokens == 9 * 66 and planned[-1].ends_epoch


def test_a_released_run_keeps_its_steps():
    planned = steps([*lines(4), *[Window([1, 2, 2])] * 5], 4 * 64 + 10, batch=4, even_batches=False)
    assert [len(each.step.windows) for each in planned] == [4, 4, 1]


def test_a_batch_of_pairs_has_unlike_answers_and_a_pass_has_every_pair():
    pairs = [Window([1, number, number % 8, 2], unscored=1) for number in range(96)]
    batches = [each.step.windows for each in steps(pairs, 2 * 96, batch=4)]
    assert all(len({window.tokens[2] for window in batch}) == 4 for batch in batches)
    assert sorted(window.tokens[1] for batch in batches for window in batch) == [*range(96)]


def test_each_pass_takes_every_window_once_in_an_order_of_its_own():
    def order(seed):
        return [each.step.windows[0].tokens[1] for each in steps(lines(20), 2 * 20 * 64, seed=seed)]

    first, second = order(0)[:20], order(0)[20:]
    assert sorted(first) == sorted(second) == list(range(3, 23))
    assert first != second and order(0) != order(1)


def test_only_a_whole_pass_ends_an_epoch():
    planned = steps(lines(3), 6 * 64 - 1, batch=2)
    assert [(each.epoch, each.ends_epoch) for each in planned] == [
        (1, False),
        (1, True),
        (2, False),
        (2, False),
    ]


@pytest.mark.parametrize(("weights", "rate"), [((1, 0.5), 0.0075), ((0.5, 0.25), 0.00375)])
def test_weights_share_out_the_gradient_and_their_mean_scales_the_step(weights, rate):
    (planned,) = steps([Window([1] * 65, weight=weight) for weight in weights], 128, batch=2)
    assert sorted(planned.step.weights) == [128, 256]
    assert planned.rate == pytest.approx(rate)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.9, 0.45, 0]),
        ("cosine", [1, 0.9755, 0.4218, 0]),
        ("warmup", [0.1, 1, 0.5, 0]),
    ],
)
def test_schedules(name, shares):
    assert [Rates(name).share(1, at) for at in (0, 0.1, 0.55, 1)] == pytest.approx(shares, abs=1e-4)


def test_the_adaptive_rate_follows_the_loss_however_far_boards_read_ahead():
    losses = [3] * 120 + [2 - step / 100 for step in range(40)]
    prompt, late = Rates("adaptive"), Rates("adaptive")
    shares = []
    for step, loss in enumerate(losses, 1):
        shares.append(prompt.share(step, 0))
        prompt.observe(loss)
        assert late.share(step, 0) == shares[-1]
        if step > 1:
            late.observe(losses[step - 2])
    assert (shares[0], shares[120]) == (0.75, 1 / 16) and shares[-1] > 1.5 / 16


@pytest.mark.parametrize(
    ("epoch", "losses", "patience", "stops"),
    [
        (2, [4, 2, 2.1, 2.2], 2, True),
        (2, [4, 2, 2.1, 2.2], 3, False),
        (2, [4, 2, 2.1, 2.2], 0, False),
        (2, [4, 2, 2.1, 1.9, 2], 2, False),
        (1, [4, 2, 2.1, 2.2], 2, False),
        (1, [4, 5, 6], 2, True),
    ],
)
def test_patience(epoch, losses, patience, stops):
    validations = [{"step": step, "epoch": epoch, "loss": loss} for step, loss in enumerate(losses)]
    assert is_exhausted(validations, patience) == stops


@pytest.mark.parametrize(
    ("right", "losses", "questions", "stops", "best"),
    [
        ([0, 0, 0, 0], [4, 2, 1.9, 1.8], 100, False, 3),
        ([0, 0.03, 0, 0.01], [4, 2, 1.9, 1.8], 100, False, 1),
        ([0, 0.03, 0, 0.01], [4, 2, 2.1, 2.2], 100, True, 1),
        ([0, 0.7, 0.8, 0.9], [4, 0.1, 0.2, 0.3], 100, False, 3),
        ([0, 0.9, 0.9, 0.8], [4, 0.1, 0.09, 0.085], 100, True, 2),
        ([0, 0.9, 0.9, 0.8], [4, 0.1, 0.09, 0.05], 100, False, 2),
        ([0, 0.9, 1], [4, 0.1, 0.05], 100, False, 2),
        ([0, 1, 1], [4, 0.1, 0.05], 100, True, 2),
        ([0, 1, 1, 1], [4, 0.1, 0.09, 0.085], 3, False, 3),
        ([0.5, 0.4, 0.4], [4, 3.9, 3.8], 100, True, 0),
    ],
)
def test_pairs_go_by_right_answers_and_then_by_the_loss(right, losses, questions, stops, best):
    validations = [
        {"step": step, "epoch": 2, "loss": loss, "exact_match": share, "questions": questions}
        for step, (share, loss) in enumerate(zip(right, losses, strict=True))
    ]
    assert (is_exhausted(validations, 2), best_of(validations)["step"]) == (stops, best)
    assert not is_exhausted(validations, 0)
