"""machine.UART over the pool's wires.

A wire is a pipe of pieces: the sender's baud rate (3 bytes), a length (1 byte), the data. The rate's top bit
marks all pieces of a write but the first.
"""

import io

from micropython import RingIO, const

from . import clock, events, heap, outside, pins
from .console import ALL
from .outside import quirks, read, registers, settings, severed, write
from .rng import Rng

if False:
    from typing import Any

_TICK_MS = const(10)  # the driver waits in whole ticks
_FIFO = const(128)  # the driver wants buffers larger than the hardware's
_FULL_AT = const(120)  # bytes in the hardware's buffer that raise an interrupt
_PIECE = const(255)
_FURTHER = const(0x80)

_staging: "Any" = RingIO(_PIECE)
_piece = bytearray(4 + _PIECE)
_piece_data = memoryview(_piece)[4:]
_faults = Rng(1)
_timing = Rng(2)
_highest_baud = quirks["highest_baud"]
_uarts: "dict[int, UART]" = {}


def _wires(direction: str, pin: "int | None") -> "list[int]":
    if pin in settings["unsafe_pins"] or pin not in settings["pins"]:
        raise ValueError("invalid pin")
    return [descriptor for wired, descriptor in settings[direction] if wired == pin]


def _charge(length: int) -> None:
    """For the piece in hand. A write is a frame, and only a long one has further pieces."""
    if _piece[2] & _FURTHER:
        clock.charge("long wire byte", length)
    else:
        clock.charge("wire frame")


