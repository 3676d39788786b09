from hypothesis import given
from hypothesis import strategies as st

from espflock.training import schedule

START = 1


def lines(count, windows_a_line=1):
    return [
        [START if part == 0 else 2, 1000 * line + part + 3, *[2] * 63]
        for line in range(count)
        for part in range(windows_a_line)
    ]


@given(st.integers(64, 2000), st.integers(0, 99))
def test_the_budget_is_met_exactly_at_a_falling_rate(tokens, seed):
    steps = list(schedule.steps(lines(7), tokens, 0.01, seed))
    assert schedule.targets([step.window for step in steps]) == tokens
    rates = [step.rate for step in steps]
    assert rates[0] == 0.01 and rates == sorted(set(rates), reverse=True) and rates[-1] > 0


def test_a_short_window_takes_a_shorter_step():
    assert next(schedule.steps([[START] * 17], 1000, 0.01, seed=0)).rate == 0.005


def test_each_pass_takes_every_window_once_in_an_order_of_its_own():
    def order(seed):
        return [step.window[1] for step in schedule.steps(lines(20), 2 * 20 * 64, 0.01, seed)]

    first, second = order(0)[:20], order(0)[20:]
    assert sorted(first) == sorted(second) == [window[1] for window in lines(20)]
    assert first != second and order(0) != order(1)


def test_a_tenth_of_the_lines_is_held_out_whole():
    windows = lines(40, windows_a_line=3)
    training, held_out = schedule.hold_out(windows, START, seed=0)
    assert sorted(training + held_out) == sorted(windows)
    held_lines = {window[1] // 1000 for window in held_out}
    assert len(held_lines) == 4 and len(held_out) == 12


def test_one_long_line_gives_up_windows():
    training, held_out = schedule.hold_out(lines(1, windows_a_line=5), START, seed=0)
    assert (len(training), len(held_out)) == (4, 1)


def test_a_large_text_holds_out_a_bounded_part():
    assert schedule.targets(schedule.hold_out(lines(2000), START, seed=0)[1]) == 2048
