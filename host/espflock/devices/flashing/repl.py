"""MicroPython's raw REPL, through mpremote or ampy.

Their own greetings try once or wait for ever, and print to stdout, so the greeting is ours.
"""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from typing import Any

import serial

from espflock.devices import leases
from espflock.devices.console import close_port, lower_lines, open_port
from espflock.devices.ports import Port
from espflock.errors import RunError
from espflock.progress import Report

TRANSPORTS = ("mpremote", "ampy")
_BANNER = b"raw REPL; CTRL-B to exit\r\n"
_READ_S = 0.05
_KNOCK_S = 0.5
_BOOT_PY_S = 3  # then it gets Ctrl-C
_SILENCE_S = 3
_NO_PROGRAM = (b"invalid header", b"flash read err", b"waiting for download")  # as the ROMs put it
_PROGRAM_STARTS = b"entry 0x"
_LOST = "The board stopped answering. Check its cable and power, and run this again."


class ReplError(RunError):
    """The conversation broke down. Another try may work."""


class BoardError(RunError):
    """Our code raised on the board."""


def _tool(transport: str, connection: serial.Serial) -> Any:
    """Their constructors would open the port themselves: with no timeout, and ampy's with no lock."""
    if transport == "ampy":
        from ampy.pyboard import Pyboard

        tool = Pyboard.__new__(Pyboard)
    else:
        from mpremote.transport_serial import SerialTransport

        tool = SerialTransport.__new__(SerialTransport)
        tool.use_raw_paste = True
        tool.is_pty = True  # so it waits in `read`, and does not poll every 10 ms
    tool.serial = connection
    return tool


class Repl:
    def __init__(self, port: Port, transport: str, boot_s: float) -> None:
        from ampy.pyboard import PyboardError

        self._failures = (Exception, PyboardError)  # ampy's is a BaseException
        self._serial = open_port(port.name)
        self._tool = _tool(transport, self._serial)
        self._may_be_held = not port.is_native  # in reset, as on carriers that wire DTR straight to it
        self._boot_s = boot_s
        self.has_no_program = port.is_bootloader

    def refuse_busy(self) -> None:
        """Before `enter`, which would end the run that another host has on this board."""
        with contextlib.suppress(OSError):  # the port has gone, as `enter` finds too
            said = leases.refuse_busy(self._serial)
            self._may_be_held &= not said
            self.has_no_program |= any(text in said.rpartition(_PROGRAM_STARTS)[2] for text in _NO_PROGRAM)

    def enter(self, greeting_s: float, report: Report, step: str) -> bool:
        """Stops the program and frees its memory.

        A board that is booting is deaf, and may be silent, so only one with no program is given up early.
        """
        started, waiting = time.monotonic(), functools.partial(report, step)
        try:
            self._serial.timeout = _READ_S
            while not (self._knock(waiting) and self._soft_reset(waiting)):
                waited = time.monotonic() - started
                if self._may_be_held and waited > greeting_s:
                    lower_lines(self._serial)
                    self._may_be_held, started = False, time.monotonic()
                elif not self._may_be_held and waited > (greeting_s if self.has_no_program else self._boot_s):
                    return False
            self._serial.timeout = _SILENCE_S
        except self._failures:  # the port has gone
            return False
        return True

    def _knock(self, waiting: Callable[[], None]) -> bool:
        self._serial.write(b"\r\x03\r\x01")
        return self._hear(_BANNER, _KNOCK_S, waiting)

    def _soft_reset(self, waiting: Callable[[], None]) -> bool:
        self._serial.write(b"\x04")
        if not self._hear(b"soft reboot\r\n", _SILENCE_S, waiting):
            return False
        if self._hear(_BANNER, _BOOT_PY_S, waiting):
            return True
        self._serial.write(b"\x03")
        return self._hear(_BANNER, self._boot_s, waiting)

    def _hear(self, ending: bytes, seconds: float, waiting: Callable[[], None]) -> bool:
        deadline, heard = time.monotonic() + seconds, b""
        waiting()
        while not heard.endswith(ending) and time.monotonic() < deadline:
            byte = self._serial.read(1)
            heard = (heard + byte)[-len(_BANNER) :]
            self._may_be_held &= not heard
            if heard.endswith((*_NO_PROGRAM, _PROGRAM_STARTS)):
                self.has_no_program = not heard.endswith(_PROGRAM_STARTS)
            if byte in (b"", b"\n"):
                waiting()
        return heard.endswith(ending)

    def run(self, code: str) -> bytes:
        """What `code` printed. It may hold the key and a board may echo it, so no error quotes it."""
        try:
            output, traceback = self._tool.exec_raw(code.encode(), self._boot_s)  # it may import the firmware
        except self._failures:
            traceback = b"lost"
        if not traceback:
            return bytes(output)
        if failure := re.search(rb"^(OSError: (\[Errno \d+\] [A-Z]+|-?\d+)|MemoryError)\b", traceback, re.M):
            cure = "`espflock flash --erase` saves your files, and gives it a new filesystem."
            raise BoardError(f"The board raised {failure[1].decode()}. {cure}")
        raise ReplError(_LOST)

    def start(self, code: str) -> serial.Serial:
        """For code that runs until `enter` stops it. Meanwhile, the caller talks to it."""
        try:
            self._tool.exec_raw_no_follow(code.encode())
        except self._failures:
            raise ReplError(_LOST) from None
        return self._serial

    def restart(self) -> None:
        """A hard reset: Wi-Fi outlives a soft one, and would keep the RAM that the kernels need first."""
        self.run_last("import machine; machine.reset()")

    def run_last(self, code: str) -> None:
        """For code that never returns. Closes the port."""
        with contextlib.suppress(*self._failures):
            self._tool.exec_raw_no_follow(code.encode())
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            close_port(self._serial)
