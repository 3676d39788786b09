"""What MicroPython's ESP32 port does, under emulation or by its source, that the firmware must bear."""

import dataclasses
import itertools
import time

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster import discovery, health, measurements
from espflock.cluster.connection import connect
from espflock.demo import SHIP_LOG
from espflock.devices import firmware
from espflock.devices.flashing.filesystem import folders_above
from espflock.devices.network import Network, board_files
from espflock.devices.profiles import profile
from espflock.models.cost import Workload
from espflock.models.language import open_language_model
from espflock.modes.session import open_session
from espflock.progress import Observer
from espflock.sim.interpreter import find_interpreter
from espflock.sim.medium import shared_medium
from flockcore.frames import CAST
from flockcore.messages import HEARTBEAT_MS
from tests.micropython import run_with_firmware
from tests.rig import (
    CONTEXT,
    MODEL,
    Script,
    boards_with,
    boot_py,
    in_mid_run,
    main_py,
    reference_tokens,
    stage_files,
    until,
    write,
)
from tests.sensors import at_the_prompt, deployed_files, random_classifier
from tests.tiny import tiny_shape, write_tiny_model

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

READS_OF_LOOSE_FILES = 58_177  # in one boot of the real port, with each module in a file of its own


def test_a_burst_past_the_capacity_leaves_wifi_its_memory(micropython, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython))
    burst = in_mid_run("burst(beyond=10_000)")
    with boards_with("2xesp32", {1: burst}) as boards:
        result = write(boards.ports)
        assert not boards.statistics()[1].radio_frames_dropped
    assert result["tokens"] == reference_tokens()


def test_a_board_whose_heap_has_taken_wifis_memory_says_so_and_comes_back():
    with boards_with("2xesp32", {1: in_mid_run("starve()")}) as boards:
        result = write(boards.ports, retries=4)
        assert boards.statistics()[1].resets == ("hard",)
    assert result["tokens"] == reference_tokens()


def test_a_boot_reads_no_more_for_the_weights_on_its_flash():
    def reads(stored):
        with boards_with("esp32-s3-psram", stored=stored) as boards:
            api.discover(Where(ports=boards.ports))
            return boards.statistics()[0].flash_reads

    assert reads({"/espflock/stages/00": bytes(4_000_000)}) < 1.2 * reads({})


def test_boards_that_differ_by_a_few_bytes_are_planned_alike():
    hoarding = boot_py("import gc; gc.collect(); hoard = bytearray(500)")
    with boards_with("2xesp32", {1: hoarding}) as boards:
        result = write(boards.ports)
    assert len({board["capacity"] for board in result["boards"]}) == 2
    assert len({shard["capacity"] for shard in result["plan"]["shards"]}) == 1


