"""MicroPython's raw REPL, through mpremote or ampy.

Their own greetings try once or wait for ever, and print to stdout, so the greeting is ours.
"""

import contextlib
import re
import time
from typing import Any

import serial

from espflock.devices.console import close_port, lower_lines, open_port
from espflock.devices.flashing.reporting import Report
from espflock.devices.ports import Port
from espflock.errors import RunError

TRANSPORTS = ("mpremote", "ampy")
_BANNER = b"raw REPL; CTRL-B to exit\r\n"
_READ_S = 0.05
_KNOCK_S = 0.5
_BOOT_PY_S = 3  # then it gets Ctrl-C
_SILENCE_S = 3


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
    def __init__(self, port: Port, transport: str) -> None:
        from ampy.pyboard import PyboardError

        self._failures = (Exception, PyboardError)  # ampy's is a BaseException
        self._serial = open_port(port.name)
        self._tool = _tool(transport, self._serial)
        self._may_be_held = not port.is_native  # in reset, as on carriers that wire DTR straight to it

    def enter(self, patience_s: float, report: Report, step: str) -> bool:
        """Stops the program and frees its memory. A board may be deaf for seconds after its port opens."""
        deadline = time.monotonic() + patience_s
        try:
            self._serial.timeout = _READ_S
            while not (self._knock() and self._soft_reset()):
                report(step)
                if time.monotonic() > deadline:
                    if not self._may_be_held:
                        return False
                    lower_lines(self._serial)
                    self._may_be_held, deadline = False, time.monotonic() + patience_s
            self._serial.timeout = _SILENCE_S
        except self._failures:  # the port has gone
            return False
        return True

    def _knock(self) -> bool:
        self._serial.write(b"\r\x03\r\x01")
        return self._hear(_BANNER, _KNOCK_S)

    def _soft_reset(self) -> bool:
        self._serial.write(b"\x04")
        if not self._hear(b"soft reboot\r\n", _SILENCE_S):
            return False
        if self._hear(_BANNER, _BOOT_PY_S):
            return True
        self._serial.write(b"\x03")
        return self._hear(_BANNER, _SILENCE_S)

    def _hear(self, ending: bytes, seconds: float) -> bool:
        deadline, heard = time.monotonic() + seconds, b""
        while heard != ending and time.monotonic() < deadline:
            heard = (heard + self._serial.read(1))[-len(ending) :]
            self._may_be_held &= not heard
        return heard == ending

    def run(self, code: str) -> bytes:
        """What `code` printed. It may hold the key and a board may echo it, so no error quotes it."""
        try:
            output, traceback = self._tool.exec_raw(code.encode())
        except self._failures:
            traceback = b"lost"
        if not traceback:
            return bytes(output)
        if failure := re.search(rb"^(OSError: (\[Errno \d+\] [A-Z]+|-?\d+)|MemoryError)\b", traceback, re.M):
            raise BoardError(f"The board raised {failure[1].decode()}. Run this again with --erase.")
        raise ReplError("The board stopped answering. Check its cable and power, and run this again.")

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
