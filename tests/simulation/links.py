"""The radio, the wires and the USB cables."""

from collections import deque

from espflock.devices.console import Arrival
from espflock.errors import UserError
from flockcore import frames, messages


def renews(frame, node):
    return node.host and messages.header(frame[frames.HEADER :])[3] == node.host and not node.host_beats


class Radio:
    """A damaged packet fails its tag, so the firmware only counts it."""

    def __init__(self, board):
        self.board, self.world = board, board.world
        self.longest, self.is_fast = frames.LONG_FRAME if board.roomy else frames.MAX_FRAME, True
        self.traffic = [0, 0, 0, 0]
        self.heard = set()
        self.inbox = deque()
        self.damaged = 0

    def set_busy(self, *_):
        pass

    tend = greeted = set_busy

    def neighbours(self, forget=False):
        if forget:
            self.heard.clear()
        return sorted(self.heard)

    def receive(self):
        return self.inbox.popleft() if self.inbox else None

    def send(self, frame):
        board, world = self.board, self.world
        frame = bytearray(frame)
        frame[frames.HOPS] += 1
        destination = frames.field(frame, frames.DESTINATION)
        for other in world.boards:
            if other is board or not other.node or other.deaf or other.side != board.side:
                continue
            if destination == frames.EVERYONE and not (other.node.relaying or renews(frame, other.node)):
                # All that a heartbeat does there, without the cost of a turn.
                if world.random.random() >= world.noise.loss:
                    other.node.link.heard.add(board.address)
            elif destination == frames.EVERYONE or destination & ~frames.HOST == other.address:
                for delay in world.delays():
                    world.at(board.clock + delay, self._arrive, other, frame)

    def _arrive(self, other, frame):
        if other.node:
            radio = other.node.link
            assert len(frame) <= radio.longest
            if self.world.random.random() < self.world.noise.damage:
                radio.damaged += 1
            else:
                radio.heard.add(self.board.address)
                radio.inbox.append(frame)
                other.wake()


class Uart:
    """One end of a pair of wires, under the firmware's own Wires."""

    def __init__(self, board):
        self.board, self.world = board, board.world
        self.other = None
        self.start(0)

    def start(self, baud):
        self.baud, self.unread = baud, b""
        return self

    def init(self, baudrate):
        self.baud = baudrate

    def flush(self):
        pass

    def any(self):
        return len(self.unread)

    def readinto(self, buffer):
        buffer[:], self.unread = self.unread[: len(buffer)], self.unread[len(buffer) :]
        return len(buffer)

    def write(self, data, start, size):
        data = bytes(data[start : start + size])
        random, noise = self.world.random, self.world.noise
        if not self.other or self.other.board.side != self.board.side:
            return
        rng = random.random() * len(self.world.boards)  # a frame may cross every wire
        if rng < noise.loss + noise.damage:
            at = random.randrange(len(data))
            data = data[:at] + (b"" if rng < noise.loss else bytes([data[at] ^ 16])) + data[at + 1 :]
        self.world.at(self.board.clock + 1, self.other.arrive, data, self.baud)

    def arrive(self, data, baud):
        if self.board.node and not self.board.deaf and baud == self.baud:
            self.unread += data
            self.board.wake()


class Cable:
    """The board's end of its console. A line that is damaged fails its CRC, and so is lost."""

    damaged = 0

    def __init__(self, board, port):
        self.board, self.world = board, board.world
        self.port = port  # None for a board that is not on USB
        self.pulled = 0
        self.console = None  # the host's end, while it is open
        self.inbox = deque()

    @property
    def present(self):
        """Native USB goes away with the board's power."""
        return bool(self.port and not self.pulled and (self.board.node or not self.board.native))

    def check(self):
        if self.console and not self.present:
            self.console.deliver(Arrival(self.console, lost="device disconnected"))
            self.console = None

    def receive(self):
        self.board.begin_turn()
        return self.inbox.popleft() if self.inbox else None

    def send(self, frame):
        if self.console and self.world.random.random() >= self.world.noise.console_loss:
            self.world.at(self.board.clock + 2, self.console.deliver, Arrival(self.console, bytes(frame)))

    def arrive(self, frame):
        if self.board.node:
            self.inbox.append(frame)
            self.board.wake()


class Console:
    """The host's end."""

    idle = True
    device = None
    bytes_sent = bytes_received = frames_sent = frames_received = resends = damaged = 0

    def __init__(self, world, port, deliver):
        self.world, self.port, self.deliver = world, port, deliver
        self.open()

    def open(self):
        self.cable = self.world.ports().get(self.port)
        if not self.cable:
            raise UserError(f"Cannot open {self.port}.")
        self.cable.console = self

    def close(self):
        if self.cable and self.cable.console is self:
            self.cable.console = None

    def send(self, frame):
        world = self.world
        if self.cable and self.cable.console is self and world.random.random() >= world.noise.console_loss:
            world.at(world.now + 2, self.cable.arrive, bytes(frame))

    def flush(self, *_):
        pass

    write = forget_unread = release_reset = flush