def test_a_stale_pointer_keeps_no_released_shard(micropython32, monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    with boards_with("6xesp32-s3", stored=stage_files("fables")) as running:
        where = Where(ports=running.ports)
        api.train("fables", SHIP_LOG, where=where, runs=tmp_path, tokens=64, context=31)
        with connect(where, Observer()) as (cluster, boards):
            cluster.boards = boards
            cluster.call_all("release")
            for board, counts in cluster.call_all("statistics").items():
                assert counts["free"] > 0.92 * board.capacity


BLOCKED = """
import sys
class Chip:
    HEAP_DATA, free = 4, 4
    idf_heap_info = lambda _: [(100_000, Chip.free, Chip.free, 4)]
class Driver:
    _data, tries = [None, bytearray(1470)], 0
    config = lambda name: bytes(6)
    add_peer = lambda mac: None
    def send(mac, packet, wait):
        Driver.tries += 1
        if Chip.free == 4:
            raise OSError(-12391, "ESP_ERR_ESPNOW_NO_MEM")
        return True
sys.modules.update(espnow=Driver, esp32=Chip)
from flock.links.radio import Radio
radio = Radio(Driver, Driver, bytes(16))
print([radio.send(bytes(13)) for _ in range(3)], Driver.tries)
Chip.free = 30_000
print(radio.send(bytes(13)))
"""


def test_after_one_blocked_send_no_other_is_tried_until_there_is_memory(micropython64, tmp_path):
    assert run_with_firmware(micropython64, tmp_path, BLOCKED) == "[False, False, False] 1\nTrue\n"


def test_frames_on_their_way_are_not_taken_for_a_starved_radio():
    backed_up = boot_py("""
        import espnow
        send = espnow.ESPNow.send
        def with_a_window_of_others(self, mac, packet, wait):
            for _ in range(15 * (mac == b"\\xff" * 6)):
                send(self, mac, packet, wait)
            return send(self, mac, packet, wait)
        espnow.ESPNow.send = with_a_window_of_others
    """)

    class Lingering(Script):
        def text(self, piece):
            time.sleep(HEARTBEAT_MS / 1000 / 5)

    with boards_with("2xesp32", {1: backed_up}) as boards:
        assert write(boards.ports, Lingering())["tokens"] == reference_tokens()


FULL_HEAP = """
import gc, sys
sys.modules["esp32"] = object
from flock.node import Node
from flock import stages
class Thing:
    empty = stages.empty
node, shard, stage = Node({}, bytes(6), None, None, {}), Thing(), Thing()
node.shard, node.plan = shard, 1
stage.weights, shard.stages, shard.inbox = None, {0: stage}, []
for size in (4096, 64, 0):
    try:
        while True:
            stage.weights = (stage.weights, bytearray(size) if size else None)
    except MemoryError:
        pass
shard = stage = None
node.release()
print(node.shard, node.plan)
"""


def test_a_shard_that_fills_the_heap_can_be_released(micropython64, tmp_path):
    assert run_with_firmware(micropython64, tmp_path, FULL_HEAP) == "None 0\n"


def test_the_archive_can_be_mounted_again_and_asked_for_its_size(micropython64, tmp_path):
    again = "import os, sys; del sys.modules['flock']; import flock, flock.jobs; print(os.statvfs('/_')[2])"
    assert run_with_firmware(micropython64, tmp_path, again) == "0\n"


def test_no_heap_is_walked_while_a_shard_is_loaded():
    walks = []

    class Watcher(Script):
        def text(self, piece):
            walks.append(boards.statistics()[0].heap_walks)
            if len(walks) == 1:
                time.sleep(8.5 * HEARTBEAT_MS / 1000)  # an idle board measures its heap every eighth beat

    with boards_with("esp32-s3-psram") as boards:
        api.generate(MODEL, "Once", where=Where(ports=boards.ports), tokens=9, top_k=5, observer=Watcher())
    assert len(walks) > 2 and len(set(walks)) == 1


def test_garbage_gets_room_in_proportion_to_the_weights_in_psram():
    """Or each of its frequent collections would read them all."""
    fill = """
import flock, gc
pinning, hoard = flock.borrow("flock.pinning"), None
while (sizes := pinning.sizes())[1] < 400_000 or sizes[2] > 50_000:
    hoard = hoard, [bytearray(1000) for _ in range(20)]
class node: pause = bool
pinning.make_room(node)
"""
    with boards_with("esp32-s3-psram", {0: main_py("")}) as boards, at_the_prompt(boards.ports[0]) as board:
        _, used, free = board.evaluate(fill, "pinning.sizes()")
    assert free > used / 2


def test_a_boot_reads_little_of_a_flash_that_was_written_as_on_a_chip():
    files = board_files(profile("esp32"), Network(bytes(16)), find_interpreter().architecture, 0)
    with boards_with("esp32", {0: lambda _: {}}) as boards:
        with at_the_prompt(boards.ports[0]) as board:
            for folder in sorted(folders_above(files)):
                board.make_folder(folder)
            for path, data in files.items():
                board.write(path, data)
        api.discover(Where(ports=boards.ports))
        before = boards.statistics()[0]
        boards.reset(0)
        api.discover(Where(ports=boards.ports))
        after = boards.statistics()[0]
    lookups, reads = after.flash_lookups - before.flash_lookups, after.flash_reads - before.flash_reads
    print(f"{lookups} lookups, {reads} reads, {after.flash_bytes_read - before.flash_bytes_read} bytes")
    assert 1000 < reads < READS_OF_LOOSE_FILES / 8 and lookups < 150


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_heartbeats_go_on_during_a_load_also_through_a_relay(monkeypatch, tmp_path, link):
    heard, hear = {}, health.Health.hear

    class Timing(Observer):
        began = None

        def clock(self, seconds):
            self.seconds = seconds

        def phase(self, name, *_):
            if name == "Loading shards":
                self.began = 1000 * self.seconds()

    def note(self, heartbeat, now):
        heard.setdefault(heartbeat.mac, []).append(now)
        hear(self, heartbeat, now)

    monkeypatch.setattr(health.Health, "hear", note)
    path = write_tiny_model(tmp_path, tiny_shape(dim=256, hidden=512, layers=6))  # 3.6 MB
    where = Where("2xesp32-s3-psram", link=link, paced=True, faults="usb=1")
    observer = Timing()
    settings = {"stored": stage_files(path), "every_board": True}
    with open_session(
        open_language_model(path), None, Workload.for_generating(8, 0, 1), where, observer, **settings
    ):
        pass
    assert len(heard) == 2
    for beats in heard.values():
        times = [observer.began, *(at for at in beats if at >= observer.began)]
        gaps = [late - early for early, late in itertools.pairwise(times)]
        assert len(gaps) >= 3 and max(gaps) < 2 * HEARTBEAT_MS


def test_the_host_waits_for_a_board_that_boots_slowly(monkeypatch):
    monkeypatch.setattr(discovery, "_RETURN_MS", 500)
    slow = boot_py("import machine, time\ntime.sleep(5 * (machine.reset_cause() == machine.HARD_RESET))")
    with boards_with("2xesp32", {1: slow}) as boards:
        script = Script({"Loading shards": lambda: boards.statistics()[1].resets or boards.reset(1)})
        where = Where(ports=boards.ports, wait=0)
        result = api.generate(MODEL, "Once upon", where=where, tokens=30, context=CONTEXT, observer=script)
    assert result["tokens"] == reference_tokens() and result["recoveries"] == 1


FIXED_BOARD = """
    from flock.rounds import Model
    import network, time
    station = network.WLAN(network.STA_IF)
    station.active(True)
    station.connect("home", "secret")
    model = Model()
    while True:
        if not model.poll():
            time.sleep_ms(10)
"""


@pytest.mark.long
def test_a_board_follows_an_anchor_and_not_its_recording():
    def fixed_board(files):
        return main_py(FIXED_BOARD)(files) | deployed_files(random_classifier((3, 2)))

    def channels_of_heartbeats():
        return [each.channel for each in air if each.source == boards.macs[0] and len(each.payload) == 83]

    options = {"key": bytes(16), "medium": None}
    with shared_medium() as options["medium"], options["medium"].listen() as air:
        with boards_with("2xesp32-s3", {1: fixed_board}, expected=1, **options) as boards:
            boards.access_point(9)
            until(lambda: any(frame.channel == 9 for frame in air[-3:]) and len(air) > 20)
            with connect(Where(ports=boards.ports[:1]), Observer()) as (cluster, [board]):
                cluster.answers([cluster.ask(board, "seek", 9, 9, 9)])
            until(lambda: channels_of_heartbeats()[-6:] == [9] * 6)
        recording = [frame for frame in air if frame.source == boards.macs[1] and len(frame.payload) < 70]
        with boards_with("esp32-s3", **options) as boards:
            air.clear()
            for frame in itertools.cycle(recording):
                if len(channels_of_heartbeats()) == 6:
                    break
                options["medium"].inject(dataclasses.replace(frame, channel=6))
                time.sleep(0.02)
            assert channels_of_heartbeats() == [6] * 6


def test_wires_raise_no_interrupt_for_each_byte():
    with boards_with(Where("2xesp32", link="uart", topology="line")) as boards:
        until(lambda: boards.statistics()[1].wire_interrupts and boards.statistics()[0].wire_bytes_sent > 200)
        first, second = boards.statistics()
    assert 0 < second.wire_interrupts < first.wire_bytes_sent / 10


CHANGE_OF_BAUD = f"""
import time
from flock.links.wires import Wires
from flockcore import frames
wires = Wires(1, [[1, 4, 5], [2, 6, 7]])
wires.send(frames.build({CAST}, 2, 1, b"on its way"), 0)
time.sleep_ms(50)
wires.set_baud(921_600)
frame = wires.receive()
noise = sum(wires.uarts[1].any() for _ in range(200))
"""


def test_a_change_of_baud_loses_no_frame_and_an_open_pin_brings_no_noise():
    class Looped(Where):
        def wires(self):
            return [(0, 4, 0, 5)]

    with boards_with(Looped("esp32-s3"), {0: main_py("")}) as boards, at_the_prompt(boards.ports[0]) as board:
        assert board.evaluate(CHANGE_OF_BAUD, "(frame and bytes(frame[13:]), noise)") == (b"on its way", 0)


def test_a_c6_sends_at_the_quick_rate():
    with boards_with("esp32-c6") as boards:
        assert write(boards.ports)["tokens"] == reference_tokens()
        assert boards.statistics()[0].radio_rate > 0


def test_a_plan_counts_the_flash_that_a_board_has(monkeypatch):
    larger = dataclasses.replace(profile("esp32-s3"), filesystem=14 << 20)
    monkeypatch.setattr("espflock.cluster.connection.parse_boards", lambda _: [larger])
    with connect(Where("esp32-s3"), Observer()) as (_, found):
        [offer] = measurements.offers(found, {})
    assert offer.profile.filesystem == 2 << 20 and offer.holds(0, 13 << 20) and not offer.holds(0, 14 << 20)


def test_viper_kernels_overflow_the_first_esp32s_executable_memory(monkeypatch):
    """When they had 13,335 bytes, they and the cipher took about 14,200 there, of 10,408."""
    chip = profile("esp32")
    assert firmware.machine_code_in_heap(chip) == 0
    monkeypatch.setitem(firmware.MACHINE_CODE_BYTES["xtensawin"], "viper", 13_335)
    monkeypatch.setitem(firmware.NARROW_CODE_BYTES["xtensawin"], "viper", 0)  # which they then lacked
    assert firmware.machine_code_in_heap(chip, "viper") == pytest.approx(14_200 - 10_408, abs=400)
