"""The host's end of a board's USB console."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import serial

from espflock.errors import UserError
from flockcore import lines

_PIECES_IN_FLIGHT = 2
_CREDIT_TIMEOUT_MS = 1500  # longer than a flash erase; after it the credit counts as lost
_LONGEST_TEXT = 4096


@dataclass(frozen=True)
class Arrival:
    """One of: a frame, a line of the board's own text, or the reason why the port is gone."""

    console: "Console"
    frame: bytes | None = None
    text: str | None = None
    lost: str | None = None


def open_port(port: str) -> serial.Serial:
    """DTR and RTS stay asserted: native USB takes a low DTR to mean that nobody is listening."""
    try:
        return serial.serial_for_url(port, 115200, timeout=0.05, write_timeout=2, exclusive=True)
    except (serial.SerialException, ValueError) as error:
        raise UserError(
            f"Cannot open {port}: {error}. "
            "Check the cable and the name, and close other programs that use it."
        ) from error


def close_port(connection: serial.Serial) -> None:
    with contextlib.suppress(OSError):  # a pty or an unplugged port has no such lines
        connection.rts = False  # RTS without DTR would reset the board
        connection.dtr = False
    connection.close()


class Console:
    """A thread reads the port and hands `deliver` what arrives. One other thread calls the methods."""

    def __init__(self, port: str, deliver: Callable[[Arrival], None]) -> None:
        self.port = port
        self.bytes_sent = self.bytes_received = self.damaged = 0
        self._deliver = deliver
        self._serial = open_port(port)
        self._pieces: deque[bytes] = deque()
        self._written = self._credited = 0  # pieces
        self._written_at = 0
        self._closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def idle(self) -> bool:
        return not self._pieces

    def send(self, frame: bytes | bytearray) -> None:
        line = lines.encode_line(lines.TO_BOARD, frame)
        self._pieces.extend(line[at : at + lines.PIECE] for at in range(0, len(line), lines.PIECE))

    def flush(self, now: int) -> None:
        """Writes as much as the board's input ring has room for."""
        self._written = max(self._written, self._credited)
        if now - self._written_at > _CREDIT_TIMEOUT_MS:
            self._written = self._credited
        while self._pieces and self._written - self._credited < _PIECES_IN_FLIGHT:
            self.write(self._pieces.popleft())
            self._written += 1
            self._written_at = now

    def write(self, data: bytes) -> None:
        # A board that does not read is found by its silence, and a lost port by the reader.
        with contextlib.suppress(OSError):
            self._serial.write(data)
            self.bytes_sent += len(data)

    def close(self) -> None:
        self._closing = True
        self._reader.join()
        close_port(self._serial)

    def _read(self) -> None:
        rest = b""
        try:
            while not self._closing:
                data = self._serial.read(self._serial.in_waiting or 1)
                self.bytes_received += len(data)
                *complete, rest = (rest + data).split(b"\n")
                if len(rest) > _LONGEST_TEXT:
                    complete.append(rest)
                    rest = b""
                for line in complete:
                    self._take(line.rstrip(b"\r"))
        except OSError as error:
            self._deliver(Arrival(self, lost=str(error)))

    def _take(self, line: bytes) -> None:
        # Text without a line end, such as a prompt, may stand before the firmware's line.
        at = max(line.rfind(b"#"), 0)
        frame = lines.decode_line(lines.TO_HOST, line[at:])
        if frame or line[at:] == lines.CREDIT.rstrip():
            self._credited += frame is None
            self._deliver(Arrival(self, frame=bytes(frame) if frame else None))
            line = line[:at]
            if not line:
                return
        elif line.startswith(lines.TO_HOST):
            self.damaged += 1
            return
        self._deliver(Arrival(self, text=line.decode(errors="replace")))
