import json
import re
from pathlib import Path

import pytest

from espflock.cluster.recovery import POLICY, Action, Failure, Kind, Recovery

ONE, OTHER = b"\x01" * 6, b"\x02" * 6


def fail(recovery, kind, *macs, now=0):
    return recovery.decide(Failure(kind, "", *macs), now)


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (Kind.TIMEOUT, [Action.RETRY] * 6),
        (Kind.LINK, [Action.RETRY] * 3 + [Action.LEAVE_OUT]),
        (Kind.RESTART, [Action.RETRY] * 3 + [Action.LEAVE_OUT]),
        (Kind.MEMORY, [Action.SHRINK] * 3 + [Action.LEAVE_OUT]),
        (Kind.DEVICE, [Action.MOVE] * 3 + [Action.LEAVE_OUT]),
        (Kind.COMPUTATION, [Action.RESET, Action.LEAVE_OUT]),
    ],
)
def test_a_board_that_keeps_failing(kind, actions):
    recovery = Recovery(retries=8)
    assert [fail(recovery, kind, ONE).action for _ in actions] == actions
    assert recovery.left_out == ({ONE} if Action.LEAVE_OUT in actions else set())


def test_the_manual_gives_the_table():
    manual = (Path(__file__).parents[2] / "docs" / "internals" / "protocol.md").read_text("utf-8")
    rows = re.findall(
        rf"^\| ({'|'.join(Kind)}) \|.*\| ?(\d*)[ a-z]*\|$", manual, re.MULTILINE | re.IGNORECASE
    )
    assert {Kind(name.lower()): int(times) if times else None for name, times in rows} == {
        kind: POLICY[kind].times for kind in Kind
    }


def test_failures_count_by_board_and_kind():
    recovery = Recovery(retries=8)
    fail(recovery, Kind.RESTART, ONE)
    assert fail(recovery, Kind.COMPUTATION, ONE).action == Action.RESET
    assert fail(recovery, Kind.COMPUTATION, OTHER).action == Action.RESET
    assert not recovery.left_out


def test_of_two_boards_only_the_one_that_repeats_is_left_out():
    recovery = Recovery(retries=8)
    fail(recovery, Kind.COMPUTATION, ONE)
    fail(recovery, Kind.COMPUTATION, ONE, OTHER)
    assert recovery.left_out == {ONE}


@pytest.mark.parametrize(("operations", "action"), [(999, Action.LEAVE_OUT), (1000, Action.RESET)])
def test_a_failure_is_forgotten_in_time(operations, action):
    recovery = Recovery(retries=8)
    fail(recovery, Kind.COMPUTATION, ONE)
    for _ in range(operations):
        recovery.advanced()
    assert fail(recovery, Kind.COMPUTATION, ONE).action == action


@pytest.mark.parametrize("kind", Kind)
def test_no_retries_turn_recovery_off(kind):
    recovery = Recovery(retries=0)
    assert fail(recovery, kind, ONE).action == Action.GIVE_UP
    assert recovery.attempted == 0


def test_only_new_work_renews_the_budget():
    recovery = Recovery(retries=2)
    for _ in range(3):
        recovery.advanced()
        assert [fail(recovery, Kind.TIMEOUT).action for _ in range(2)] == [Action.RETRY] * 2
    recovery.moving(0)  # a replay
    assert fail(recovery, Kind.TIMEOUT).action == Action.GIVE_UP


def test_the_pause_doubles_up_to_a_limit_and_new_work_ends_it():
    recovery = Recovery(retries=100)
    pauses = [fail(recovery, Kind.TIMEOUT).pause_ms for _ in range(100)]
    assert pauses == [0, 250, 500, 1000, 2000, 4000] + [8000] * 94
    recovery.advanced()
    assert fail(recovery, Kind.TIMEOUT).pause_ms == 0


def test_the_summary_counts_a_recovery_as_working_once_work_moves():
    recovery = Recovery(retries=8)
    assert recovery.summary()["share_worked"] is None
    fail(recovery, Kind.DEVICE, ONE, now=1000)
    fail(recovery, Kind.RESTART, OTHER, now=3000)
    for now in (5500, 6000, 7000, 8000):
        recovery.moving(now)
        recovery.advanced()
    summary = json.loads(json.dumps(recovery.summary()))
    assert summary["errors"] == dict.fromkeys(Kind, 0) | {"device": 1, "restart": 1}
    assert (summary["errors_an_operation"], summary["share_worked"], summary["seconds"]) == (0.5, 0.5, 2.5)
    assert [(event["boards"], event["action"], event["seconds"]) for event in summary["events"]] == [
        ([ONE.hex(":")], "move", None),
        ([OTHER.hex(":")], "retry", 2.5),
    ]


def test_events_are_bounded_and_totals_are_not():
    recovery = Recovery(retries=1)
    for _ in range(250):
        fail(recovery, Kind.TIMEOUT)
        recovery.moving(0)
        recovery.advanced()
    summary = recovery.summary()
    assert (len(summary["events"]), summary["errors"]["timeout"], summary["worked"]) == (100, 250, 250)