class UART(io.IOBase):
    _ring: "Any" = None  # while the UART is closed
    _bytewise = False

    def __new__(cls, number: int, *_: object, **__: object) -> "UART":
        if number == 0:
            raise ValueError("UART(0) is the console")
        if number not in settings["uarts"]:
            raise ValueError(f"UART({number}) does not exist")
        if number not in _uarts:
            _uarts[number] = object.__new__(cls)
        return _uarts[number]

    def __init__(self, number: int, *frame: "Any", **options: "Any") -> None:
        if "tx" not in options or "rx" not in options:
            raise ValueError("give tx and rx in the constructor: the default pins may be the flash's")
        self.init(*frame, **options)

    def init(
        self,
        baudrate: int = 0,
        bits: int = 8,
        parity: "int | None" = None,
        stop: int = 1,
        *,
        tx: "int | None" = None,
        rx: "int | None" = None,
        txbuf: "int | None" = None,
        rxbuf: "int | None" = None,
        timeout: "int | None" = None,
        timeout_char: "int | None" = None,
    ) -> None:
        if bits not in (5, 6, 7, 8):
            raise ValueError("invalid data bits")
        if stop not in (1, 2):
            raise ValueError("invalid stop bits")
        if self._ring is None:
            self._options = {"baudrate": 115200, "txbuf": 256, "rxbuf": 256, "timeout": 0, "timeout_char": 0}
        options: "dict[str, Any]" = self._options.copy()
        given = (baudrate or None, tx, rx, txbuf, rxbuf, timeout, timeout_char)
        for i, name in enumerate(("baudrate", "tx", "rx", "txbuf", "rxbuf", "timeout", "timeout_char")):
            if given[i] is not None:
                options[name] = given[i]
        outputs, inputs = _wires("wires_out", options.get("tx")), _wires("wires_in", options.get("rx"))
        rxbuf, txbuf = options["rxbuf"] & 0xFFFF, options["txbuf"] & 0xFFFF
        if rxbuf <= _FIFO or 0 < txbuf <= _FIFO:
            raise OSError(1, "ESP_FAIL")
        if options["baudrate"] > 5_000_000:
            raise OSError(-258, "ESP_ERR_INVALID_ARG")
        if self._ring is not None:
            self.flush()
            self._collect()
            self._bytewise = self._bytewise and all(
                options[name] == self._options[name] for name in ("rxbuf", "txbuf")
            )
            registers.wire_bytes_dropped += self._ring.any()  # a chip discards what it has received
        else:
            self._bytewise = False
        # Without time for a whole character, each one raises an interrupt, for as long as the driver lasts.
        self._bytewise = self._bytewise or options["timeout_char"] < 12000 // options["baudrate"] + 1
        self._floats = not (inputs or pins.pulled_up(options["rx"]))
        self.deinit()
        self._options = options
        self._baudrate = options["baudrate"]
        self._outputs, self._inputs = outputs, inputs
        self._transmit_buffer: object = bytearray(txbuf)  # the driver's, and as costly
        self._ring = RingIO(min(rxbuf, 65534))
        self._arrived = 0  # of the bytes in the ring, those that the program may see
        self._has_input = self.any
        for wire in inputs:
            outside.discard(wire, _piece)
            events.watch(wire, self._collect)

    def deinit(self) -> None:
        if self._ring is not None:
            for wire in self._inputs:
                events.unwatch(wire)
            self._ring = self._transmit_buffer = None

    def _collect(self) -> None:
        clock.catch_up()
        heap.settle()
        if self._floats and not _timing.draw() & 7:
            _piece_data[0] = _timing.draw() & 255
            self._receive(1)
        for wire in self._inputs:
            while read(wire, _piece, 4) == 4:
                length = max(0, read(wire, _piece_data, _piece[3]))
                _charge(length)
                baudrate = _piece[0] | _piece[1] << 8 | (_piece[2] & ~_FURTHER) << 16
                if abs(baudrate - self._baudrate) > baudrate // 32:  # a receiver bears about 3%
                    for i in range(length):
                        _piece_data[i] = _timing.draw() & 255
                elif _highest_baud and baudrate > _highest_baud:
                    for i in range(length):
                        if not _timing.draw() & 15:
                            _piece_data[i] ^= 1 << (_timing.draw() & 7)
                self._receive(length)

    def _receive(self, length: int) -> None:
        interrupts = length if self._bytewise else length // _FULL_AT + 1
        registers.wire_interrupts += interrupts
        clock.charge("interrupt", interrupts)
        registers.wire_bytes_dropped += length - (self._ring.write(_piece_data, length) or 0)

    def any(self) -> int:
        """Each look shows a few more bytes, so that a program meets parts of writes."""
        if self._ring is None:
            raise OSError(1, "ESP_FAIL")
        self._collect()
        waiting = self._ring.any()
        if waiting > self._arrived:
            self._arrived = min(waiting, self._arrived + 1 + _timing.draw() % _FIFO)
        return self._arrived

    def readinto(self, buffer: bytearray, limit: int = 65535) -> "int | None":
        if not events.wait_for(self._has_input, self._options["timeout"]):
            return None
        if self._options["timeout"] or self._options["timeout_char"] >= _TICK_MS:
            self._await(min(limit, len(buffer)))
        length: int = self._ring.readinto(buffer, min(limit, self._arrived))
        self._arrived -= length
        return length

    def _await(self, length: int) -> None:
        patience = max(self._options["timeout"], self._options["timeout_char"])
        while self._arrived < length and events.wait_for(self._has_more, patience):
            pass

    def _has_more(self) -> bool:
        return self._arrived < self.any()

    def read(self, length: int = -1) -> "bytes | None":
        buffer = bytearray(length if length >= 0 else self._options["rxbuf"])
        found = self.readinto(buffer)
        return None if found is None else bytes(memoryview(buffer)[:found])

    def readline(self) -> "bytes | None":
        line = b""
        while not line.endswith(b"\n") and (byte := self.read(1)):
            line += byte
        return line or None

    def write(self, data: bytes, start: int = ALL, limit: int = -1) -> int:
        if limit < 0:  # a length, or an offset and a length
            start, limit = 0, start
        if self._ring is None:
            raise OSError(1, "ESP_FAIL")
        lost = _faults.loses()
        sent = 0
        _staging.readinto(_piece_data)  # what an interrupted call left
        while _staging.write(data, start + sent, min(_PIECE, limit - sent)):
            length = _piece[3] = _staging.readinto(_piece_data)
            for i in range(3):
                _piece[i] = self._baudrate >> 8 * i & 255
            _piece[2] |= _FURTHER if sent else 0
            _charge(length)
            self._occupy(length, self._options["txbuf"] + _FIFO)
            if not lost:
                if not sent:
                    _faults.damage(_piece, 4, length)
                for wire in self._outputs:
                    if severed[wire]:
                        continue
                    if clock.by_courier:
                        clock.deliver(wire, _piece, 4 + length)
                    elif write(wire, _piece, 4 + length) < 0:
                        registers.wire_bytes_dropped += length
            sent += length
        registers.wire_writes += 1
        registers.wire_bytes_sent += sent
        return sent

    def _occupy(self, length: int, room: int) -> None:
        clock.occupy(clock.WIRE, length, self._baudrate, room, self._options["tx"])

    def flush(self) -> None:
        self._occupy(0, 0)

    def txdone(self) -> bool:
        self.flush()
        return True

    def ioctl(self, request: int, flags: int) -> int:
        if request != 3:  # MP_STREAM_POLL
            return -22
        events.take_interrupt()
        return flags & (5 if self.any() else 4)
