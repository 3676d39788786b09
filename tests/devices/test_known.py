import json
import os

import pytest

from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import candidate_ports, find_again, port_named
from espflock.devices.private import private_dir
from espflock.errors import UserError
from tests.desk import usb_entry

pytest_plugins = ["tests.desk"]

CH340, CP2102, JTAG, CDC = (0x1A86, 0x7523), (0x10C4, 0xEA60), (0x303A, 0x1001), (0x303A, 0x4001)


def test_candidates_have_the_usb_ids_of_boards(desk):
    desk.other_usb = [usb_entry("COM3", CH340), usb_entry("COM4", (0x2341, 0x43)), usb_entry("COM5", CDC)]
    assert candidate_ports() == ["COM3", "COM5"]


def test_both_macos_names_of_a_port_are_one_board(desk):
    desk.other_usb = [usb_entry("/dev/cu.usbmodem101", JTAG, "34:85:18:0A:0B:0C")]
    assert port_named("/dev/tty.usbmodem101") == port_named("/dev/cu.usbmodem101")
    assert port_named("/dev/tty.usbmodem101").is_native


def test_a_chip_is_known_by_its_mac_on_any_port_and_in_its_bootloader(desk):
    desk.other_usb = [usb_entry("COM3", JTAG, "34:85:18:0A:0B:0C", "1-1:x.0")]
    before = port_named("com3")
    update_known([before])
    desk.other_usb = [
        usb_entry("COM3", CDC, "3485180a0b100000", "1-1:x.0"),
        usb_entry("COM9", CDC, "3485180a0b0cfc3f", "1-2:x.0"),
    ]
    assert known_ports() == ["COM9"] and find_again(before).name == "COM9"


@pytest.mark.parametrize(("usb_id", "serial"), [(CH340, None), (CP2102, "0001")])
def test_a_bridge_without_a_serial_number_is_known_until_it_is_unplugged(desk, usb_id, serial):
    node = desk.folder / "ttyUSB0"
    node.touch()
    desk.other_usb = [usb_entry(str(node), usb_id, serial, "1-1")]
    (desk.folder / "by-id").symlink_to(node)
    update_known([port_named(str(desk.folder / "by-id"))])
    assert known_ports() == [str(node)]

    arrived = os.stat(node).st_ctime_ns
    while os.stat(node).st_ctime_ns == arrived:  # its twin, in the same socket and under the same name
        (desk.folder / "next").touch()
        (desk.folder / "next").replace(node)
    assert known_ports() == []


@pytest.mark.parametrize(("text", "cure"), [("{", "Delete it"), (json.dumps({"version": 2}), "Upgrade")])
def test_a_list_that_cannot_be_read_is_refused(desk, text, cure):
    update_known()
    (private_dir() / "devices.json").write_text(text)
    with pytest.raises(UserError, match=cure):
        known_ports()
