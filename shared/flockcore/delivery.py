"""Messages delivered whole, once and in order, over links that lose, repeat and reorder frames.

Each direction between two addresses is a connection of its own:

1. The sender sends OPEN with a random challenge. The receiver's OFFER echoes it and names a random
   connection id. Both ends chose something fresh, so a recorded frame opens nothing. Every offer stands
   until a fragment takes one up, so a recorded OPEN spoils none.
2. Fragments carry that id and a sequence number from 0. The receiver takes only the next one.
3. An ACK names the next number wanted. After a GAP or a timeout the sender goes back to it. Where that
   happens often it sends each frame twice, since one lost frame holds up a whole pipeline.
4. A fragment with an unknown id gets an empty OFFER: the receiver has restarted. The sender opens
   again, as it does when its sequence numbers run out.

Times are milliseconds that wrap at 2**30, as `time.ticks_ms` does on a board.
"""

from flockcore import const, frames
from flockcore.frames import CONNECTION, HEADER, field

if False:
    from collections.abc import Callable

    from flockcore.frames import Buffer

_WINDOW = const(8)  # frames sent and not yet acknowledged
ACK_EVERY = const(4)
ACK_DELAY_MS = const(25)
_MIN_TIMEOUT_MS = const(40)
_MAX_TIMEOUT_MS = const(2000)
_TROUBLE = const(16)  # added by a loss; each acknowledged frame takes 1 away
_LOSSY = const(32)  # so from about one loss in 16 frames
_MAX_TROUBLE = const(96)
_MAX_OFFERS = const(256)
_IDS = const(0xFFFFFF)
_SEQUENCES = const(65535)
_TICKS = const(0x3FFFFFFF)


class Sender:
    def __init__(self, endpoint: "Endpoint", peer: int) -> None:
        self.endpoint = endpoint
        self.peer = peer
        self.queue: list[bytearray] = []  # unacknowledged fragments, oldest first
        self.waiting_since = 0
        self.usual_wait = 50
        self.timeout = 200
        self.trouble = 0
        self.reopen()

    def reopen(self) -> None:
        self.connection = self.endpoint.random_id()  # the challenge, until an offer replaces it
        self.is_open = False
        self.sequence = 0  # of queue[0]
        self.sent = 0
        self.went_back = False

    def poll(self, now: int) -> None:
        endpoint = self.endpoint
        if self.sent and (now - self.waiting_since) & _TICKS > self.timeout:
            self.timeout = min(2 * self.timeout, _MAX_TIMEOUT_MS)
            self.go_back()
        if not self.sent:
            self.waiting_since = now
        limit = min(len(self.queue), _WINDOW if self.is_open else 1, _SEQUENCES - self.sequence)
        while self.sent < limit:
            frame = self.queue[self.sent]
            if not self.is_open:
                frame = frames.build(frames.OPEN, endpoint.address, self.peer)
            endpoint.transmit(frames.stamp(frame, self.connection, self.sequence + self.sent))
            if self.trouble > _LOSSY:
                endpoint.transmit(frame)
                endpoint.resends += 1
            self.sent += 1

    def go_back(self) -> None:
        self.endpoint.resends += self.sent
        self.sent = 0
        if not self.went_back:  # a long silence is one loss
            self.trouble = min(self.trouble + _TROUBLE, _MAX_TROUBLE)
        self.went_back = True

    def answered(self, frame_type: int, frame: "Buffer", now: int) -> None:
        if field(frame, CONNECTION) != self.connection:
            return
        if frame_type == frames.OFFER:
            if len(frame) < HEADER + 3:
                self.reopen()
            elif not self.is_open:
                self.connection = field(frame, HEADER)
                self.is_open = True
                self.sent = 0
                self.progressed(now)
            return
        count = frames.sequence_of(frame) - self.sequence
        if not (self.is_open and 0 <= count <= len(self.queue)):
            return
        if count:
            del self.queue[:count]
            self.sequence += count
            self.trouble = max(self.trouble - count, 0)
            self.sent = max(self.sent - count, 0)
            self.progressed(now)
        if self.sequence == _SEQUENCES:
            self.reopen()
        elif frame_type == frames.GAP and not self.went_back:
            self.go_back()

    def progressed(self, now: int) -> None:
        waited = min((now - self.waiting_since) & _TICKS, _MAX_TIMEOUT_MS)
        # A crowded radio delays frames in bursts, so the usual wait rises at once and falls slowly.
        # After going back, a short wait may be the answer to the first copy.
        if waited > self.usual_wait:
            self.usual_wait = waited
        elif not self.went_back:
            self.usual_wait += (waited - self.usual_wait) >> 3
        self.timeout = min(2 * self.usual_wait + _MIN_TIMEOUT_MS, _MAX_TIMEOUT_MS)
        self.waiting_since = now
        self.went_back = False


