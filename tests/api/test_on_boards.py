"""What crosses the console, and what happens when a board fails."""

import re
import time

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.devices import firmware
from espflock.devices.profiles import parse_boards
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from espflock.runs.record import list_runs
from tests.rig import boards_with, main_py, stage_files

IDLE_CONSOLE_BYTES_PER_S = 350  # three heartbeats and a greeting


class At(Observer):
    """Calls `action` as each phase begins."""

    def __init__(self, action):
        self.phase = lambda name, *_: action(name)


def test_no_activation_passes_through_the_host(tmp_path):
    tokens, vector = 512, 2 * 64 + 2
    (tmp_path / "val.txt").write_text("Ship log.")
    with boards_with("6xesp32-s3", stored=stage_files("fables")) as boards:
        counts, times = {}, {}

        def look(phase):
            counts[phase], times[phase] = boards.statistics(), time.monotonic()

        api.train(
            "fables",
            SHIP_LOG,
            where=Where(ports=boards.ports),
            val=tmp_path / "val.txt",
            tokens=tokens,
            checkpoint_seconds=10**6,
            val_every=10**6,  # a validation copies the adapter
            runs=tmp_path,
            observer=At(look),
            on_step=lambda _: look("The last step"),
        )

    def during_training(*names):
        pairs = zip(counts["Training"], counts["The last step"], strict=True)
        return sum(getattr(after, name) - getattr(before, name) for before, after in pairs for name in names)

    # Each token's vector crosses eleven links. All consoles together carry less than one crossing.
    assert during_training("radio_bytes_sent") > 11 * vector * tokens
    idle = 6 * IDLE_CONSOLE_BYTES_PER_S * (times["The last step"] - times["Training"])
    assert during_training("console_bytes_in", "console_bytes_out") - idle < vector * tokens / 2


def test_a_second_run_uploads_nothing():
    with boards_with("2xesp32") as boards:
        first, second = (
            api.generate("fables-mini", where=Where(ports=boards.ports), tokens=5) for _ in range(2)
        )
    assert first["tokens"] == second["tokens"]
    assert all(board["uploaded"] > 10_000 for board in first["boards"])
    assert not any(board["uploaded"] for board in second["boards"])


def test_a_board_that_restarts_is_named(tmp_path):
    (tmp_path / "val.txt").write_text("Ship log.")
    with boards_with("2xesp32") as boards:
        observer = At(lambda phase: phase == "Training" and boards.reset(1))
        with pytest.raises(RunError, match=f"{boards.macs[1].hex(':')}: it restarted"):
            api.train(
                "fables-mini",
                SHIP_LOG,
                val=tmp_path / "val.txt",
                where=Where(ports=boards.ports, retries=0),
                runs=tmp_path,
                observer=observer,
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
    slack = 5000 if link == "uart" else 1500  # wires need less than the radio, and some chips have only one
    for profile in parse_boards(spec):
        spare = found[profile.name] - firmware.expected_capacity(profile, link == "uart")
        assert 0 <= spare < slack, found
        assert firmware.HEAP_BYTES[32] - spare <= 45_000  # what the idle firmware took on this board


def test_the_firmwares_names_fit_what_is_counted_for_them(micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    listing = main_py("""
        import micropython
        micropython.qstr_info(1)
        print("<started>")
        import flock
        flock.borrow("flock.start").prepare()
        import flock.modes.training, flock.jobs, flock.stages.flash, flock.stages.locating
        from flock.stages import attention, embedding, feedforward, head
        micropython.qstr_info(1)
        print("<end>")
    """)
    with boards_with("esp32", {0: listing}) as boards, serial.Serial(boards.ports[0], timeout=20) as port:
        boards.reset(0)
        port.read_until(b"entry 0x")
        before, after = (
            set(re.findall(rb"Q\((.*)\)\r", port.read_until(end))) for end in (b"\n<started>", b"\n<end>")
        )
    modules = [data for path, data in firmware.modules("x86").items() if (b"/_" + path.encode()) in after]
    shared = {
        name
        for name in before
        if any(bytes([2 * len(name)]) + name + b"\0" in mpy for mpy in modules if len(name) < 64)
    }
    assert 300 < len(after - before) + len(shared) <= firmware.MAX_NAMES
    assert 7 * firmware.MAX_NAMES + sum(len(name) + 1 for name in shared) <= firmware.NAME_BYTES
