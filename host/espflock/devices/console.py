"""The host's end of the boards' USB consoles."""

import contextlib
import os
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import serial

from espflock.devices.ports import Port, port_named
from espflock.errors import UserError
from flockcore import frames, lines, messages

_PIECES_IN_FLIGHT = 2
_CREDIT_TIMEOUT_MS = 1500  # longer than a flash erase; after it the credit counts as lost
_READ_S = 0.05
_QUIET_READS = 4  # then text without a line end, such as a prompt, is handed on
_LONGEST_TEXT = 4096
_SILICON_LABS = 0x10C4
_WHOLE = frames.FIRST | frames.LAST
_CREDIT = lines.CREDIT.rstrip()
# The firmware's lines. Text may stand before one, and a lost line feed joins two.
_OURS = re.compile(rb"(#<[A-Za-z0-9+/=]{16,}(?=#[<+]|$)|#\+(?=#[<+]|$))")
_START_OF_OURS = re.compile(rb"#(\+|<[A-Za-z0-9+/=]*)?$")

_TURN_S = 0.01  # short, since Ctrl-C does not end a wait on Windows
_LONGEST_TURN_MS = 100
_READER_PATIENCE_S = 5  # for bytes that a port lost

# Lets paced boards run for some seconds, or until a port has output. Gives their time, and those bytes.
PacedWait = Callable[[float], tuple[float, int]]


class PortInUseError(UserError):
    pass


@dataclass(frozen=True)
class Arrival:
    """One of: a frame, a line of the board's own text, the reason why the port is gone, or a mere credit."""

    console: "Console"
    frame: bytes | None = None
    text: str | None = None
    lost: str | None = None


def open_port(port: str) -> serial.Serial:
    """DTR and RTS are asserted, as native USB needs. ESPFLOCK_DTR=low keeps a bridge's low."""
    wanted = os.environ.get("ESPFLOCK_DTR") or "high"
    if wanted not in ("high", "low"):
        raise UserError(f"ESPFLOCK_DTR is {wanted!r}. Set it to high or low.")
    device = port_named(port)
    stay_low = wanted == "low" and not device.is_native
    # That driver raises RTS first when it opens a port, and RTS without DTR resets the board.
    in_order = sys.platform == "win32" and device.usb_id is not None and device.usb_id[0] == _SILICON_LABS
    try:
        connection = serial.serial_for_url(
            port, 115200, timeout=_READ_S, write_timeout=2, exclusive=True, do_not_open=True
        )
        if stay_low or in_order:
            lower_lines(connection)
        connection.open()
        if in_order and not stay_low:
            connection.dtr = True
            connection.rts = True
    except Exception as error:  # pyserial lets termios.error through, which Windows could not even name
        # Windows opens a port for one program only, and has no permissions to lack.
        in_use = "lock port" in str(error) or (sys.platform == "win32" and "PermissionError" in str(error))
        raise (PortInUseError if in_use else UserError)(
            f"Cannot open {port}: {error}. "
            "Check the cable and the name, and close other programs that use it."
        ) from error
    return connection


def lower_lines(connection: serial.Serial) -> None:
    with contextlib.suppress(OSError):  # a pty or an unplugged port has no such lines
        connection.rts = False  # RTS without DTR would reset the board
        connection.dtr = False


def close_port(connection: serial.Serial) -> None:
    lower_lines(connection)
    connection.close()


def is_back(port: str, before: Port) -> bool:
    """Whether a name that went away means the same device again. The system hands names to newcomers."""
    now = port_named(port)
    if before.usb_id is None:  # a pty never returns, but the user may point a link at its successor
        return "://" in port or (os.path.islink(port) and now.name != before.name)
    return now.usb_id == before.usb_id and (now.serial or now.socket) == (before.serial or before.socket)


def pieces_of(frame: bytes | bytearray, in_runs: bool = False, holds_back: bool = False) -> list[bytes]:
    """Its line, cut wherever the board gives a credit. A port that `holds_back` needs one a line."""
    line = lines.encode_line(lines.TO_BOARD, frame)
    if not in_runs:
        return [line[at : at + lines.PIECE] for at in range(0, len(line), lines.PIECE)]
    text, step = line.removeprefix(lines.TO_BOARD).rstrip(), lines.RUN_LENGTH
    *runs, last = (text[at : at + step] for at in range(0, len(text), step))
    pieces = [bytes([lines.RUN | step | (not holds_back)]) + run for run in runs]
    pieces.append(bytes([lines.RUN | len(last)]) + last + b"\n")
    pieces[0] = lines.TO_BOARD + pieces[0]
    return [b"".join(pieces)] if holds_back else pieces


