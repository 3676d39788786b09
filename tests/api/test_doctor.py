import dataclasses
import errno
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.cluster import board, checkup, discovery, measurements, port_checks
from espflock.demo import SHIP_LOG
from espflock.devices.console import open_port
from espflock.devices.network import SETTINGS_PATH
from espflock.errors import UserError
from espflock.sim.faults import Quirks
from tests.rig import MODEL, Script, boards_with, boot_py, main_py, name_of, reference_tokens, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

KEY = bytes(range(100, 116))


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def pty():
    """A port with nothing behind it, and the descriptor from which to read what was written to it."""
    master, slave = os.openpty()
    name = os.ttyname(slave)
    os.close(slave)
    yield name, master
    os.close(master)


def problems(report):
    return {each["subject"]: f"{each['problem']} {each['cure']}" for each in report["findings"]}


@pytest.mark.parametrize(("link", "links"), [("espnow", 6), ("uart", 3)])
def test_healthy_boards_pass_and_leave_nothing_for_the_planner(capsys, home, link, links):
    code = main(["doctor", "--sim", "esp32,esp32-c3,esp32-c6", "--link", link, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["findings"], report["stored"]) == (0, [], False)
    assert not (home / "measurements.json").exists()
    assert [(each["source"], each["slowness"]) for each in report["boards"]] == [("virtual", None)] * 3
    assert all(each["macs_per_s"] > 0 for each in report["boards"])
    timed = report["boards"][0]["timings"]
    assert [work for work in timed if timed[work]] == ["instructions", "calls", "frames", "flash"]
    assert timed["flash"]["seconds"] > 0
    assert timed["flash"]["slowness"] is None
    assert [(each["sent"], each["arrived"]) for each in report["links"]] == [(100, 100)] * links
    assert all(each["round_trip_ms"] > 0 for each in report["links"])


def test_loss_is_that_of_raw_frames_in_each_direction():
    drops_every_fourth = boot_py("""
        import espnow
        count, send = 0, espnow.ESPNow.send
        def dropping(self, mac, packet, wait):
            global count
            count += len(packet) == 166
            return (len(packet) == 166 and count % 4 == 0) or send(self, mac, packet, wait)
        espnow.ESPNow.send = dropping
    """)
    with boards_with("2xesp32", {1: drops_every_fourth}) as boards:
        report = api.doctor(Where(ports=boards.ports[:1]))
    assert {each["from"]: each["loss"] for each in report["links"]} == {
        name_of(boards, 0): 0,
        name_of(boards, 1): pytest.approx(0.25, abs=0.02),
    }
    assert not report["ok"]
    assert "closer together" in problems(report)["links"]


def test_each_fault_is_found_beside_the_others_and_no_key_is_shown(capsys, monkeypatch):
    monkeypatch.setattr(discovery, "_PATIENCE_MS", 2500)

    def without_its_psram(files):
        return files | {SETTINGS_PATH: files[SETTINGS_PATH].replace(b"esp32-s3", b"esp32-s3-psram")}

    changes = {
        1: main_py("print(open('/espflock/settings.json').read())\nraise OSError(5)"),
        2: boot_py("""
            import os
            class Old:
                release, machine = "1.24.1", "ESP32"
            os.uname = lambda: Old
        """),
        3: boot_py("import flock.kernels.vectors as kernels\nkernels.largest = lambda *_: 0"),
        4: without_its_psram,
    }
    quirks = {0: Quirks(wifi_error="OSError")}
    with boards_with("5xesp32-s3", changes, expected=4, quirks=quirks, key=KEY) as boards:
        ports = boards.ports
        code = main(["doctor", "--port=no-such-port", *(f"--port={port}" for port in ports)])
    shown = capsys.readouterr()
    assert code == 1
    for expected in (
        f"FAULT {name_of(boards, 0)}: It cannot serve: its link did not start",
        f"FAULT {ports[1]}: The board's program fails as it starts",
        f"FAULT {name_of(boards, 2)}: Its MicroPython 1.24.1 is older than 1.29",
        f"FAULT {name_of(boards, 3)}: It cannot serve: these kernels give wrong answers: run_steps, largest",
        f"WARNING {name_of(boards, 4)}: Its capacity is",
        "FAULT no-such-port: The port does not open",
    ):
        assert expected in shown.out
    assert shown.out.count("\n  Cure: ") == 6
    assert KEY.hex() not in shown.out + shown.err
    assert "installed" not in shown.out + shown.err  # nor anything else that the board printed


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_port_that_another_program_holds(monkeypatch, pty, platform):
    if platform == "linux" != sys.platform:
        pytest.skip("needs /proc")
    # Only Linux shows a holder that takes no lock.
    with serial.Serial(pty[0]) if platform == "linux" else open_port(pty[0]):
        monkeypatch.setattr(sys, "platform", platform)
        report = api.doctor(Where(ports=[pty[0]]))
    holder = f"(process {os.getpid()})" if platform == "linux" else "held by another program"
    assert holder in problems(report)[pty[0]]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (("could not open port 'COM5': PermissionError(13, 'Access is denied.', None, 5)",), "is held"),
        ((errno.EBUSY, "could not open port"), "is held"),
        ((errno.EACCES, "could not open port"), "You may not read and write"),
    ],
)
def test_the_systems_refusals_are_told_apart(monkeypatch, error, expected):
    def refuse(*_, **__):
        raise serial.SerialException(*error)

    monkeypatch.setattr(serial, "serial_for_url", refuse)
    assert expected in problems(api.doctor(Where(ports=["COM5"])))["COM5"]


