"""Boards for `flash` to work on, and a PC that sees no others. PYTEST_DONT_REWRITE

No virtual board has a ROM bootloader, and the mock bootloader runs no program. A `WholeBoard` joins the two
behind one local port. Real esptool talks to the mock. A blank virtual board starts only when the mock's flash
holds, at the chip's own offset, an image that `make_image` built; an erase ends it and its files.
The reset lines are not modelled: a connection that begins with esptool's first byte gets the bootloader.
"""

import contextlib
import hashlib
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import types
from dataclasses import replace

import pytest
from esp32_mock_bootloader import protocol, registers, server
from esptool.targets import CHIP_DEFS
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo
from serial.urlhandler import protocol_socket

from espflock.cli import main
from espflock.devices import firmware
from espflock.devices.flashing import repl, target
from espflock.devices.profiles import parse_boards, profiles
from espflock.sim import hardware
from espflock.sim.cluster import VirtualCluster
from espflock.sim.interpreter import find_interpreter
from tests.cli.conftest import Outcome

CHIPS = ("esp32", "esp32s2", "esp32s3", "esp32c3", "esp32c6")
_MARK = b"a test image that boots as "
_STARTING = threading.Lock()


def make_image(chip, boots_as="", lowest_revision=0):
    """Laid out like MicroPython's: bootloader, partition table and application."""
    rom = CHIP_DEFS[chip]

    def program(payload):
        payload = payload.ljust(64)
        header = struct.pack("<4B8xHxHH4xB", 0xE9, 1, 2, 0x20, rom.IMAGE_CHIP_ID, lowest_revision, 0xFFFF, 1)
        body = header + struct.pack("<II", 0x3FFB0000, len(payload)) + payload + bytes(16)
        return body + hashlib.sha256(body).digest()

    flash = (b"\xff" * rom.BOOTLOADER_FLASH_OFFSET + program(b"bootloader")).ljust(0x8000, b"\xff")
    for kind, offset in ((1, 0x9000), (0, 0x10000)):
        flash += struct.pack("<2sBBII20x", b"\xaa\x50", kind, 0, offset, 0x1000)
    return (flash.ljust(0x10000, b"\xff") + program(_MARK + boots_as.encode()))[rom.BOOTLOADER_FLASH_OFFSET :]


def slow_boot(seconds, after="machine.reset_cause() == machine.HARD_RESET"):
    """The files of a board that is deaf for so long when it starts."""
    deaf = f"micropython.kbd_intr(-1); time.sleep({seconds})"
    return {"/boot.py": f"import machine, micropython, time\nif {after}: {deaf}\n".encode()}


def virtual(spec, files=None, interpreter=None, **options):
    """Boards with MicroPython and, unless `files` has some for each, nothing else."""
    kinds, interpreter = parse_boards(spec), interpreter or find_interpreter()
    extra = firmware.extra_virtual_heap(interpreter.bits)
    return VirtualCluster(
        kinds, files or [{}] * len(kinds), interpreter=interpreter, extra_heap=extra, **options
    )


def on_board(port, code):
    """Through mpremote's own command line, so that nothing of ours stands between."""
    command = [sys.executable, "-m", "mpremote", "connect", port, "exec", code]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


def files_on(port):
    """Contents by path, and None for a folder. MicroPython's own boot.py is left out.

    Compiled modules seem empty: mpremote reads slowly, and a board drops output that waits too long.
    """
    printed = on_board(
        port,
        """
import binascii, json, os
def show(folder):
    for name, kind, *_ in os.ilistdir(folder):
        print(json.dumps(folder + name), end="\\t")
        if kind == 0x4000:
            print("folder")
            show(folder + name + "/")
        else:
            with open(folder + name, "rb") as file:
                while not (name.endswith(".mpy") or name == "modules") and (data := file.read(512)):
                    print(binascii.hexlify(data).decode(), end="")
            print()
show("/")
""",
    )
    rows = (line.split("\t") for line in printed.splitlines())
    files = {json.loads(path): None if data == "folder" else bytes.fromhex(data) for path, data in rows}
    return {
        path: data for path, data in files.items() if not (data or b"").startswith(b"# This file is exec")
    }


class _Prompt(socket.socket):
    """Acknowledges at once. Otherwise each of pyserial's small writes waits 40 ms for the one before."""

    received = b""

    def has_written(self, rom, register):
        """Whether esptool has sent WRITE_REG for it."""
        return (
            struct.pack("<BBHII", 0, protocol.CMD_WRITE_REG, 16, 0, getattr(rom, register)) in self.received
        )

    def recv(self, *arguments):
        data = super().recv(*arguments)
        self.received += data
        if hasattr(socket, "TCP_QUICKACK"):
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data


