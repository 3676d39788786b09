"""A chip's ROM bootloader, through esptool. That is GPL, so each call is a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from espflock.errors import RunError, UserError
from espflock.progress import Report

_FAST_BAUD = 460_800
_ROM_BAUD = 115_200
# esptool's RTC_CNTL_OPTION1_REG, the value to write, and the bit
_FORCE_DOWNLOAD = {"ESP32-S3": ("0x6000812C", "0", "0x1"), "ESP32-P4": ("0x50110008", "0", "0x4")}


class BootloaderError(RunError):
    pass


@dataclass(frozen=True)
class Chip:
    name: str
    mac: str
    features: str
    flash_size: int
    revision: int | None = None  # the major one


class Bootloader:
    """The chip stays in its bootloader until a write is done, or until `leave`."""

    def __init__(self, port: str, report: Report, is_serial_jtag: bool = False) -> None:
        self._port, self._report = port, report
        self._baud = _FAST_BAUD
        said = self._esptool("Identifying the chip", "flash-id", baud=_ROM_BAUD)
        name = re.search(r"^Connected to (\S+)", said, re.MULTILINE)
        macs = re.findall(r"MAC: +((?:\w\w:){5}\w\w)\s", said)  # the C6 also prints a longer one
        features = re.search("Features: +(.*)", said)
        size = re.search(r"Detected flash size: (\d+)([KM])B", said)
        if not (name and macs and features and size):
            raise BootloaderError(
                "The chip answers, but its flash does not. Disconnect everything from the board's pins."
            )
        flash_size = int(size[1]) << (10 if size[2] == "K" else 20)
        revision = re.search(r"Chip type: .*\(revision v(\d+)", said)
        self.chip = Chip(name[1], macs[0], features[1], flash_size, int(revision[1]) if revision else None)
        # USB-Serial-JTAG resets only the core, so a chip that started with BOOT held would stay here.
        # The ESP32 has no such port, and esptool has the watchdog off on the C6.
        by_watchdog = is_serial_jtag and self.chip.name in ("ESP32-S3", "ESP32-C3", "ESP32-P4")
        self._reset = "watchdog-reset" if by_watchdog else "hard-reset"
        if (by_watchdog and self.chip.name == "ESP32-S3") or self.chip.name == "ESP32-P4":
            # `machine.bootloader` sets this bit, and esptool clears it only before an S3's hard reset.
            bit = _FORCE_DOWNLOAD[self.chip.name]
            self._esptool("Identifying the chip", "write-mem", *bit, baud=_ROM_BAUD)

    def is_blank(self) -> bool:
        """The chip hashes its own flash, which is far quicker than reading it."""
        return self._holds(b"\xff" * self.chip.flash_size, "Looking at the flash")

    def read(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:  # private, as the flash may hold keys
            path = Path(folder, "flash.bin")
            self._transfer("Copying the flash", "read-flash", "0", str(self.chip.flash_size), str(path))
            data = path.read_bytes()
        if len(data) != self.chip.flash_size or not self._holds(data, "Verifying the copy"):
            raise BootloaderError("The copy differs from the flash. Try another cable, with no hub.")
        return data

    def erase_and_write(self, offset: int, data: bytes, what: str) -> None:
        """Then starts what it wrote. After a UserError, nothing has been erased."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "flash.bin")
            path.write_bytes(data)
            command = ("write-flash", "--erase-all", hex(offset), str(path))
            said = self._transfer(
                f"Writing {what}", *command, after=self._reset, enough="Hash of data verified"
            )
        if "Hash of data verified" not in said:
            raise BootloaderError("The chip did not verify what was written. Run this again.")

    def leave(self) -> None:
        self._esptool("Restarting", "read-mac", after=self._reset, baud=_ROM_BAUD)

    def _holds(self, data: bytes, step: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "flash.bin")
            path.write_bytes(data)
            said = self._esptool(
                step, "verify-flash", "0", str(path), baud=_ROM_BAUD, enough="digest mismatch"
            )
        return "digest matched" in said

    def _transfer(self, step: str, *command: str, after: str = "no-reset", enough: str = "") -> str:
        """Some bridges and cables cannot keep up with the fast rate."""
        try:
            return self._esptool(step, *command, baud=self._baud, after=after, enough=enough)
        except BootloaderError:
            self._baud = _ROM_BAUD
            return self._esptool(step, *command, baud=self._baud, after=after, enough=enough)

    def _esptool(self, step: str, *command: str, baud: int, after: str = "no-reset", enough: str = "") -> str:
        """Once it has said `enough`, a failure does not count: native USB vanishes under the final reset."""
        self._report(step)
        options = [f"--port={self._port}", f"--baud={baud}", f"--after={after}", "--connect-attempts=3"]
        # The user's ESPTOOL_FS and the like would alter the image.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ESPTOOL_")}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "COLUMNS": "400"}
        said = ""
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "esptool", *options, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    if percent := re.search(r" (\d+\.\d)% ", line):
                        self._report(step, float(percent[1]) / 100)
                    else:
                        self._report("Erasing" if "Erasing flash" in line else step)
                        said += re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line)  # FORCE_COLOR reaches pipes too
            except BaseException:
                process.kill()
                raise
        if process.returncode and not (enough and enough in said):
            if revision := re.search(r"error occurred: .* (requires chip revision .*?\))", said):
                raise UserError(
                    f"The image {revision[1]}. Nothing was erased. "
                    "Use another board, or give a MicroPython built for this revision with --image."
                )
            raise BootloaderError(_failure(said))
        return said


def _failure(said: str) -> str:
    reason = re.search(r"error occurred: (.*?)(?:\. |\.?$)", said, re.MULTILINE)
    cause = reason[1] if reason else said.strip().rpartition("\n")[2]
    if "Wrong boot mode" in said:  # each call of esptool resets it, which undoes an earlier press of BOOT
        cure = "Run this again, and hold BOOT down until it says Writing. Do so again if it writes twice."
    elif "Connected to" not in said:
        cure = "If this is an ESP32 board, hold BOOT, press RESET, let go of BOOT, and run this again."
    elif re.search("secur|encrypt", cause, re.IGNORECASE):
        cure = "A chip with secure boot or flash encryption cannot run stock MicroPython. Use another board."
    else:
        cure = "Run this again with a short data cable, and a powered hub or none."
    return f"esptool: {cause}. {cure}"
