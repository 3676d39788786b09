"""What broke for others on the USB console. Each test's docstring names the report."""

import contextlib
import json
import queue
import subprocess
import sys
import time
import types

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.cluster import cluster, discovery
from espflock.cluster.gateway import Gateway
from espflock.devices import console
from espflock.devices.console import Console, close_port, open_port
from espflock.devices.network import SETTINGS_PATH
from espflock.devices.ports import Port
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.sim.faults import Quirks
from flockcore import frames
from tests.rig import boards_with, main_py, name_of, reference_tokens, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

ECHO = main_py("""
    import machine
    from flock.links.console import Console
    link = Console()
    while True:
        frame = link.receive()
        link.send(frame) if frame else machine.idle()
""")
BRIDGE, CP2102, NATIVE = (0x1A86, 0x7523), (0x10C4, 0xEA60), (0x303A, 0x4001)


def found(ports):
    return [board["mac"] for board in api.discover(Where(ports=ports))["boards"]]


def test_report_01_no_reply_stalls_on_a_full_usb_packet():
    """micropython/micropython#19651. No heartbeat follows these replies to push them out."""
    arrivals = queue.SimpleQueue()
    with (
        boards_with("esp32-c3", {0: ECHO}) as boards,
        contextlib.closing(Console(boards.ports[0], arrivals.put)) as link,
    ):
        for size in range(frames.MAX_FRAME - frames.HEADER + 1):
            frame = frames.build(frames.FIRST, 1, 2, bytes(range(size)))
            link.send(frame)
            link.flush(0)
            while not (reply := arrivals.get(timeout=5).frame):
                link.flush(0)
            assert reply == frame


def test_report_06_a_board_that_resets_when_its_port_opens_is_found():
    """micropython/micropython#16142."""
    with boards_with("esp32", quirks={0: Quirks(resets_on_open=True)}) as boards:
        assert found(boards.ports) == [name_of(boards, 0)]
        assert boards.statistics()[0].resets == ("power",)


def test_report_06_a_board_that_never_answers_gives_a_timely_error():
    paced = Where("esp32", paced=True)  # so that the time is the board's, and not a busy PC's
    with (
        boards_with(paced, quirks={0: Quirks(never_answers=True)}) as boards,
        cluster.Cluster(boards.ports, Observer(), boards.wait) as opened,
    ):
        with pytest.raises(UserError, match=f"No espflock firmware answers on {boards.ports[0]}"):
            discovery.discover(opened)
        assert opened.now < 11_000


def test_report_06_boards_that_mpremote_left_at_either_repl_are_started_again():
    with boards_with("2xesp32") as boards:
        friendly, raw = boards.ports
        command = [sys.executable, "-m", "mpremote", "connect", friendly, "exec", "pass"]
        subprocess.run(command, check=True, timeout=30)
        with serial.Serial(raw, timeout=10) as port:  # as after an mpremote that was killed
            port.write(b"\r\x03")
            assert port.read_until(b">>> ").endswith(b">>> ")
            port.write(b"\x01")
            assert port.read_until(b"to exit\r\n>").endswith(b"to exit\r\n>")
        assert found(boards.ports) == sorted([name_of(boards, 0), name_of(boards, 1)])


class RecordingPort:
    """Notes DTR and RTS at each change while it is open. pyserial opens with both high unless told."""

    in_waiting = 0

    def __init__(self):
        vars(self).update(dtr=True, rts=True, is_open=False, states=[])

    def __setattr__(self, name, value):
        vars(self)[name] = value
        if self.is_open and [(self.dtr, self.rts)] != self.states[-1:]:
            self.states.append((self.dtr, self.rts))

    def open(self):
        self.is_open = True

    def close(self):
        self.is_open = False

    def read(self, size):
        time.sleep(0.01)
        return b""

    def write(self, data):
        pass


@pytest.fixture
def plug(monkeypatch):
    def plugged(usb_id, platform="linux"):
        port = RecordingPort()
        monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: port)
        monkeypatch.setattr(console, "port_named", lambda name: Port(name, usb_id))
        monkeypatch.setattr(console, "sys", types.SimpleNamespace(platform=platform))
        return port

    return plugged


BOTH, DTR_ONLY, NEITHER = (True, True), (True, False), (False, False)


@pytest.mark.parametrize(
    ("usb_id", "platform", "setting", "states"),
    [
        (NATIVE, "linux", "", [BOTH]),
        (NATIVE, "win32", "low", [BOTH]),
        (BRIDGE, "win32", "", [BOTH]),
        (CP2102, "darwin", "", [BOTH]),
        (CP2102, "win32", "", [NEITHER, DTR_ONLY, BOTH]),
        (CP2102, "win32", "low", [NEITHER]),
        (BRIDGE, "linux", "low", [NEITHER]),
    ],
)
def test_report_07_dtr_stays_high_and_rts_never_stands_alone(
    plug, monkeypatch, usb_id, platform, setting, states
):
    """micropython/micropython#17960."""
    monkeypatch.setenv("ESPFLOCK_DTR", setting)
    port = plug(usb_id, platform)
    connection = open_port("port")
    assert port.states == states
    close_port(connection)
    assert port.states == states + ([DTR_ONLY, NEITHER] if states[-1] == BOTH else [])


@pytest.mark.parametrize(("usb_id", "states"), [(BRIDGE, [BOTH, DTR_ONLY, NEITHER]), (NATIVE, [BOTH])])
def test_report_06_a_board_that_dtr_holds_in_reset_is_let_go(plug, usb_id, states):
    """micropython/micropython#17532."""
    port = plug(usb_id)
    with contextlib.closing(Console("port", print)) as link:
        gateway = Gateway(link)
        for now in range(0, discovery._PATIENCE_MS // 2, 100):
            gateway.poll(now)
        assert port.states == states


def test_report_07_bytes_lost_from_replies_are_recovered():
    with boards_with("esp32-s3", quirks={0: Quirks(console_loss=0.001)}) as boards:
        opened = cluster.Cluster(boards.ports, Observer())
        with opened:
            (board,) = opened.boards = discovery.discover(opened)
            while board.gateway.console.damaged < 5:
                (about,) = opened.call_all("describe").values()
                assert about == board.about


def test_report_08_a_long_reply_on_a_slow_console_is_not_late(monkeypatch):
    """micropython/micropython#18369. Each reply takes twice as long as the time limits set here."""
    monkeypatch.setattr(discovery, "_DESCRIBE_MS", 1000)
    monkeypatch.setattr(cluster, "_STALL_MS", 1000)
    paced = Where("esp32-s3-psram", paced=True)  # so that a busy PC adds no time

    def with_a_long_description(files):
        settings = json.loads(files[SETTINGS_PATH])
        settings["installed"]["padding"] = "x" * 14_000
        return files | {SETTINGS_PATH: json.dumps(settings).encode()}

    with (
        boards_with(paced, {0: with_a_long_description}, quirks={0: Quirks(slow_console=True)}) as on,
        cluster.Cluster(on.ports, Observer(), on.wait) as opened,
    ):
        (board,) = opened.boards = discovery.discover(opened)
        assert opened.call_all("describe") == {board: board.about}
        assert len(board.about["installed"]["padding"]) == 14_000
        assert board.gateway.console.bytes_received < 2 * 14_000 * 2  # little was sent twice


def test_report_08_a_slow_console_relays_a_run():
    with boards_with("2xesp32", quirks={0: Quirks(slow_console=True)}) as boards:
        result = write(boards.ports[:1])
    assert result["tokens"] == reference_tokens()
    assert sorted(board["relayed"] for board in result["boards"]) == [False, True]
