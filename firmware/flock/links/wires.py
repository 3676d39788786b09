"""The UART link, in a line or a ring. A board passes on what is not its own.

Nothing about the wiring is configured. A frame for a known board leaves by the UART on which that
board is nearest. Any other goes on by the UART that it did not come from, or by the same one where
that is the only one in use: a one-way ring. A frame that returns to its sender ends there.

Wires idle at a rate that any cable carries. The host's greeting names a faster one, and travels along them.
Without that greeting every board soon returns to the idle rate, so boards that disagree meet again.
"""

import time

from machine import UART, Pin

from flock.links.wrapping import TABLE, wrap
from flockcore import const, frames, messages
from flockcore.delivery import limit
from flockcore.wire import FAST_BAUD, IDLE_BAUD, LEASE_MS, WRAPPING, Unwrapper

if False:
    from typing import Any

    from flock.node import Node
    from flockcore.frames import Buffer

_RECEIVE_BYTES = const(2048)  # a connection's whole window
_SEND_BYTES = const(512)  # a write returns once it is queued, so sending overlaps computing
_LONG_BYTES = const(7168)  # both of those, for a window with long frames
_GAP_MS = const(2)  # without one, each byte raises an interrupt; it is under a tick, so no read waits
_MAX_HOPS = const(64)


class Wires:
    def __init__(self, address: int, uarts: "list[list[int]]", roomy: bool = False) -> None:
        """Only a `roomy` board pays for long frames."""
        self.longest = frames.LONG_FRAME if roomy else frames.MAX_FRAME
        self.data = bytearray(1 + self.longest + WRAPPING)  # the frame that is leaving
        self.uarts: list[Any] = []  # the stubs lack the offset and the length that `write` takes
        for number, tx, rx in uarts:
            Pin(rx, Pin.IN, Pin.PULL_UP)  # the driver lets a pin without a wire float
            # The pins go in the constructor: the default ones belong to the flash or PSRAM on many boards.
            self.uarts.append(
                UART(
                    number,
                    IDLE_BAUD,
                    tx=tx,
                    rx=rx,
                    rxbuf=_LONG_BYTES if roomy else _RECEIVE_BYTES,
                    txbuf=_LONG_BYTES if roomy else _SEND_BYTES,
                    timeout_char=_GAP_MS,
                )
            )
        self.streams = [Unwrapper(uart.any, uart.readinto, self.longest) for uart in self.uarts]
        self.last = len(uarts) - 1
        self.traffic = [0, 0, 0, 0]
        self.in_use = 0  # a bit for each UART that has brought a good frame
        self.routes: dict[int, int] = {}  # by address: hops << 1 | the UART's index
        self.lately: dict[int, int] = {}  # the routes that have shown themselves since the last forgetting
        self.address = address
        self.baud = IDLE_BAUD
        self.is_fast = False
        self.leased_at = 0

    @property
    def damaged(self) -> int:
        return sum(stream.damaged for stream in self.streams)

    def set_busy(self, busy: bool) -> None:
        """The host sets the speed of wires."""
        for stream in self.streams:
            stream.views.clear()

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
            self.baud, self.is_fast = baud, baud >= FAST_BAUD
            for uart, stream in zip(self.uarts, self.streams):
                uart.flush()
                while uart.any() and len(stream.pending) < _LONG_BYTES:  # `init` would discard it
                    stream.read()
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
        size = len(frame)
        if size > self.longest:  # `wrap` checks no bounds
            raise ValueError("frame too long")
        wrap(size, TABLE, frame, self.data)
        way: Any = self.traffic
        way[0] += 1
        way[1] += size
        way = self.routes.get(frames.field(frame, frames.DESTINATION) & ~frames.HOST)
        if way is None:
            way = came_by ^ (self.in_use == 3) if came_by >= 0 else self.last
            if came_by < 0 and way:
                self.uarts[0].write(self.data, 1, size + WRAPPING)
        self.uarts[way & 1].write(self.data, 1, size + WRAPPING)

    def receive(self) -> "Buffer | None":
        index = self.last
        while index >= 0:
            stream = self.streams[index]
            ready = stream.any()
            if (ready or stream.pending) and (frame := stream.take(ready)):
                return self.arrived(frame, index)
            index -= 1
        return None

    def arrived(self, frame: memoryview, index: int) -> "Buffer | None":
        source = frames.field(frame, frames.SOURCE) & ~frames.HOST
        route = frame[frames.HOPS] + 1 << 1 | index
        if self.lately.get(source) != route and not self.learn(source, route):
            return None
        self.traffic[2] += 1
        self.traffic[3] += len(frame)
        if frames.field(frame, frames.DESTINATION) & ~frames.HOST == self.address:
            return frame
        frame[frames.HOPS] += 1
        if frames.type_of(frame) == frames.OPEN and len(frame) == frames.HEADER + 2:
            # A connection through this board must do without frames that are too long for it.
            frame[frames.HEADER :] = limit(frame, frames.HEADER, self.longest).to_bytes(2, "little")
        elif frames.type_of(frame) == frames.CAST and frame[frames.HEADER] == messages.DISCOVER:
            self.greeted(frame, True, index)
            return None
        self.send(frame, index)
        return frame

    def learn(self, source: int, route: int) -> bool:
        """False for a frame that has gone all the way round."""
        self.in_use |= 1 << (route & 1)
        if source == self.address or route >> 1 > _MAX_HOPS:
            return False
        self.routes[source] = min(route, self.routes.get(source, route))
        self.lately[source] = min(route, self.lately.get(source, route))
        return True