def test_a_port_that_flash_has_not_set_up_is_named_and_never_opened(monkeypatch, pty):
    monkeypatch.setattr(port_checks, "candidate_ports", lambda: [pty[0]])
    monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: pytest.fail("opened"))
    monkeypatch.setattr(os, "access", lambda *_: False)
    report = api.doctor()
    assert [each["problem"][:24] for each in report["findings"]] == [
        "This may be an ESP32 tha",
        "You may not read and wri",
    ]
    assert not report["ok"]


def test_with_no_board_it_still_reports(capsys, monkeypatch):
    monkeypatch.setattr(port_checks, "candidate_ports", list)
    assert main(["doctor"]) == 1
    shown = capsys.readouterr().out
    assert "Python 3" in shown
    assert "No ESP32 board is on USB" in shown


@pytest.mark.parametrize("power", [1, 21, float("nan")])
def test_a_power_that_no_chip_takes_is_refused(power):
    with pytest.raises(UserError, match="from 2 to 20"):
        api.doctor(Where("esp32"), power=power)


def test_boards_that_work_for_another_program_are_left_to_it(tmp_path):
    class EnoughError(Exception):
        pass

    class Until(Script):
        def advance(self, *_):
            if checked.is_set():
                raise EnoughError

    training, checked = threading.Event(), threading.Event()
    with boards_with("2xesp32") as boards, ThreadPoolExecutor() as pool:
        options = {"tokens": 10**6, "runs": tmp_path, "observer": Until({"Training": training.set})}
        run = pool.submit(api.train, MODEL, SHIP_LOG, where=Where(ports=boards.ports[:1]), **options)
        try:
            assert training.wait(120)
            report = api.doctor(Where(ports=boards.ports[1:]), full=True, output=tmp_path / "report.json")
        finally:
            checked.set()
        assert isinstance(run.exception(), EnoughError)
    assert [each["code"] for each in report["findings"]] == ["at-work", "not-run"]
    assert "working for another program" in report["findings"][0]["problem"]
    assert (report["verdict"], report["checks"]) == ("not run", [])


def _slower(timed):
    """The PC's own time would depend on its load."""
    slow = checkup.Timing(4, 1)
    return dataclasses.replace(timed, by_work=dict.fromkeys(timed.by_work, slow), product=slow)


def test_plans_use_what_real_boards_measured(monkeypatch):
    """Virtual boards play real ones here, whose kernels take four times the estimated time."""
    timed = checkup.time_board
    monkeypatch.setattr(checkup, "time_board", lambda *asked: _slower(timed(*asked)))
    unmeasured = api.plan(MODEL, "2xesp32")
    with boards_with("2xesp32") as boards:
        before = write(boards.ports)["plan"]["estimate"]
        with monkeypatch.context() as patch:
            patch.setattr(board, "_CHIP_ARCHITECTURES", range(16))
            report = api.doctor(Where(ports=boards.ports))
            observer = Script()
            result = write(boards.ports, observer)
        assert write(boards.ports)["plan"]["estimate"] == before  # as virtual boards again
    assert report["stored"]
    assert {mac: each.slowness for mac, each in measurements.load().items()} == {
        each["mac"]: {work: timing["slowness"] for work, timing in each["timings"].items() if timing}
        for each in report["boards"]
    }
    assert result["tokens"] == reference_tokens()
    assert result["plan"]["estimate"]["tokens_per_s"] < before["tokens_per_s"] / 1.5
    assert "measured on 2 of 2 boards" in observer.notes[0]
    planned = api.plan(MODEL, "2xesp32")
    assert (unmeasured["measured"], planned["measured"]) == ([], ["esp32"])
    assert planned["shards"][0]["capacity"] == min(each["capacity"] for each in report["boards"])
