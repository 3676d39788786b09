import io
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import serial
from rich.console import Console

from espflock import api
from espflock.api import Where
from espflock.cli.display import Display
from espflock.cli.monitor_view import MonitorView
from espflock.cluster.monitor import MonitorObserver, Row, frame_text
from espflock.devices import console
from espflock.devices.known import update_known
from espflock.devices.ports import Port
from espflock.progress import BoardStatus
from espflock.sim.medium import BROADCAST, Frame
from flockcore import frames, messages
from tests.rig import Script, boards_with, boot_py, main_py, name_of, reference_tokens, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))


class Watcher(MonitorObserver):
    """`story` is a generator that yields conditions, and goes on as each comes true. Its end is Ctrl-C."""

    def __init__(self, story):
        self.events, self.rows = [], {}
        self._story, self._condition = story(self), lambda: True
        self.finished = False

    def event(self, event):
        self.events.append(event)

    def table(self, rows):
        self.rows = {row.mac or row.port: row for row in rows}
        while self._condition():
            self._condition = next(self._story, None)
            if not self._condition:
                self.finished = True
                raise KeyboardInterrupt

    def shows(self, name, **cells):
        return lambda: name in self.rows and vars(self.rows[name]).items() >= cells.items()

    def said(self, name, text):
        return lambda: any(event.board == name and text in event.text for event in self.events)


def watch(ports, story):
    watcher = Watcher(story)
    result = api.monitor(Where(ports=ports), seconds=120, observer=watcher)
    assert watcher.finished, result
    return result


def test_the_table_has_relayed_boards_and_their_link_errors():
    with boards_with("esp32,esp32-c6") as boards:
        near, far = name_of(boards, 0), name_of(boards, 1)

        def story(see):
            yield see.shows(far, state="alive", relayed=True, port=boards.ports[0], damaged=0)
            for _ in range(3):
                boards.medium.inject(Frame(bytes(6), boards.macs[1], bytes(40), 6))
            yield see.shows(far, damaged=3)
            boards.medium.inject(Frame(bytes(6), BROADCAST, bytes(40), 6))
            yield see.shows(near, relayed=False, damaged=1)
            boards.reset(1)
            yield see.said(far, "restarted; this is boot 2")

        result = watch(boards.ports[:1], story)
    assert all(board["free"] > 30_000 and board["load"] == 0 for board in result["boards"])
    assert {event["kind"] for event in result["events"]} == {"note"}


def test_a_board_is_followed_to_another_port():
    with boards_with("esp32-s3") as boards:
        name = name_of(boards, 0)

        def story(see):
            yield see.shows(name, state="alive")
            boards.unplug(0)
            yield see.shows(name, state="unplugged")
            port = boards.plug(0)
            update_known(add=[Port(port)])
            yield see.shows(name, state="alive", port=port, boots=2)
            boards.reset(0, "panic")
            yield see.said(name, "Guru Meditation Error")
            yield see.said(name, "\0\\xfe\\x80\\xe0ESP-ROM:esp32s3")

        assert len(watch(boards.ports, story)["boards"]) == 1


BRIDGE = Port("ttyUSB0", (0x1A86, 0x7523), None, "1-2")


@pytest.mark.parametrize(
    ("before", "now", "is_back"),
    [
        (BRIDGE, BRIDGE, True),
        (BRIDGE, Port("ttyUSB0"), False),
        (BRIDGE, Port("ttyUSB0", BRIDGE.usb_id, None, "1-3"), False),
        (BRIDGE, Port("ttyUSB0", (0x2341, 0x43), None, "1-2"), False),
        (Port("ttyACM0", (1, 2), "a", "1-2"), Port("ttyACM0", (1, 2), "a", "1-3"), True),
        (Port("ttyACM0", (1, 2), "a", "1-2"), Port("ttyACM0", (1, 2), "b", "1-2"), False),
        (Port("pts/1"), Port("pts/1"), False),
    ],
)
def test_a_name_that_another_device_has_taken_is_not_opened_again(monkeypatch, before, now, is_back):
    monkeypatch.setattr(console, "port_named", lambda _: now)
    assert console.is_back(before.name, before) == is_back


def test_a_board_at_the_repl_is_left_as_it_was():
    with boards_with("esp32-c3", {0: main_py("kept = 6 * 7")}) as boards:
        (port,) = boards.ports
        with serial.Serial(port, timeout=10) as terminal:
            terminal.write(b"kept\r")
            assert terminal.read_until(b"42\r\n>>> ").endswith(b">>> ")
            terminal.write(b"kept +")
            assert terminal.read_until(b"+").endswith(b"+")

        def story(see):
            yield see.shows(port, state="repl")

        result = watch([port], story)
        with serial.Serial(port, timeout=10) as terminal:
            terminal.write(b" 1\r")
            assert b"43" in terminal.read_until(b">>> ")
        assert not boards.statistics()[0].resets
    assert [event for event in result["events"] if event["kind"] == "text"] == []


