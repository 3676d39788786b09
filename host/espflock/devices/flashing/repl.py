"""MicroPython's raw REPL, through mpremote or ampy.

Their own greetings try once or wait for ever, and print to stdout, so the greeting is ours.
"""

import contextlib
import re
import time
from typing import Any

from espflock.devices.console import close_port, open_port
from espflock.devices.flashing.reporting import Report
from espflock.errors import RunError, UserError

TRANSPORTS = ("mpremote", "ampy")
_BANNER = b"raw REPL; CTRL-B to exit\r\n"
_KNOCK_S = 0.5
_BOOT_PY_S = 3  # then it gets Ctrl-C
_SILENCE_S = 3


class ReplError(RunError):
    """The conversation broke down. Another try may work."""


class BoardError(RunError):
    """Our code raised on the board."""


def _open_mpremote(port: str) -> Any:
    from mpremote.transport import TransportError
    from mpremote.transport_serial import SerialTransport

    try:
        return SerialTransport(port, timeout=_SILENCE_S)
    except (TransportError, ValueError):
        close_port(open_port(port))  # raises with the cause, which mpremote drops
        raise UserError(f"Cannot open {port}. Close other programs that use it.") from None


def _open_ampy(port: str) -> Any:
    from ampy.pyboard import Pyboard

    # Its constructor opens the port with no lock and no timeout, and takes some names for telnet hosts.
    board = Pyboard.__new__(Pyboard)
    board.serial = open_port(port)
    return board


class Repl:
    def __init__(self, port: str, transport: str) -> None:
        from ampy.pyboard import PyboardError

        self._failures = (Exception, PyboardError)  # ampy's is a BaseException
        self._tool = _open_ampy(port) if transport == "ampy" else _open_mpremote(port)
        self._serial = self._tool.serial

    def enter(self, patience_s: float, report: Report, step: str) -> bool:
        """Stops the program and frees its memory. A board may be deaf for seconds after its port opens."""
        deadline = time.monotonic() + patience_s
        try:
            self._serial.timeout, self._serial.write_timeout = 0.05, _SILENCE_S
            while not (self._knock() and self._soft_reset()):
                report(step)
                if time.monotonic() > deadline:
                    return False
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
        return heard == ending

    def run(self, code: str) -> bytes:
        """What `code` printed. It may hold the key and a board may echo it, so no error quotes either side."""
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
