"""The board's end of its console. The pool fills the input ring and decodes the output records."""

import builtins
import io
import sys

import micropython
from micropython import RingIO, const

from . import clock, events, heap
from .outside import quirks, register_array, registers, write

if False:
    from typing import Any

# Output is bare text, as the interpreter prints it, or a record: 0xFF, kind, 16-bit length, data.
BINARY = const(0)
TEXT = const(1)
TRACEBACK = const(2)
RADIO_STARTS = const(3)
ALL = const(1 << 29)  # as a limit
_PIECE = const(448)  # a multiple of the USB packet that keeps a record within any system's atomic write

_FIFO = const(128)  # a write returns once no more than this waits

_staging: "Any" = RingIO(_PIECE)
_record = bytearray(b"\xff" * (4 + _PIECE))
_record_data = memoryview(_record)[4:]
_input_piece = bytearray(_PIECE)
_ring = register_array("ring")
_ring_size = len(_ring)
_slow = quirks["slow_console"]
_paced = bool(clock.costs)


def send(kind: int, data: "bytes | bytearray", start: int = 0, limit: int = ALL) -> int:
    sent = 0
    while True:
        _staging.readinto(_record_data)  # what an interrupted call left
        _staging.write(data, start + sent, min(_PIECE, limit - sent))
        length = _staging.readinto(_record_data) or 0
        if length > len(b"#+\n"):  # more than a credit
            clock.charge("console line")
        if length:
            clock.occupy(clock.CONSOLE, length, 0, _FIFO)
        _record[1] = kind
        _record[2] = length & 255
        _record[3] = length >> 8
        write(1, _record, 4 + length)
        sent += length
        if length < _PIECE:
            return sent


def _await_input() -> int:
    """Gives where it starts in the ring."""
    tail: int = registers.ring_tail
    if tail == registers.ring_head:
        registers.reading = 1
        while tail == registers.ring_head:
            events.wait(1000)
    return tail


@micropython.viper
def _copy(target: ptr8, at: int, source: ptr8, start: int, count: int):
    while count:
        count -= 1
        target[at + count] = source[start + count]


def read_byte() -> int:
    tail = _await_input()
    byte: int = _ring[tail]
    registers.ring_tail = (tail + 1) % _ring_size
    if _paced:
        clock.charge("console line" if byte == 10 else "console character")
    return byte


def read_line() -> "str | int":
    """An echoed line, or the control character (Ctrl-A to Ctrl-E) that ended it."""
    line = bytearray()
    while True:
        byte = read_byte()
        if byte == 3 or (1 <= byte <= 5 and not line):
            return byte
        if byte == 13:
            print()
            return str(line, "utf-8")
        if byte in (8, 127) and line:
            line[-1:] = b""
            print("\b\x1b[K", end="")
        elif 32 <= byte < 127:
            line.append(byte)
            print(chr(byte), end="")


class Stream(io.IOBase):
    def __init__(self, kind: int) -> None:
        self._kind = kind

    def ioctl(self, request: int, flags: int) -> int:
        if request != 3:  # MP_STREAM_POLL
            return -22
        heap.settle()
        if _paced:
            clock.catch_up()
        if registers.interrupt:
            events.take_interrupt()
        return flags & (4 if registers.ring_head == registers.ring_tail else 5)

    def readinto(self, buffer: bytearray, limit: int = -1) -> int:
        """Blocks until every byte is there."""
        if len(buffer) == 1 and limit and not self._kind:  # a frame's every byte, so kept quick
            buffer[0] = read_byte()
            registers.reading = 0
            return 1
        return self._fill(buffer, limit)

    def _fill(self, buffer: bytearray, limit: int) -> int:
        length = limit if 0 <= limit < len(buffer) else len(buffer)
        at = 0
        while at < length:
            tail = _await_input()
            count = min(length - at, (registers.ring_head - tail) % _ring_size, _ring_size - tail)
            _copy(buffer, at, _ring, tail, count)
            registers.ring_tail = (tail + count) % _ring_size
            clock.charge("console byte", count)
            at += count
        for at in range(length * self._kind):
            if buffer[at] == 13:
                buffer[at] = 10
        registers.reading = 0
        return length

    def read(self, length: int) -> "str | bytes":
        if 0 < length <= _PIECE and not self._kind:  # with no more garbage than a chip makes
            self._fill(_input_piece, length)
            _staging.readinto(_record_data)  # what an interrupted call left
            _staging.write(_input_piece, 0, length)
            return _staging.read(length)  # type: ignore[no-any-return]
        data = bytearray(length)
        self.readinto(data)
        return str(data, "utf-8") if self._kind else bytes(data)

    def readline(self) -> "str | bytes":
        line = bytearray()
        end = (10, 13) if self._kind else (10,)
        while not line or line[-1] not in end:
            line.append(read_byte())
        registers.reading = 0
        return str(line[:-1], "utf-8") + "\n" if self._kind else bytes(line)

    def write(self, data: "bytes | bytearray", start: int = ALL, limit: int = -1) -> int:
        if limit < 0:  # a stream's write takes a length, or an offset and a length
            start, limit = 0, start
        if _slow:
            events.sleep(min(limit, len(data) - start) // 10)
        return send(self._kind, data, start, limit)

    def flush(self) -> None:
        pass


binary = Stream(BINARY)
text = Stream(TEXT)
text.buffer = binary
_tracebacks = Stream(TRACEBACK)


def print_exception(error: BaseException, file: "Stream" = text) -> None:
    sys.print_exception(error, _tracebacks if file is text else file)


def _input(prompt: object = "") -> str:
    print(prompt, end="")
    line = read_line()
    registers.reading = 0
    if isinstance(line, int):
        raise KeyboardInterrupt if line == 3 else EOFError
    return line


def replace_builtins() -> None:
    builtins.input = _input
    if _slow:
        plain = print
        builtins.print = lambda *values, file=text, **options: plain(*values, file=file, **options)