class Console:
    """A thread reads the port and hands `deliver` what arrives. One other thread calls the methods."""

    def __init__(
        self, port: str, deliver: Callable[[Arrival], None], lent: serial.Serial | None = None
    ) -> None:
        """A connection that is `lent` stays open, since some boards restart when their port opens."""
        self.port = port
        self.bytes_sent = self.bytes_received = self.frames_sent = self.frames_received = 0
        self.resends = self.damaged = 0
        self.takes_runs = False  # its board's firmware is known to
        self.holds_back = False  # the port loses nothing when the board's ring is full
        self._deliver, self._lent = deliver, lent
        self.open()

    def open(self) -> None:
        """Also after `close`."""
        self._serial = self._lent or open_port(self.port)
        if self._lent:
            self._lent.timeout = _READ_S
        self.device = port_named(self.port)
        self._pieces: deque[bytes] = deque()
        self._written = self._credited = 0  # pieces
        self._written_at = 0
        self._closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._writer = ThreadPoolExecutor(1)

    @property
    def idle(self) -> bool:
        return not self._pieces

    def send(self, frame: bytes | bytearray) -> None:
        self.frames_sent += 1
        is_chunk = frames.type_of(frame) == _WHOLE and frame[frames.HEADER] == messages.CHUNK
        self._pieces.extend(pieces_of(frame, is_chunk and self.takes_runs, self.holds_back))

    def flush(self, now: int) -> None:
        """Writes as much as the board's input ring has room for."""
        self._written = max(self._written, self._credited)
        if now - self._written_at > _CREDIT_TIMEOUT_MS:
            self._written = self._credited
        while self._pieces and self._written - self._credited < _PIECES_IN_FLIGHT:
            self.write(self._pieces.popleft())
            self._written += 1
            self._written_at = now

    def forget_unread(self) -> None:
        """For a board that has restarted or stopped, and so owes no credit."""
        self._pieces.clear()
        self._written = self._credited

    def write(self, data: bytes) -> None:
        if self.holds_back and self.device.is_native and not self._closing:
            # Windows and macOS keep little in hand, so a write may wait for the board's flash.
            self._writer.submit(self._write, data)
        else:
            self._write(data)

    def _write(self, data: bytes) -> None:
        # A board that does not read is found by its silence, and a lost port by the reader.
        with contextlib.suppress(OSError):
            self._serial.write(data)
            self.bytes_sent += len(data)

    def release_reset(self) -> None:
        """Some carriers wire DTR to reset. Native USB takes a low DTR to mean that nobody is listening."""
        if not self.device.is_native:
            lower_lines(self._serial)

    def close(self) -> None:
        self._writer.shutdown()
        self._closing = True
        self._reader.join()
        if not self._lent:
            close_port(self._serial)

    def _read(self) -> None:
        rest, quiet = b"", 0
        try:
            while not self._closing:
                data = self._serial.read(self._serial.in_waiting or 1)
                quiet = 0 if data else quiet + 1
                *complete, rest = (rest + data).split(b"\n")
                stalled = quiet == _QUIET_READS and rest.strip() and not _START_OF_OURS.search(rest)
                if stalled or len(rest) > _LONGEST_TEXT:
                    complete.append(rest)
                    rest = b""
                for line in complete:
                    self._take(line.removesuffix(b"\r"))
                self.bytes_received += len(data)  # last, since a paced clock waits on it
        except OSError as error:
            if rest:
                self._take(rest)
            self._deliver(Arrival(self, lost=str(error)))

    def _take(self, line: bytes) -> None:
        for index, part in enumerate(_OURS.split(line)):
            if index % 2 == 0:
                if part or not line:
                    self._deliver(Arrival(self, text=part.decode(errors="backslashreplace")))
            elif part == _CREDIT:
                self._credited += 1
                self._deliver(Arrival(self))
            elif frame := lines.decode_line(lines.TO_HOST, part):
                self.frames_received += 1
                self._deliver(Arrival(self, frame=bytes(frame)))
            else:
                self.damaged += 1


class Arrivals:
    """What the consoles' threads have read, and the host's clock."""

    def __init__(self, paced_wait: PacedWait | None = None) -> None:
        self.now = 0  # ms. It stands still while the caller is away, so that no board seems silent then.
        self._paced_wait = paced_wait
        self._paced_seconds = paced_wait(0)[0] if paced_wait else 0.0
        self._clock = int(1000 * self.seconds())
        self._queue: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self.put = self._queue.put

    def seconds(self) -> float:
        """For rates: the boards' time if they are paced, and otherwise the PC's."""
        return self._paced_seconds if self._paced_wait else time.perf_counter()

    def take(self, consoles: Collection[Console] = ()) -> list[Arrival]:
        """Waits a moment for the first."""
        arrivals = []
        if self._paced_wait:
            self._let_boards_run(self._paced_wait, consoles)
        with contextlib.suppress(queue.Empty):
            arrivals.append(self._queue.get(block=not self._paced_wait, timeout=_TURN_S))
            arrivals += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        clock = int(1000 * self.seconds())
        self.now += min(clock - self._clock, _LONGEST_TURN_MS)
        self._clock = clock
        return arrivals

    def _let_boards_run(self, wait: PacedWait, consoles: Collection[Console]) -> None:
        """Their time then stands still until the threads have handed on all that they wrote."""

        def received() -> int:
            return sum(console.bytes_received for console in consoles)

        before = received()
        self._paced_seconds, written = wait(_TURN_S)
        deadline = time.monotonic() + _READER_PATIENCE_S
        while received() - before < written and time.monotonic() < deadline:
            time.sleep(1e-4)
