"""What broke for others with ESP-NOW and Wi-Fi. Each test's docstring names the report."""

import random
from dataclasses import replace

import pytest
from mpremote.transport_serial import SerialTransport

from espflock import api
from espflock.api import Where
from espflock.cluster import cluster, health, supervisor
from espflock.cluster.board import Board
from espflock.errors import RunError, UserError
from espflock.sim.faults import Quirks
from tests.rig import (
    CONTEXT,
    MODEL,
    Script,
    boards_with,
    in_mid_run,
    main_py,
    name_of,
    reference_tokens,
    write,
)

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

FILL_THE_HEAP = """
import esp32, gc, network
from flock.memory import free_bytes
network.WLAN(network.STA_IF).active(True)
hoard = None
while sum(area[1] for area in esp32.idf_heap_info(esp32.HEAP_DATA)) >= 20000:
    hoard = hoard, bytearray(500)
print(free_bytes())
"""


def test_report_02_a_shard_that_breaks_the_radios_reserve_is_refused(monkeypatch):
    """micropython/micropython#18224. The planner is misled, so that the board's own check must catch it."""
    monkeypatch.setattr(Board, "capacity", 10**6)
    needs = api.plan(MODEL, "esp32-s3-psram", training=False, context=CONTEXT)["shards"][0]["bytes"]
    ballast = main_py(f"""
        import flock, flock.memory, flock.node, gc
        run, hoard = flock.node.Node.run, []
        def run_short_of_memory(node):
            while gc.collect() or flock.memory.free_bytes() > {needs - 8000}:
                hoard.append(bytearray(1000))
            run(node)
        flock.node.Node.run = run_short_of_memory
        flock.serve()
    """)
    with boards_with("esp32-c6", {0: ballast}) as boards, pytest.raises(RunError) as refusal:
        write(boards.ports)
    assert name_of(boards, 0) in str(refusal.value)
    assert "the shard leaves the radio too little" in str(refusal.value)


def test_report_02_a_shard_is_not_refused_for_a_loader_that_lingers():
    """A stale pointer keeps that module now and then. Here, 8 kB past the capacity stand for it."""
    lingering = main_py("""
        import flock, flock.memory, flock.node, gc, sys
        measure = flock.node.Node.measure
        def measure_with_loader(node):
            hoard = None
            while "flock.modes.pipeline" in sys.modules and flock.memory.free_bytes() > node.margin - 8000:
                hoard = hoard, bytearray(200)
                gc.collect()
            measure(node)
            while hoard:
                hoard = hoard[0]
        flock.node.Node.measure = measure_with_loader
        flock.serve()
    """)
    with boards_with("2xesp32", {0: lingering, 1: lingering}) as boards:
        assert write(boards.ports)["tokens"] == reference_tokens()


def test_report_02_room_inside_pythons_heap_does_not_count_for_the_radio():
    """On this chip the heap's last growth takes a large part of the reserve, and leaves most of it unused."""
    with boards_with("esp32-c6", {0: main_py("")}) as boards:
        repl = SerialTransport(boards.ports[0], timeout=10)
        repl.enter_raw_repl(soft_reset=False)
        assert int(repl.exec(FILL_THE_HEAP, None)) < 0
        repl.serial.close()


@pytest.mark.parametrize("ports", [2, 1], ids=["on a port", "relayed"])
def test_report_02_a_board_that_goes_deaf_is_named(monkeypatch, ports):
    monkeypatch.setattr(cluster, "_SUSPICION_MS", 300)
    monkeypatch.setattr(health, "DEAF_MS", 2200)
    monkeypatch.setattr(cluster, "_STALL_MS", 8000)
    monkeypatch.setattr(supervisor, "_PATIENCE_MS", 200)
    deafen = in_mid_run("espnow.ESPNow.recvinto = lambda *_: 0")
    with boards_with("2xesp32", {1: deafen}) as boards, pytest.raises(RunError) as failure:
        write(boards.ports[:ports])
    assert str(failure.value).startswith(f"Board {name_of(boards, 1)} hears no other board.")


def test_report_03_the_radio_starts_before_any_weights_load():
    """micropython/micropython#18859."""
    with boards_with("2xesp32") as boards:
        before_upload = []
        script = Script({"Uploading": lambda: before_upload.extend(boards.statistics())})
        assert write(boards.ports, script)["tokens"] == reference_tokens()
    assert [board.radio_frames_sent > 0 for board in before_upload] == [True, True]


@pytest.mark.parametrize(("error", "why"), [("OSError", "Out of Memory"), ("RuntimeError", "Unknown Error")])
def test_report_03_a_board_whose_wifi_does_not_start_says_why(error, why):
    with boards_with("esp32-c3", quirks={0: Quirks(wifi_error=error)}) as boards:
        with pytest.raises(UserError, match=f"{name_of(boards, 0)} cannot serve: its link did not .*{why}"):
            write(boards.ports)
        assert not boards.statistics()[0].resets


def test_report_04_a_radio_that_refuses_a_rate_goes_on_at_the_default():
    """micropython/micropython#18311."""
    with boards_with("2xesp32", quirks={0: Quirks(rate_fails=True)}) as boards:
        assert write(boards.ports)["tokens"] == reference_tokens()
        assert [board.radio_rate > 0 for board in boards.statistics()] == [False, True]


def test_report_05_frames_with_a_members_address_change_nothing():
    """espressif/esp-idf#8574. Lost frames are acknowledged by the radio, and damaged ones are delivered."""
    rng = random.Random(0)
    with (
        boards_with(Where("2xesp32", faults="loss=0.02,corrupt=0.03")) as boards,
        boards.medium.listen() as air,
    ):

        class Forger(Script):
            def advance(self, count, loss=None):
                frame = air[-1]
                altered = frame.payload[:-1] + bytes([frame.payload[-1] ^ 1])
                for payload in (altered, rng.randbytes(1470), rng.randbytes(60), frame.payload):
                    boards.medium.inject(replace(frame, payload=payload))
                boards.medium.inject(rng.choice(air))

        assert write(boards.ports[:1], Forger())["tokens"] == reference_tokens()
        assert all(board.frames_lost and not board.resets for board in boards.statistics())