def test_a_run_goes_on_while_another_port_is_watched():
    with boards_with("2xesp32") as boards:
        results = []
        run = threading.Thread(target=lambda: results.append(write(boards.ports[:1], Script())))

        def story(see):
            yield see.shows(name_of(boards, 1), state="alive")
            run.start()
            yield lambda: not run.is_alive() and all(row.tokens for row in see.rows.values())

        watch(boards.ports[1:], story)
    assert results[0]["tokens"] == reference_tokens()


def test_piped_lines_and_the_log_hold_a_traceback_and_no_control_character(espflock):
    hostile = boot_py(r"""
        import select, sys
        greeted = select.poll()
        greeted.register(sys.stdin, select.POLLIN)
        greeted.poll()
        print("\x1b[2J[red]# a\rb \u202e #+ #<")
        raise ValueError("from boot.py")
    """)
    Path("log").write_text("an earlier line\n")
    with boards_with("esp32", {0: hostile}) as boards:
        outcome = espflock("monitor", "--port", boards.ports[0], "--seconds", 1.2, "--log", "log")
    assert outcome.code == 0
    for shown in (outcome.out, Path("log").read_text()):
        printed = re.findall(r"\| (.*)", shown)
        start = printed.index(r"\x1b[2J[red]# a\rb \u202e #+ #<")
        assert printed[start + 1] == "Traceback (most recent call last):"
        assert printed[start + 2].startswith('  File "boot.py", line 7')
        assert printed[start + 3] == "ValueError: from boot.py"
        assert shown.replace("\n", "").isprintable() and "#>" not in shown
    assert Path("log").read_text().startswith("an earlier line\n")
    assert re.search(r"^\? +\S+ +repl", outcome.out, re.MULTILINE)


def test_ctrl_c_ends_it_with_one_json_document():
    command = [sys.executable, "-m", "espflock", "monitor", "--sim", "esp32", "--json", "--heartbeats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any("> heartbeat" in line for line in run.stderr)
        finally:
            run.send_signal(signal.SIGINT)
        result = json.loads(run.communicate(timeout=20)[0])
    assert run.returncode == 0
    assert [board["state"] for board in result["boards"]] == ["alive"]
    assert "heartbeat" in {event["kind"] for event in result["events"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--port ./nothing", "Cannot open"),
        ("--sim esp32 --seconds 0", "--seconds"),
        ("--sim esp32 --seconds nan", "--seconds"),
        ("--sim esp32 --log no/such/folder", "Give --log another file"),
        ("", "espflock flash"),
    ],
)
def test_a_mistake_gets_a_message(espflock, arguments, expected):
    outcome = espflock("monitor", *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert expected in outcome.err


def test_frames_are_decoded():
    def text(frame_type, payload=b""):
        return frame_text(bytes(frames.stamp(frames.build(frame_type, 1, 2, payload), 0xABC, 7)))

    assert text(3, messages.pack(messages.REPLY, 5, 9, b"[1]")) == "reply (plan 5, ticket 9): [1]"
    assert text(1, messages.pack(messages.ERROR, 5, 9, b"Trace")) == "error (plan 5, ticket 9): Trace ..."
    assert text(2, b"back") == "4 more bytes of a message (connection 000abc, number 7)"
    assert text(frames.OPEN) == "open (connection 000abc, number 7)"
    assert all(text(frame_type, bytes(size)) for frame_type in range(16) for size in range(12))


MAC = "24:0a:c4:01:02:03"


def test_the_monitors_table_fits_80_columns():
    screen = Console(file=io.StringIO(), width=80)
    row = Row(MAC, "/dev/cu.usbserial-0001", True, "unplugged", 1, 999_999, 1.0, 99_900, 9, 99_999, 5)
    with MonitorView(screen, None) as view:
        view.table([row])
    heading, row = screen.file.getvalue().strip().splitlines()
    assert row.split() == [
        MAC,
        "via",
        "cu.u..-0001",
        "unplugged",
        "999999",
        "100%",
        "99.9",
        "kB",
        "99999",
        "5",
    ]
    assert heading.split()[-1] == "Refused"


def test_a_runs_table_fits_80_columns_and_has_the_plans_numbers(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    display = Display(stream_text=False)
    plan = api.plan("fables", "esp32-c3,6xesp32-s3")
    display.planned(plan, "virtual")
    stages = "feed-forward 4, head, embedding, attention 0"
    display.boards([BoardStatus(MAC, stages, "inactive", 1.0, 99_900, 9_999_999)] * len(plan["shards"]))
    screen = Console(file=io.StringIO(), width=80)
    screen.print(display.live.get_renderable())
    rows = screen.file.getvalue().splitlines()[2:]
    assert [row.split()[:2] for row in rows] == [[str(shard["board"]), MAC] for shard in plan["shards"]]
