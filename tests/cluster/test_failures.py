"""During a run, what went wrong on a board reaches the user, with the board's name."""

import pytest

from espflock.errors import RunError
from flockcore import membership
from tests.rig import Script, boards_with, in_mid_run, name_of, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

# By the code that runs on board 1 in mid-run, and whether that board is on a port.
CASES = {
    "an exception": ("1 // 0", True, ["failed:\nTraceback", ", in turn", "ZeroDivisionError"]),
    "an exception, relayed": ("1 // 0", False, ["failed:\nTraceback", ", in turn", "ZeroDivisionError"]),
    "a full heap, relayed": ("leak()", False, ["failed:\nTraceback", "MemoryError"]),
    "the firmware ends": ("raise BaseException('the end')", True, ["stopped", "Traceback", "the end"]),
    "a crash": ("crash()", True, ["it restarted", "Guru Meditation Error", "rst:0xc"]),
    "a crash, relayed": ("crash()", False, ["it restarted"]),
}


def failure_of(ports, observer=None):
    with pytest.raises(RunError) as failure:
        write(ports, observer, tokens=100)
    return str(failure.value)


@pytest.mark.parametrize(("action", "on_port", "expected"), CASES.values(), ids=CASES)
def test_a_failure_names_the_board_and_the_cause(action, on_port, expected):
    with boards_with("2xesp32", {1: in_mid_run(action)}) as boards:
        message = failure_of(boards.ports[: 1 + on_port])
    assert name_of(boards, 1) in message.partition(": ")[0]
    assert [part for part in expected if part not in message] == [], message


def test_an_unplugged_relay_is_named_and_not_the_boards_behind_it():
    with boards_with("2xesp32") as boards:
        port = boards.ports[0]
        message = failure_of([port], Script({"Loading shards": lambda: boards.unplug(0)}))
    assert message.startswith(f"Lost board {name_of(boards, 0)}: its port {port} is gone")


def test_a_relayed_board_that_dies_is_named(monkeypatch):
    monkeypatch.setattr(membership, "INACTIVE_MS", 2000)
    with boards_with("2xesp32") as boards:
        message = failure_of(boards.ports[:1], Script({"Loading shards": lambda: boards.kill(1)}))
    assert message.startswith(f"Lost board {name_of(boards, 1)}: no heartbeat")
