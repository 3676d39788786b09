import json
import os

import pytest

from espflock import api
from espflock.devices import names
from espflock.devices.known import remember_port, remembered_port
from espflock.devices.ports import port_named
from espflock.devices.private import private_dir
from espflock.errors import UserError
from tests.desk import usb_entry

pytest_plugins = ["tests.desk"]

ONE, TWO = "34:85:18:0a:0b:0c", "34:85:18:0a:0b:10"
CH340, FTDI, JTAG = (0x1A86, 0x7523), (0x0403, 0x6001), (0x303A, 0x1001)


def listed():
    return {board["name"]: board["mac"] for board in api.name()["boards"]}


def test_a_name_is_given_changed_and_removed():
    api.name(ONE.upper().replace(":", "-"), "left")
    api.name(TWO, "Ku\u0308che")
    api.name("LEFT", "Left")
    assert listed() == {"Küche": TWO, "Left": ONE}
    with pytest.raises(UserError, match=f"{ONE} already has the name"):
        api.name("küche", "left")
    api.name("left", remove=True)
    api.name("küche", "left")
    assert listed() == {"left": TWO}
    with pytest.raises(UserError, match="no name to remove"):
        api.name(ONE, remove=True)
    with pytest.raises(UserError, match="The names are: left"):
        api.name("right", "middle")


@pytest.mark.parametrize(
    ("reason", "bad"),
    [
        (
            "begins with a letter",
            ["", "3", "-x", "/dev/ttyUSB0", "a b", "a=b", "a,b", "a..b", "a\n", "\x1b[2J"],
        ),
        ("as a MAC", [ONE, "ab-cd-ef-01-02-03", "abcdef010203"]),
        ("as a port", ["COM3", "com12", "ttyUSB0"]),
        ("--split", ["auto", "all", "Head", "attention0", "feed-forward12"]),
        ("longer than 17", ["x" * 18]),
    ],
)
def test_a_name_that_could_be_mistaken_is_refused(reason, bad):
    for name in bad:
        with pytest.raises(UserError, match=reason):
            api.name(ONE, name)
    assert listed() == {}


@pytest.mark.parametrize("arguments", [[ONE], [ONE, "left", "--remove"], ["--remove"]])
def test_half_a_command_is_refused(desk, arguments):
    outcome = desk.espflock("name", *arguments)
    assert outcome.code == 2 and "Give a board and its new name" in outcome.err


@pytest.mark.parametrize("stored", [{ONE: 3}, {ONE: "\x1b[2J"}, {"x": "left"}, {ONE: "a", TWO: "A"}, []])
def test_a_damaged_record_is_kept_and_stops_only_what_takes_a_name(stored):
    api.name(ONE, "left")
    (path := private_dir() / "names.json").write_text(text := json.dumps({"version": 1, "names": stored}))
    for use in (lambda: api.name(TWO, "right"), lambda: api.Where(ports=["left"])):
        with pytest.raises(UserError, match="damaged"):
            use()
    assert names.shown(ONE) == ONE and api.Where(ports=["COM3"]) and path.read_text() == text


def test_a_device_with_a_serial_number_is_followed_to_any_port(desk):
    desk.other_usb = [usb_entry("COM3", FTDI, "A1B2C3D4")]
    remember_port(TWO, port_named("COM3"))
    desk.other_usb = [
        usb_entry("COM3", FTDI, "ZZZZZZZZ"),
        usb_entry("COM4", FTDI, "A1B2C3D4"),
        usb_entry("COM5", JTAG, ONE.upper()),
    ]
    assert [remembered_port(mac) for mac in (ONE, TWO)] == ["COM5", "COM4"]


def test_a_device_without_one_is_forgotten_when_it_is_unplugged(desk):
    (node := desk.folder / "ttyUSB0").touch()
    desk.other_usb = [usb_entry(str(node), CH340, None, "1-1")]
    remember_port(ONE, port_named(str(node)))
    assert remembered_port(ONE) == str(node)
    arrived = os.stat(node).st_ctime_ns
    while os.stat(node).st_ctime_ns == arrived:  # a printer, in the same socket and under the same name
        (desk.folder / "next").touch()
        (desk.folder / "next").replace(node)
    assert remembered_port(ONE) is None


def test_flash_and_deploy_follow_a_named_board_and_touch_no_other(desk):
    first, other = desk.whole_board("esp32s3"), desk.whole_board("esp32c6")
    first.usb_id, first.serial = FTDI, "A1B2C3D4"
    first.run_micropython("esp32-s3")
    other.run_micropython("esp32-c6")
    api.name(first.mac.hex(":"), "left")
    assert desk.flash([first.port]).boards[0]["name"] == "left"
    first.move()
    flashed = desk.espflock("flash", "--port", "left")
    assert flashed.out.splitlines()[1].split()[:2] == [first.port, "left"] and flashed.code == 0

    other.usb_id, other.serial, first.serial = FTDI, first.serial, None  # its USB adapter is moved
    for command in (["flash", "--yes"], ["deploy", "fables-mini"], ["pull"]):
        remember_port(first.mac.hex(":"), port_named(other.port))
        outcome = desk.espflock(*command, "--port", "left")
        assert outcome.code == 2 and f"where board {other.mac.hex(':')} answers now" in outcome.err
    assert other.files == {}

    first.serial = "E5F6A7B8"
    deployed = desk.espflock("deploy", "fables-mini", "--port", first.port)
    assert "Board left leads" in deployed.out
    first.move()
    [pulled] = desk.espflock("pull", "--port", "left", "--json").boards
    assert (pulled["name"], pulled["port"], pulled["status"]) == ("left", first.port, "pulled")