class WholeBoard:
    def __init__(self, chip, usb_socket):
        self.chip, self.usb_socket = chip, usb_socket
        self.mac = bytes(registers.mac_bytes_for_chip(chip))
        self.flash = server.FlashImage()
        self.flash.erase_all = self._erase
        self.erases = 0
        self.after_writing = "starts"  # or "moves" to another port, or "stays" in its bootloader until RESET
        self.usb_id, self.serial = (0x1A86, 0x7523), None
        # Only the watchdog's reset makes a chip on USB-Serial-JTAG look at BOOT again.
        self.started_with_boot_held = False
        self.forced_to_bootloader = False  # by `machine.bootloader`, until esptool clears that bit
        self._virtual = None
        self._in_bootloader = False
        self._closing = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._old_listeners = []
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def port(self):
        return f"socket://127.0.0.1:{self._listener.getsockname()[1]}"

    @property
    def files(self):
        return files_on(self._virtual.ports[0])

    def run_micropython(self, name, files=None):
        with _STARTING, pytest.MonkeyPatch.context() as patch:
            patch.setattr(hardware, "mac_address", lambda *_: self.mac)
            cluster = virtual(name, [files or {}])
        self._virtual = cluster.__enter__()

    def move(self):
        """To another port. The old one stays open and dead, so that its number is not given out again."""
        self._old_listeners.append(self._listener)
        self._listener = socket.create_server(("127.0.0.1", 0))

    def press_reset(self):
        self._in_bootloader = False

    def close(self):
        self._closing.set()
        self._thread.join()
        for listener in (self._listener, *self._old_listeners):
            listener.close()
        self._stop()

    def _stop(self):
        if self._virtual:
            self._virtual.__exit__()
            self._virtual = None

    def _erase(self):
        self.erases += 1
        self._stop()
        self.flash.reset()

    def _serve(self):
        while not self._closing.is_set():
            for listener in select.select([self._listener], [], [], 0.05)[0]:
                with (
                    _Prompt(fileno=listener.accept()[0].detach()) as client,
                    contextlib.suppress(OSError),
                ):
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if client.recv(1, socket.MSG_PEEK) == b"\xc0":
                        self._bootloader(client)
                    else:
                        self._console(client)

    def _bootloader(self, client):
        erases = self.erases
        server.handle_client(server.BootloaderConnection(client), self._closing, self.chip, flash=self.flash)
        rom = CHIP_DEFS[self.chip]
        if self.chip in ("esp32s3", "esp32c3", "esp32p4") and client.has_written(
            rom, "RTC_CNTL_WDTCONFIG0_REG"
        ):
            self.started_with_boot_held = False
        if self.forced_to_bootloader and client.has_written(rom, "RTC_CNTL_OPTION1_REG"):
            self.forced_to_bootloader = False
        header = self.flash.read(rom.BOOTLOADER_FLASH_OFFSET, 14)
        application = self.flash.read(0x10020, 64)
        if self.erases == erases or header[0] != 0xE9 or header[12] != rom.IMAGE_CHIP_ID:
            return
        self._in_bootloader = self.after_writing == "stays"
        if self.after_writing == "moves":
            self.move()
        if application.startswith(_MARK) and (name := application.removeprefix(_MARK).decode().strip()):
            self.run_micropython(name)

    def _console(self, client):
        if (
            self._in_bootloader
            or self.started_with_boot_held
            or self.forced_to_bootloader
            or not self._virtual
        ):
            while client.recv(4096):
                client.sendall(b"waiting for download\r\n")
            return
        with open(os.open(self._virtual.ports[0], os.O_RDWR | os.O_NOCTTY), "r+b", buffering=0) as console:
            while True:
                ready = select.select([client, console], [], [])[0]
                if client in ready:
                    if not (data := client.recv(4096)):
                        return
                    console.write(data)
                if console in ready:
                    client.sendall(console.read(4096))


def usb_entry(name, usb_id, serial=None, location=None):
    entry = ListPortInfo(name, skip_link_detection=True)
    entry.vid, entry.pid = usb_id
    entry.serial_number, entry.location, entry.description = serial, location, "USB Serial"
    return entry


class BoardsOutcome(Outcome):
    @property
    def boards(self):
        return json.loads(self.out)["boards"]


class Desk:
    def __init__(self, folder, capfd, cleanup):
        self.folder, self._capfd, self._cleanup = folder, capfd, cleanup
        self.whole_boards = []
        self.other_usb = []

    def comports(self):
        ours = [usb_entry(b.port, b.usb_id, b.serial, b.usb_socket) for b in self.whole_boards]
        return ours + self.other_usb

    def whole_board(self, chip):
        board = WholeBoard(chip, f"1-{len(self.whole_boards) + 1}")
        self.whole_boards.append(self._cleanup.enter_context(contextlib.closing(board)))
        return board

    def virtual(self, *arguments, **options):
        return self._cleanup.enter_context(virtual(*arguments, **options))

    def image(self, chip, boots_as="", **options):
        path = self.folder / f"{chip}-{boots_as}.bin"
        path.write_bytes(make_image(chip, boots_as, **options))
        return path

    def espflock(self, *arguments):
        return BoardsOutcome(main([str(argument) for argument in arguments]), *self._capfd.readouterr())

    def flash(self, ports, *options):
        return self.espflock("flash", "--json", *(f"--port={port}" for port in ports), *options)


@pytest.fixture
def desk(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(find_interpreter().path))  # before its cache moves
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name, profile in profiles().items():  # nothing is downloaded unless a test serves it
        url = "unserved://nowhere/" + profile.image_url.rpartition("/")[2]
        monkeypatch.setitem(profiles(), name, replace(profile, image_url=url))
    # The mock takes a pause of 50 ms in the middle of read-flash for the end of the connection.
    monkeypatch.setattr(server, "_CLIENT_RECV_TIMEOUT", 10)
    # pyserial sleeps 0.3 s after it closes a socket.
    monkeypatch.setattr(protocol_socket, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with contextlib.ExitStack() as cleanup:
        made = Desk(tmp_path, capfd, cleanup)
        monkeypatch.setattr(list_ports, "comports", made.comports)
        yield made


@pytest.fixture
def impatient(monkeypatch):
    """For boards that answer at once or never."""
    monkeypatch.setattr(target, "GREETING_S", 0.1)
    monkeypatch.setattr(repl, "_KNOCK_S", 0.2)


@pytest.fixture
def small_flash(monkeypatch):
    """256 KiB, since esptool takes 12 s to read 4 MiB from the mock."""
    monkeypatch.setattr(protocol, "MOCK_FLASH_ID", 0x124020)
    monkeypatch.setattr(protocol, "FLASH_MOCK_SIZE", 256 * 1024)
