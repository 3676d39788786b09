"""The UART link, in a line or a ring. A board passes on what is not its own.

Nothing about the wiring is configured. A frame for a known board leaves by the UART on which that
board is nearest. Any other goes on by the UART that it did not come from, or by the same one where
that is the only one in use: a one-way ring. A frame that returns to its sender ends there.
"""

from machine import UART

from flockcore import const, frames
from flockcore.wire import Unwrapper, wrap

if False:
    from flockcore.frames import Buffer

_RECEIVE_BYTES = const(2048)  # a connection's whole window
_SEND_BYTES = const(512)  # a write returns once it is queued, so sending overlaps computing
_READ_BYTES = const(256)
_MAX_HOPS = const(64)


class Wires:
    def __init__(self, address: int, uarts: "list[list[int]]", baud: int) -> None:
        # The pins go in the constructor: the default ones belong to the flash or PSRAM on many boards.
        self.uarts = [
            UART(number, baud, tx=tx, rx=rx, rxbuf=_RECEIVE_BYTES, txbuf=_SEND_BYTES)
            for number, tx, rx in uarts
        ]
        self.streams = [Unwrapper() for _ in uarts]
        self.in_use = 0  # a bit for each UART that has brought a good frame
        self.routes: dict[int, int] = {}  # by address: hops << 1 | the UART's index
        self.address = address

    @property
    def damaged(self) -> int:
        return sum(stream.damaged for stream in self.streams)

    def set_busy(self, busy: bool) -> None:
        """Wires have one speed."""

    def tend(self, node: object) -> None:
        """Wires have one power."""

    def neighbours(self) -> "list[int]":
        """The boards whose frames arrive here directly."""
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
                return self.arrived(bytearray(frame), index)
        return None

    def arrived(self, frame: bytearray, index: int) -> "Buffer | None":
        self.in_use |= 1 << index
        source = frames.field(frame, frames.SOURCE) & ~frames.HOST
        if source == self.address or frame[frames.HOPS] >= _MAX_HOPS:
            return None
        frame[frames.HOPS] += 1
        route = frame[frames.HOPS] << 1 | index
        self.routes[source] = min(route, self.routes.get(source, route))
        if frames.field(frame, frames.DESTINATION) & ~frames.HOST != self.address:
            self.send(frame, index)
        return frame
