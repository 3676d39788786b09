import subprocess
import sys

import pytest

from espflock.devices.flashing.bootloader import Bootloader, BootloaderError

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
