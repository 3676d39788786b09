"""The UART link, in a line or a ring. A board passes on what is not its own.

Nothing about the wiring is configured. A frame for a known board leaves by the UART on which that
board is nearest. Any other goes on by the UART that it did not come from, or by the same one where
that is the only one in use: a one-way ring. A frame that returns to its sender ends there.

Wires idle at a rate that any cable carries. The host's greeting names a faster one, and travels along them.
Without that greeting every board soon returns to the idle rate, so boards that disagree meet again.
"""

import time

from machine import UART, Pin

from flockcore import const, frames, messages
from flockcore.wire import IDLE_BAUD, LEASE_MS, Unwrapper, wrap

if False:
    from flock.node import Node
    from flockcore.frames import Buffer

_RECEIVE_BYTES = const(2048)  # a connection's whole window
_SEND_BYTES = const(512)  # a write returns once it is queued, so sending overlaps computing
_GAP_MS = const(2)  # without one, each byte raises an interrupt; it is under a tick, so no read waits
_READ_BYTES = const(256)
_MAX_HOPS = const(64)


class Wires:
    def __init__(self, address: int, uarts: "list[list[int]]") -> None:
        self.uarts: list[UART] = []
        for number, tx, rx in uarts:
            Pin(rx, Pin.IN, Pin.PULL_UP)  # the driver lets a pin without a wire float
            # The pins go in the constructor: the default ones belong to the flash or PSRAM on many boards.
            self.uarts.append(
                UART(
                    number,
                    IDLE_BAUD,
                    tx=tx,
                    rx=rx,
                    rxbuf=_RECEIVE_BYTES,
                    txbuf=_SEND_BYTES,
                    timeout_char=_GAP_MS,
                )
            )
        self.streams = [Unwrapper() for _ in uarts]
        self.in_use = 0  # a bit for each UART that has brought a good frame
        self.routes: dict[int, int] = {}  # by address: hops << 1 | the UART's index
        self.lately: dict[int, int] = {}  # the routes that have shown themselves since the last forgetting
        self.address = address
        self.baud = IDLE_BAUD
        self.leased_at = 0

    @property
    def damaged(self) -> int:
        return sum(stream.damaged for stream in self.streams)

    def set_busy(self, busy: bool) -> None:
        """The host sets the speed of wires."""

    def tend(self, node: "Node") -> None:
        if not node.beats & 3:  # so that frames find the other way round a ring that has broken
            self.routes, self.lately = self.lately, {}
            self.in_use = 0
            for route in self.routes.values():
                self.in_use |= 1 << (route & 1)
        if time.ticks_diff(time.ticks_ms(), self.leased_at) > LEASE_MS:
            self.set_baud(IDLE_BAUD)

    def set_baud(self, baud: int) -> None:
        if baud != self.baud:
            self.baud = baud
            for uart, stream in zip(self.uarts, self.streams):
                uart.flush()
                while uart.any() and len(stream.pending) < _RECEIVE_BYTES:  # `init` would discard it
                    stream.pending += uart.read(_READ_BYTES) or b""
                uart.init(baudrate=baud)

    def greeted(self, frame: "Buffer", pass_on: bool, came_by: int = -1) -> None:
        baud = 100 * messages.word(frame, frames.HEADER + messages.STAGE)
        if baud:
            if pass_on:
                if came_by < 0:
                    frame = frames.build(frames.CAST, self.address, frames.EVERYONE, frame[frames.HEADER :])
                for _ in range(1 if baud == self.baud else 3):  # a board that misses a change is cut off
                    self.send(frame, came_by)
            self.leased_at = time.ticks_ms()
            self.set_baud(baud)

    def neighbours(self, forget: bool = False) -> "list[int]":
        """The boards whose frames arrive here directly. Wires forget by themselves."""
        return [address for address in self.routes if self.routes[address] < 4]

    def send(self, frame: "Buffer", came_by: int = -1) -> None:
        route = self.routes.get(frames.field(frame, frames.DESTINATION) & ~frames.HOST)
        data = wrap(frame)
        if route is not None:
            self.uarts[route & 1].write(data)
        elif came_by >= 0:
            self.uarts[came_by ^ (self.in_use == 3)].write(data)
        else:
            for uart in self.uarts:
                uart.write(data)

    def receive(self) -> "Buffer | None":
        for index in range(len(self.uarts)):
            stream = self.streams[index]
            frame = stream.take()
            while not frame and self.uarts[index].any():
                stream.pending += self.uarts[index].read(_READ_BYTES) or b""
                frame = stream.take()
                if not stream.pending:
                    break  # noise from a loose wire must not hold the board
            if frame:
                return self.arrived(frame, index)
        return None

    def arrived(self, frame: "Buffer", index: int) -> "Buffer | None":
        self.in_use |= 1 << index
        source = frames.field(frame, frames.SOURCE) & ~frames.HOST
        if source == self.address or frame[frames.HOPS] >= _MAX_HOPS:
            return None
        route = frame[frames.HOPS] + 1 << 1 | index
        self.routes[source] = min(route, self.routes.get(source, route))
        self.lately[source] = min(route, self.lately.get(source, route))
        if frames.field(frame, frames.DESTINATION) & ~frames.HOST == self.address:
            return frame
        frame = bytearray(frame)
        frame[frames.HOPS] += 1
        if frames.type_of(frame) == frames.CAST and frame[frames.HEADER] == messages.DISCOVER:
            self.greeted(frame, True, index)
            return None
        self.send(frame, index)
        return frame
