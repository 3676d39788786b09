"""What crosses the console, and what happens when a board fails."""

import pytest

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.devices import firmware
from espflock.devices.profiles import parse_boards
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from espflock.runs.record import list_runs


class At(Observer):
    """Calls `action` as each phase begins."""

    def __init__(self, action):
        self.phase = lambda name, *_: action(name)


def test_no_activation_passes_through_the_host(tmp_path):
    tokens, vector = 1024, 2 * 64 + 2
    with api.virtual_boards("6xesp32-s3") as boards:
        counts = {}
        observer = At(lambda phase: counts.update({phase: boards.statistics()}))
        api.train(
            "fables",
            SHIP_LOG,
            where=Where(ports=boards.ports),
            tokens=tokens,
            runs=tmp_path,
            observer=observer,
        )

    def during_training(*names):
        pairs = zip(counts["Training"], counts["Fetching the adapter"], strict=True)
        return sum(getattr(after, name) - getattr(before, name) for before, after in pairs for name in names)

    # Each token's vector crosses eleven links. All consoles together carry less than one crossing.
    assert during_training("radio_bytes_sent") > 11 * vector * tokens
    assert during_training("console_bytes_in", "console_bytes_out") < vector * tokens / 2


def test_a_second_run_uploads_nothing():
    with api.virtual_boards("2xesp32") as boards:
        first, second = (
            api.generate("fables-mini", where=Where(ports=boards.ports), tokens=5) for _ in range(2)
        )
    assert first["tokens"] == second["tokens"]
    assert all(board["uploaded"] > 10_000 for board in first["boards"])
    assert not any(board["uploaded"] for board in second["boards"])


def test_a_board_that_restarts_is_named(tmp_path):
    with api.virtual_boards("2xesp32") as boards:
        observer = At(lambda phase: phase == "Training" and boards.reset(1))
        with pytest.raises(RunError, match=f"{boards.macs[1].hex(':')}: it restarted"):
            api.train(
                "fables-mini", SHIP_LOG, where=Where(ports=boards.ports), runs=tmp_path, observer=observer
            )
    assert list_runs(tmp_path)[0]["status"] == "failed"


def test_a_missing_wire_is_named():
    class Miswired(Where):
        def wires(self):
            return super().wires()[:-1]

    with pytest.raises(UserError, match=r"does not hear board .* Check GND"):
        api.generate("fables-mini", where=Miswired("3xesp32-c6", link="uart"))


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_boards_report_the_capacity_that_plan_expects(micropython, monkeypatch, link):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython))
    spec = "esp32,esp32-c3,esp32-s3,esp32-c6"
    found = {board["profile"]: board["capacity"] for board in api.discover(Where(spec, link=link))["boards"]}
    for profile in parse_boards(spec):
        assert 0 <= found[profile.name] - firmware.expected_capacity(profile, link == "uart") < 6000, found


def test_the_firmware_takes_at_most_45_kb():
    """The test above shows that this is what it takes."""
    assert firmware.HEAP_BYTES[32] <= 45_000
