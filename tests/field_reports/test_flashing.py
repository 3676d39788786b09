"""What went wrong for others while flashing and deploying."""

import threading

import pytest
from esptool.targets import CHIP_DEFS

from espflock import api
from espflock.devices.flashing import repl, target
from espflock.progress import Observer
from espflock.sim.faults import Quirks
from tests.desk import CHIPS

pytest_plugins = ["tests.desk"]

BUSY = b"import time\nwhile True:\n    print('blink')\n    time.sleep_ms(20)\n"


def test_report_6_deployment_retries_while_a_board_boots(desk):
    boards = desk.virtual("esp32", [{"/main.py": BUSY}], quirks={0: Quirks(resets_on_open=True)})
    [board] = desk.flash(boards.ports, "--yes").boards
    assert (board["status"], board["erased"]) == ("ready", False)


def test_report_6_a_carrier_that_dtr_holds_in_reset_is_let_go(desk, monkeypatch):
    monkeypatch.setattr(target, "GREETING_S", 1)
    boards = desk.virtual("esp32")
    boards.kill(0)
    monkeypatch.setattr(repl, "lower_lines", lambda connection: boards.reset(0, "power"))  # a pty has none
    assert desk.flash(boards.ports).boards[0]["status"] == "ready"


def test_report_6_a_board_that_never_answers_is_given_up_and_stops_no_other(desk, monkeypatch):
    monkeypatch.setattr(target, "GREETING_S", 1)
    monkeypatch.setattr(target, "BOOT_S", 3)
    boards = desk.virtual("2xesp32", quirks={0: Quirks(never_answers=True)})
    outcome = desk.flash(boards.ports)
    silent, other = outcome.boards
    assert (outcome.code, silent["status"], other["status"]) == (1, "failed", "ready")
    assert "hold BOOT" in silent["error"] and silent["error"] in outcome.err


def test_report_13_each_chip_is_written_at_its_own_offset(desk, impatient):
    kinds = ("esp32", "esp32-s2-psram", "esp32-s3", "esp32-c3", "esp32-c6")
    boards = [desk.whole_board(chip) for chip in CHIPS]
    images = [desk.image(chip, kind) for chip, kind in zip(CHIPS, kinds, strict=True)]

    outcome = desk.flash([board.port for board in boards], *(f"--image={image}" for image in images))

    for board, image in zip(boards, images, strict=True):
        expected = b"\xff" * CHIP_DEFS[board.chip].BOOTLOADER_FLASH_OFFSET + image.read_bytes()
        assert board.flash.data.rstrip(b"\xff") == expected.rstrip(b"\xff"), board.chip
    assert [(board["status"], board["profile"]) for board in outcome.boards] == [("ready", k) for k in kinds]


def test_report_13_another_chips_image_is_refused_before_the_erase(desk, impatient):
    board = desk.whole_board("esp32c3")
    board.flash.data[:4] = b"mine"
    outcome = desk.flash([board.port], "--yes", "--no-backup", "--image", desk.image("esp32"))
    assert outcome.code == 2 and "is for the ESP32. Nothing was erased" in outcome.err
    assert (board.erases, board.flash.data[:4]) == (0, b"mine")


def test_report_14_a_port_that_moves_is_found_again(desk, impatient):
    board, stranger = desk.whole_board("esp32s2"), desk.whole_board("esp32s3")
    board.usb_id = stranger.usb_id = (0x303A, 0x0002)
    stranger.run_micropython("esp32-s3")
    board.after_writing, first_port = "moves", board.port

    [result] = desk.flash([first_port], "--image", desk.image("esp32s2", "esp32-s2-psram")).boards

    assert result["status"] == "ready" and result["port"] == board.port != first_port
    assert stranger.files == {}


@pytest.mark.parametrize("pressed", [True, False])
def test_report_14_a_board_that_stays_in_its_bootloader_asks_for_reset(desk, impatient, monkeypatch, pressed):
    monkeypatch.setattr(target, "BOOT_S", 0.5)
    monkeypatch.setattr(target, "RESET_BUTTON_S", 20 if pressed else 1.5)
    board = desk.whole_board("esp32s2")
    board.after_writing = "stays"
    asked = threading.Event()

    class Owner(Observer):
        def step(self, port, text, share):
            if "Press RESET" in text:
                asked.set()
                if pressed:
                    board.press_reset()

    image = desk.image("esp32s2", "esp32-s2-psram")
    [result] = api.flash([board.port], image_files=[image], observer=Owner())["boards"]

    if pressed:
        assert asked.is_set() and result["status"] == "ready"
    else:
        assert result["status"] == "failed" and "RESET button" in result["error"]