class Receiver:
    def __init__(self, endpoint: "Endpoint", peer: int) -> None:
        self.endpoint = endpoint
        self.peer = peer
        self.connection = -1
        self.offered = self.offers = 0  # the first id that is on offer, and how many follow from it
        self.sequence = 0  # wanted next
        self.owed = 0  # fragments taken since the last ACK
        self.owed_since = 0
        self.partial: bytearray | None = None

    def answer(self, frame_type: int, connection: int, payload: bytes = b"") -> None:
        frame = frames.build(frame_type, self.endpoint.address, self.peer, payload)
        self.endpoint.transmit(frames.stamp(frame, connection, self.sequence))

    def acknowledge(self, frame_type: int) -> None:
        self.owed = 0
        self.answer(frame_type, self.connection)

    def take(self, frame_type: int, frame: "Buffer", now: int) -> "bytearray | None":
        connection = field(frame, CONNECTION)
        if frame_type == frames.OPEN:
            if not 0 < self.offers < _MAX_OFFERS:
                self.offered, self.offers = self.endpoint.random_id(), 0
            self.answer(frames.OFFER, connection, (self.offered + self.offers & _IDS).to_bytes(3, "little"))
            self.offers += 1
            return None
        if connection != self.connection:
            if connection - self.offered & _IDS >= self.offers:
                self.endpoint.strays += 1
                self.answer(frames.OFFER, connection)
                return None
            self.connection = connection
            self.offers = 0
            self.sequence = 0
        ahead = frames.sequence_of(frame) - self.sequence
        if ahead:
            self.acknowledge(frames.GAP if ahead > 0 else frames.ACK)
            return None
        self.sequence += 1
        if not self.owed:
            self.owed_since = now
        self.owed += 1
        if self.owed == ACK_EVERY:
            self.acknowledge(frames.ACK)

        message = self.partial
        if frame_type & frames.FIRST:
            message = bytearray(frame[HEADER:])
        elif message is not None:  # None: its start went to an earlier boot of this board
            message.extend(frame[HEADER:])
        self.partial = None if frame_type & frames.LAST else message
        return message if frame_type & frames.LAST else None


class Endpoint:
    """One address's connections. `transmit` takes each frame to send, and must not keep it."""

    def __init__(
        self, address: int, transmit: "Callable[[bytearray], None]", urandom: "Callable[[int], bytes]"
    ) -> None:
        self.address = address
        self.transmit = transmit
        self.urandom = urandom
        self.senders: dict[int, Sender] = {}
        self.receivers: dict[int, Receiver] = {}
        self.resends = 0
        self.strays = 0  # fragments of no known connection

    def random_id(self) -> int:
        return field(self.urandom(3), 0)

    def send(self, peer: int, message: "Buffer") -> None:
        """Copies the message into the queue; `poll` transmits it."""
        if peer not in self.senders:
            self.senders[peer] = Sender(self, peer)
        rest = memoryview(message)
        room = frames.MAX_FRAME - HEADER
        frame_type = frames.FIRST
        queue = self.senders[peer].queue
        while len(rest) > room:
            queue.append(frames.build(frame_type, self.address, peer, rest[:room]))
            rest = rest[room:]
            frame_type = 0
        queue.append(frames.build(frame_type | frames.LAST, self.address, peer, rest))

    def backlog(self, peer: int) -> int:
        """Fragments for `peer` that it has not acknowledged."""
        return len(self.senders[peer].queue) if peer in self.senders else 0

    def receive(self, frame: "Buffer", now: int) -> "bytearray | None":
        """Takes a checked frame for this address. Returns the message that it completes, if any."""
        peer = field(frame, frames.SOURCE)
        frame_type = frames.type_of(frame)
        if frame_type < frames.ACK or frame_type == frames.OPEN:
            receiver = self.receivers.get(peer) or Receiver(self, peer)
            if frame_type == frames.OPEN:  # before that, it has nothing to remember
                self.receivers[peer] = receiver
            return receiver.take(frame_type, frame, now)
        if frame_type < frames.CAST and peer in self.senders:
            self.senders[peer].answered(frame_type, frame, now)
        return None

    def poll(self, now: int) -> None:
        """Sends what is due. Looping over keys, not values, makes no garbage on MicroPython."""
        for peer in self.senders:
            if self.senders[peer].queue:
                self.senders[peer].poll(now)
        for peer in self.receivers:
            receiver = self.receivers[peer]
            if receiver.owed and (now - receiver.owed_since) & _TICKS >= ACK_DELAY_MS:
                receiver.acknowledge(frames.ACK)
