"""The ESP32-P4, which has no radio."""

import ast
import json

import pytest

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.devices import network
from espflock.devices.flashing.images import how_to_get
from espflock.devices.flashing.interpreter import Interpreter
from espflock.errors import UserError
from tests.desk import on_board
from tests.rig import boards_with
from tests.sensors import random_classifier

pytest_plugins = ["tests.desk"]

# As MicroPython's variant C6_WIFI names itself.
WITH_A_C6 = b"""
import os
class Name:
    machine = "Generic ESP32P4 module with WIFI module of external ESP32C6 with ESP32-P4"
    release = os.uname().release
os.uname = lambda: Name
"""
WRITER = """
from flock.writer import Model
print("wrote", repr("".join(Model().generate("The", 9, 0))))
"""
IN_ROUNDS = """
from flock.rounds import Model
model = Model()
model.learn([1] * 24, "class 1")
while model.poll():
    pass
print(sum(model.rows().values()), type(model._node.link).__name__)
"""


def outcomes(flashed):
    return [board["error"] or board["status"] for board in flashed.boards]


def test_a_plan_with_a_p4_is_on_wires():
    boards = "esp32-s3,esp32-p4,esp32-c6"
    planned = api.plan("fables", boards)
    assert planned["wiring"] and planned == api.plan("fables", boards, link="uart")
    assert Where(boards, baud=115_200, topology="line").wired and not Where("2xesp32-s3").wired


@pytest.mark.parametrize(
    "given, option", [({"link": "espnow"}, "--link espnow"), ({"radio_rate": "1M"}, "--radio-rate")]
)
def test_the_radio_is_refused(given, option):
    with pytest.raises(UserError, match=f"esp32-p4 has no radio.* Leave {option} out"):
        api.plan("fables-mini", "esp32,esp32-p4", **given)
    [listed] = [each for each in api.plan("fables-mini", **given)["options"] if each["profile"] == "esp32-p4"]
    assert (listed["obstacle"], listed["tokens_per_s"]) == ("it has no radio", None)


def test_among_all_profiles_only_the_p4_is_planned_on_wires():
    options = api.plan("fables-mini")["options"]
    [wired] = [each for each in options if each["link"] == "uart"]
    assert wired["tokens_per_s"] == api.plan("fables-mini", "esp32-p4")["estimate"]["tokens_per_s"]


def test_a_mode_that_some_profiles_cannot_run_is_planned_for_the_others():
    planned = api.plan("fables", mode="tensor")
    assert planned["mode"] == "tensor"
    assert "too few for tensor mode" in [each["obstacle"] for each in planned["options"]]


def test_a_model_that_only_p4s_hold_is_told_so(tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 768, "vocab_size": 512, "num_hidden_layers": 1}
    rest = {"model_type": "llama", "num_attention_heads": 6, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest))
    with pytest.raises(UserError, match="fits on 1 x esp32-p4, on wires"):
        api.plan(tmp_path, "2xesp32-s3", context=8192)  # whose caches no other heap holds


def test_the_virtual_chip_lacks_what_the_real_one_lacks(desk):
    code = """
import machine, network, os
for attempt in (lambda: __import__("espnow"), lambda: network.WLAN, lambda: machine.Pin(24),
                lambda: machine.freq(240_000_000), lambda: machine.freq(360_000_000)):
    try:
        attempt()
    except Exception as error:
        print(type(error).__name__)
machine.Pin(54)
print(machine.freq(), os.uname().machine.split()[-1])
"""
    printed = on_board(desk.virtual("esp32-p4").ports[0], code).split()
    assert printed == ["ImportError", "AttributeError", *["ValueError"] * 3, "360000000", "ESP32-P4"]


def test_only_a_chip_with_a_radio_needs_espnow():
    def flaw(chip, *missing):
        return Interpreter(f"A module with {chip}", "", (1, 29, 0), 12038, 16 << 20, list(missing)).flaw

    assert flaw("ESP32-P4", "espnow") is None and "without espnow" in flaw("ESP32-C6", "espnow")
    assert flaw("ESP32-P4", "espnow", "cryptolib").endswith("without cryptolib")


def test_a_mixed_cluster_is_flashed_for_wires_and_trains_as_the_reference(desk):
    wiring = Where("esp32-p4,esp32-c6").wires()
    boards = desk.virtual("esp32-p4,esp32-c6", [{"/boot.py": WITH_A_C6}, {}], wiring=wiring)
    flashed = desk.flash(boards.ports)
    assert outcomes(flashed) == ["ready", "ready"] and json.loads(flashed.out)["link"] == "uart"
    assert (flashed.boards[0]["mac"], flashed.boards[0]["profile"]) == (boards.macs[0].hex(":"), "esp32-p4")

    p4, c6 = (mac.hex(":") for mac in boards.macs)
    split = f"{p4}=head..attention0,{c6}=feed-forward0"
    (desk.folder / "log.txt").write_text(SHIP_LOG.read_text()[:600])
    trained, reference = (
        api.train("fables-mini", "log.txt", tokens=32, context=16, where=each)["adapter_sha256"]
        for each in (Where(ports=boards.ports[:1], split=split), Where(reference=True))
    )
    assert trained == reference
    with pytest.raises(UserError, match="Give --pin"):
        api.blink(boards.ports[0], seconds=0)
    assert api.blink(boards.ports[0], pin=22, seconds=0)["pins"] == [22]
    with pytest.raises(UserError, match=r"no radio\. Leave --link out"):
        api.discover(Where(ports=boards.ports[:1], link="espnow"))


def test_a_cluster_on_the_radio_stays_there(desk):
    radio = network.choose_network(None, None, None)
    ports = desk.virtual("esp32-p4").ports
    assert "no radio, and --link espnow needs one" in outcomes(desk.flash(ports, "--link", "espnow"))[0]
    network.join(radio, "02:00:00:00:00:00")
    [refused] = desk.flash(ports).boards
    assert refused["status"] == "refused" and "uses the radio. Give --link uart" in refused["error"]

    random_classifier((24, 32, 7)).save(desk.folder / "model")
    [board] = api.deploy(desk.folder / "model", where=Where(ports=ports))["boards"]
    assert board["status"] == "deployed" and network.choose_network(None, None, None) == radio
    assert on_board(ports[0], IN_ROUNDS).split()[-2:] == ["1", "Wires"]


def test_a_p4_writes_with_no_pc(tmp_path):
    text = api.generate("fables-mini", "The", where=Where(reference=True), tokens=9, temperature=0)["text"]
    with boards_with("esp32-p4") as boards:
        api.deploy("fables-mini", where=Where(ports=boards.ports), output=tmp_path)
        printed = on_board(boards.ports[0], WRITER)
    assert "The" + ast.literal_eval(printed.partition("wrote ")[2]) == text


def test_the_image_is_named_by_the_chips_revision():
    assert "take PRE_REV3, as" in how_to_get("ESP32-P4", 1)
    assert "take the plain one, as" in how_to_get("ESP32-P4", 3)
    assert how_to_get("ESP32-S3", 0) is None


def test_a_blank_p4_needs_an_image(desk, impatient, monkeypatch):
    board = desk.whole_board("esp32p4")
    board.usb_id, board.started_with_boot_held, board.forced_to_bootloader = (0x303A, 0x1001), True, True
    [refused] = desk.flash([board.port]).boards
    assert refused["status"] == "refused" and board.erases == 0
    assert "--image" in refused["error"] and "take PRE_REV3, as" in refused["error"]
    assert outcomes(desk.flash([board.port], "--image", desk.image("esp32p4", "esp32-p4"))) == ["ready"]
