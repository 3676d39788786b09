import subprocess
import sys

import pytest

from espflock.devices.flashing import target
from espflock.devices.flashing.backups import Backups
from espflock.devices.flashing.bootloader import Bootloader, BootloaderError

pytest_plugins = ["tests.desk"]

JTAG = (0x303A, 0x1001)
WRONG_MODE = (
    "A fatal error occurred: Failed to connect to Espressif device: Wrong boot mode detected (0x13)! "
    "The chip needs to be in download mode."
)


def test_a_board_that_resets_but_not_into_its_bootloader_needs_boot_held(monkeypatch):
    start = subprocess.Popen
    esptool = [sys.executable, "-c", f"raise SystemExit({WRONG_MODE!r})"]
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start(esptool, **options))
    with pytest.raises(BootloaderError, match=r"Wrong boot mode.*hold BOOT down until") as raised:
        Bootloader("unused", lambda *_: None)
    assert "let go" not in str(raised.value)


def test_a_chip_started_with_boot_held_leaves_its_bootloader(desk, impatient, small_flash, monkeypatch):
    monkeypatch.setattr(target, "BOOT_S", 3)
    monkeypatch.setattr(target, "RESET_BUTTON_S", 0)
    kinds = {"esp32s3": "esp32-s3", "esp32c3": "esp32-c3"}
    boards = [desk.whole_board(chip) for chip in kinds]
    for board in boards:
        board.usb_id, board.started_with_boot_held = JTAG, True
    images = [f"--image={desk.image(*each)}" for each in kinds.items()]
    outcome = desk.flash([board.port for board in boards], *images)
    assert [board["error"] or board["status"] for board in outcome.boards] == ["ready", "ready"]


def test_a_chip_too_old_for_the_image_is_told_so_and_left_to_run(desk, impatient, small_flash):
    board = desk.whole_board("esp32c3")  # of revision 0.0
    board.usb_id, board.started_with_boot_held = JTAG, True
    [result] = desk.flash([board.port], "--image", desk.image("esp32c3", lowest_revision=3)).boards
    assert "requires chip revision v0.3 or higher (this chip is revision v0.0)" in result["error"]
    assert "cable" not in result["error"] and "flash.bin" not in result["error"]
    assert (result["status"], result["erased"], board.erases) == ("refused", False, 0)
    assert not Backups(result["mac"]).was_erasing and not board.started_with_boot_held
