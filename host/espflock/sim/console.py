"""A chip's console driver: the input ring, Ctrl-C, and what becomes of output."""

import asyncio
import contextlib
import enum
import os
import random
import struct
from collections.abc import Callable
from pathlib import Path

from espflock.sim.port import Port
from espflock.sim.registers import RING_BYTES, RING_SIZE, Phase, Registers
from espflock.sim.timeline import Alarm

BOARD_CODE = Path(__file__).parent / "board"

_RETRY_S = 0.001
_SIGNAL_AFTER_S = 0.25  # a program that calls no stand-in for this long gets its Ctrl-C as a signal
_STREAM_GAP_S = 0.15
_USB_PACKET = 64
_RECORD = struct.Struct("<xBH")  # 0xFF, kind, length; see board/console.py
_OWN_FRAME = b'  File "' + os.fsencode(BOARD_CODE)


class Record(enum.IntEnum):
    """What a board tells its pool among its console's output."""

    BINARY, TEXT, TRACEBACK, RADIO_STARTS, PAUSE, DELIVERY, TOKEN, REQUEST = range(8)


class ConsoleInput:
    """Does the work of the receive interrupt. `signal` sends the board SIGINT."""

    def __init__(self, kind: str, registers: Registers, port: Port, signal: Callable[[], None]) -> None:
        self.ignoring = True
        self.bell, self._bell_push = os.pipe()
        os.set_blocking(self.bell, False)
        os.set_blocking(self._bell_push, False)
        self._kind, self._registers, self._port, self._signal = kind, registers, port, signal
        self._loop = asyncio.get_running_loop()
        self._waiting = bytearray()
        self._stored_at = 0.0
        self._retry, self._escalation = Alarm(self._loop), Alarm(self._loop)

    def take(self, data: bytes) -> None:
        self._registers.console_bytes_in += len(data)
        self._stored_at = self._loop.time()
        self._waiting += data
        self._deliver()

    def _deliver(self) -> None:
        self._retry.cancel()
        waiting = len(self._waiting)
        if self.ignoring:
            self._waiting.clear()
        elif self._registers.phase != Phase.BOOTING:
            self._fill_ring()
        if len(self._waiting) < waiting:
            self._stored_at = self._loop.time()
            with contextlib.suppress(BlockingIOError):
                os.write(self._bell_push, b"!")
        self._port.pause_input(bool(self._waiting))
        if self._waiting:
            self._retry.set(_RETRY_S, self._deliver)

    def _fill_ring(self) -> None:
        registers, waiting = self._registers, self._waiting
        running = registers.phase == Phase.RUNNING
        overflows = self._kind == "bridge" and running and not self._keeps_up()
        while waiting:
            room = RING_BYTES - (registers.ring_head - registers.ring_tail) % RING_SIZE
            if room <= 0 and not overflows:
                self._hold_back(room + RING_SIZE - 1 - RING_BYTES)
                return
            stop = waiting.find(registers.interrupt_char) if running and registers.interrupt_char >= 0 else -1
            if stop == 0:
                del waiting[0]
                self._interrupt()
                return
            length = stop if stop > 0 else len(waiting)
            self._store(waiting[: min(length, room)])
            registers.console_bytes_dropped += max(0, length - room) * overflows
            del waiting[: length if overflows else min(length, room)]

    def _hold_back(self, room: int) -> None:
        """The board takes these itself, as its ring empties. A Ctrl-C waits here until it would get in."""
        if self._kind != "bridge":
            data = self._waiting[:room]
            for character in (3, max(self._registers.interrupt_char, 0)):
                data = data.partition(bytes([character]))[0]
            self._store(data)
            del self._waiting[: len(data)]

    def _keeps_up(self) -> bool:
        """A PC reads far faster than a chip, so a burst lands all at once on a program that polls.

        Spared are a board blocked in a read, and one that has turned Ctrl-C off to take a stream of bytes,
        as mpremote's mount does.
        """
        streaming = self._registers.interrupt_char < 0 and self._loop.time() - self._stored_at < _STREAM_GAP_S
        return streaming or bool(self._registers.reading)

    def _store(self, data: bytearray) -> None:
        ring, head = memoryview(self._registers.ring).cast("B"), self._registers.ring_head
        first = min(len(data), RING_SIZE - head)
        ring[head : head + first] = data[:first]
        ring[: len(data) - first] = data[first:]
        self._registers.ring_head = (head + len(data)) % RING_SIZE

    def _interrupt(self) -> None:
        if self._kind == "cdc":  # its driver also empties the ring
            self._registers.ring_head = self._registers.ring_tail
        if not self._registers.interrupt:
            self._registers.interrupt = 1
            self._escalation.set(_SIGNAL_AFTER_S, self._escalate)

    def _escalate(self) -> None:
        if self._registers.interrupt and self._registers.phase == Phase.RUNNING:
            self._signal()
            self._escalation.set(_RETRY_S, self._escalate)


class ConsoleOutput:
    """Turns what the interpreter writes into what the host reads."""

    def __init__(self, kind: str, registers: Registers, loss: float, seed: int) -> None:
        self.on_record: dict[int, Callable[[bytes], None]] = {}  # for those that hold no output
        self._registers, self._stalls = registers, kind == "jtag"
        self._loss, self._rng = loss, random.Random(seed)
        self._undecoded = bytearray()
        self._traceback = self._stalled = b""

    def restart(self) -> None:
        self._undecoded.clear()
        self._traceback = b""

    def decode(self, data: bytes) -> bytes:
        undecoded, output = self._undecoded, b""
        undecoded += data
        while undecoded:
            if undecoded[0] != 0xFF:
                text = bytes(undecoded.partition(b"\xff")[0])
                del undecoded[: len(text)]
                output += self.emit(text.replace(b"\n", b"\r\n"))
                continue
            if len(undecoded) < _RECORD.size:
                break
            kind, length = _RECORD.unpack_from(undecoded)
            if len(undecoded) < _RECORD.size + length:
                break
            body = bytes(undecoded[_RECORD.size : _RECORD.size + length])
            del undecoded[: _RECORD.size + length]
            output += self._record(kind, body)
        return output

    def _record(self, kind: int, body: bytes) -> bytes:
        if kind in self.on_record:
            self.on_record[kind](body)
            return b""
        if kind == Record.TRACEBACK:  # a chip's modules are C, and leave no lines in it
            *lines, self._traceback = (self._traceback + body).split(b"\n")
            return self.emit(b"".join(line + b"\r\n" for line in lines if not line.startswith(_OWN_FRAME)))
        # A chip writes text line by line, and each CR LF apart.
        last_write = body if kind == Record.BINARY else body.rpartition(b"\n")[2]
        stalls = self._stalls and last_write and len(last_write) % _USB_PACKET == 0
        data = body if kind == Record.BINARY else body.replace(b"\n", b"\r\n")
        return self.emit(data, len(last_write) if stalls else 0)

    def emit(self, data: bytes, held_back: int = 0) -> bytes:
        if not data:
            return b""
        self._registers.console_bytes_out += len(data)
        cut = len(data) - held_back
        output, self._stalled = self._stalled + data[:cut], data[cut:]
        if self._loss:
            return bytes(byte for byte in output if self._rng.random() >= self._loss)
        return output
