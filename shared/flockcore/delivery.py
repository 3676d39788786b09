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
5. An OPEN names the longest frame that its sender takes. Each relay and the receiver lower that to their
   own, and the OFFER brings it back.

A steady stream allocates nothing. MicroPython keeps a slice that is assigned to on the stack, resizes a
bytearray in place, and calls a function without the heap only if its locals and stack fit 11 words.

Times are milliseconds that wrap at 2**30, as `time.ticks_ms` does on a board.
"""

from flockcore import const, frames
from flockcore.frames import CONNECTION, HEADER, MAX_FRAME, field
from flockcore.messages import word

if False:
    from collections.abc import Callable
    from typing import Any

    from flockcore.frames import Buffer

_WINDOW = const(8)  # frames sent and not yet acknowledged
ACK_EVERY = const(4)
_LONG_WINDOW = const(4)  # only so many, from the first of the window, may be long
LONG_ACK_EVERY = const(2)
_ROOM = const(221)  # in a short frame
_SPARE = const(8)  # buffers of each kind that a board with short frames keeps
_LONG_SPARE = const(64)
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


def limit(frame: "Buffer", at: int, longest: int) -> int:
    """The lesser of `longest` and what an OPEN or an OFFER names. The first release named nothing."""
    return max(min(word(frame, at), longest), MAX_FRAME) if len(frame) >= at + 2 else MAX_FRAME


class Sender:
    def __init__(self, endpoint: "Endpoint", peer: int) -> None:
        self.endpoint = endpoint
        self.peer = peer
        self.transmit = endpoint.route(peer)
        # A ring of frames, which are used again. From `first`, `count` of them await their acknowledgement.
        self.queue: list[bytearray] = []
        self.first = self.count = self.slots = 0
        self.message: Buffer | None = None  # the buffer that is sent again and again
        self.views: dict[int, Any] = {}  # of its fragments
        self.waiting_since = 0
        self.usual_wait = 50
        self.timeout = 200
        self.trouble = 0
        self.longest = MAX_FRAME  # of the connection
        self.size = _ROOM  # of the next fragments
        self.reopen()

    def reopen(self) -> None:
        self.connection = self.endpoint.random_id()  # the challenge, until an offer replaces it
        self.is_open = False
        self.sequence = 0  # of the first frame
        self.sent = 0
        self.went_back = False

    def cut(self, message: "Buffer", size: int) -> "Any":
        """A chain of fragments: each has its frame's first byte, its payload, and the next."""
        end = size or len(message)
        rest: Any = None
        for at in range(max(end - 1, 0) // self.size * self.size, -1, -self.size):
            first_byte = frames.VERSION | frames.FIRST * (not at) | frames.LAST * (not rest)
            rest, end = (first_byte, memoryview(message)[at:end], rest), at
        if size:
            if message is not self.message:
                self.message = message
                self.views.clear()
            frames.remember(self.views, size, rest)
        return rest

    def allocate(self) -> None:
        frame = frames.build(0, self.endpoint.address, self.peer)
        self.queue.insert(self.first, frames.stamp(frame, self.connection, 0))
        self.first += 1
        self.slots += 1

    def poll(self, now: int) -> None:
        sent = self.sent
        if sent and (now - self.waiting_since) & _TICKS > self.timeout:
            self.timeout = min(2 * self.timeout, _MAX_TIMEOUT_MS)
            self.go_back()
            sent = 0
        if not sent:
            self.waiting_since = now
        while sent < self.count and sent < (_WINDOW if self.is_open else 1):
            frame = self.queue[(self.first + sent) % self.slots] if self.is_open else self.open()
            sequence = self.sequence + sent
            if sequence == _SEQUENCES or (sent >= _LONG_WINDOW and len(frame) > MAX_FRAME):
                break
            frame[11] = sequence & 255
            frame[12] = sequence >> 8
            self.transmit(frame)
            if self.trouble > _LOSSY:
                self.transmit(frame)
                self.endpoint.resends += 1
            self.sent = sent = sent + 1

    def open(self) -> bytearray:
        longest = self.endpoint.longest.to_bytes(2, "little")
        return frames.stamp(
            frames.build(frames.OPEN, self.endpoint.address, self.peer, longest), self.connection, 0
        )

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
            self.offered(frame, now)
            return
        count = frames.sequence_of(frame) - self.sequence
        if not (self.is_open and 0 <= count <= self.count):
            return
        if count:
            self.count -= count
            self.first = (self.first + count) % self.slots
            self.sequence += count
            self.trouble = self.trouble and max(self.trouble - count, 0)
            self.sent = self.sent - count if self.sent > count else 0
            self.progressed(now)
            if not self.count and (self.message is None or self.slots > self.endpoint.kept):
                self.queue.clear()
                self.first = self.slots = 0
        if self.sequence == _SEQUENCES:
            self.reopen()
        elif frame_type == frames.GAP and not self.went_back:
            self.go_back()

    def offered(self, frame: "Buffer", now: int) -> None:
        if len(frame) < HEADER + 3:
            self.reopen()
        elif not self.is_open:
            self.connection = field(frame, HEADER)
            self.size = _ROOM
            self.views.clear()
            self.longest = limit(frame, HEADER + 3, self.endpoint.longest)
            for each in self.queue:
                frames.stamp(each, self.connection, 0)
            self.is_open = True
            self.sent = 0
            self.progressed(now)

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
        if self.longest > MAX_FRAME:
            # On a slow or lossy link, a long frame would outlast the timeout, or seldom arrive.
            size = self.longest - HEADER if self.endpoint.link.is_fast and self.trouble <= _LOSSY else _ROOM
            if size != self.size:
                self.size = size
                self.views.clear()


class Receiver:
    def __init__(self, endpoint: "Endpoint", peer: int) -> None:
        self.endpoint = endpoint
        self.peer = peer
        self.transmit = endpoint.route(peer)
        self.connection = -1
        self.offered = self.offers = 0  # the first id that is on offer, and how many follow from it
        self.sequence = 0  # wanted next
        self.owed = 0  # fragments taken since the last ACK
        self.owed_since = 0
        self.partial: bytearray | None = None
        self.frame = frames.build(0, endpoint.address, peer)  # for every answer

    def answer(self, frame_type: int) -> None:
        frame = self.frame
        frame[0] = frames.VERSION | frame_type
        frame[11] = self.sequence & 255
        frame[12] = self.sequence >> 8
        self.owed = 0
        self.transmit(frame)

    def open(self, frame_type: int, frame: "Buffer") -> bool:
        """For an OPEN, or a fragment of another connection. True if that takes up an offer."""
        endpoint, connection, payload = self.endpoint, field(frame, CONNECTION), b""
        if frame_type == frames.OPEN:
            if not 0 < self.offers < _MAX_OFFERS:
                self.offered, self.offers = endpoint.random_id(), 0
            payload = (self.offered + self.offers & _IDS).to_bytes(3, "little")
            payload += limit(frame, HEADER, endpoint.longest).to_bytes(2, "little")
            self.offers += 1
        elif connection - self.offered & _IDS < self.offers:
            self.connection = connection
            self.offers = self.sequence = 0
            frames.stamp(self.frame, connection, 0)
            return True
        else:
            endpoint.strays += 1
        offer = frames.build(frames.OFFER, endpoint.address, self.peer, payload)
        self.transmit(frames.stamp(offer, connection, self.sequence))
        return False

    def take(self, frame_type: int, frame: "Buffer", now: int) -> "bytearray | None":
        if field(frame, CONNECTION) != self.connection and not self.open(frame_type, frame):
            return None
        at = frames.sequence_of(frame)
        if at != self.sequence:
            self.answer(frames.GAP if at > self.sequence else frames.ACK)
            return None
        self.sequence = at + 1
        self.owed = at = self.owed + 1
        if at == 1:
            self.owed_since = now
        elif at == ACK_EVERY or (at >= LONG_ACK_EVERY and len(frame) > MAX_FRAME):
            self.answer(frames.ACK)

        # A view of the payload would allocate, so the whole frame is copied, and its header cut out.
        if frame_type & frames.FIRST:
            message = self.endpoint.spare.pop() if self.endpoint.spare else bytearray()
            message[:] = frame
            message[:HEADER] = b""
        elif self.partial is None:  # its start went to an earlier boot of this board
            return None
        else:
            message = self.partial
            at = len(message)
            message.extend(frame)
            message[at : at + HEADER] = b""
        if frame_type & frames.LAST:
            self.partial = None
            return message
        self.partial = message
        return None


class Endpoint:
    """One address's connections. `transmit` takes each frame to send, and must not keep it.

    A board's `link` sends in its place to all but the board's own host. It has the `longest` frame that it
    takes, and says whether it `is_fast` enough for long ones.
    """

    def __init__(
        self,
        address: int,
        transmit: "Callable[[bytearray], None]",
        urandom: "Callable[[int], bytes]",
        link: "Any" = None,
    ) -> None:
        self.address = address
        self.transmit = transmit
        self.urandom = urandom
        self.link = link
        self.longest: int = link.longest if link else MAX_FRAME
        self.senders: dict[int, Sender] = {}
        self.receivers: dict[int, Receiver] = {}
        self.spare: list[bytearray] = []  # for the next messages that arrive
        self.kept = _LONG_SPARE if self.longest > MAX_FRAME else _SPARE
        self.resends = 0
        self.strays = 0  # fragments of no known connection

    def route(self, peer: int) -> "Any":
        return self.link.send if self.link and peer != self.address | frames.HOST else self.transmit

    def random_id(self) -> int:
        return int.from_bytes(self.urandom(3), "little")

    def send(self, peer: int, message: "Buffer", size: int = 0) -> None:
        """Copies the message into the queue; `poll` transmits it.

        With a `size`, it is the start of a buffer that will be sent again, and then nothing is allocated.
        That buffer must never change its length.
        """
        sender = self.senders.get(peer)
        if not sender:
            sender = self.senders[peer] = Sender(self, peer)
        rest = (message is sender.message and sender.views.get(size)) or sender.cut(message, size)
        while rest:
            size = sender.count
            if size == sender.slots:
                sender.allocate()
            message = sender.queue[(sender.first + size) % sender.slots]
            message[0], message[HEADER:], rest = rest
            sender.count = size + 1

    def recycle(self, message: "Buffer") -> None:
        """Takes back a message that nothing will read again, for another to arrive in."""
        if type(message) is bytearray and len(self.spare) < self.kept:
            self.spare.append(message)

    def release(self, peer: int) -> None:
        """Closes every connection but those with `peer`, and frees the buffers that are kept for speed."""
        for connections in (self.senders, self.receivers):
            for other in list(connections):
                if other != peer:
                    del connections[other]
        self.spare.clear()
        if sender := self.senders.get(peer):
            sender.message = None  # its ring goes with the next acknowledgement
            sender.views.clear()

    def backlog(self, peer: int) -> int:
        """Fragments for `peer` that it has not acknowledged."""
        return self.senders[peer].count if peer in self.senders else 0

    def receive(self, frame: "Buffer", now: int) -> "bytearray | None":
        """Takes a checked frame for this address. Returns the message that it completes, if any."""
        peer = field(frame, frames.SOURCE)
        frame_type = frames.type_of(frame)
        if frame_type < frames.ACK:  # before an OPEN, a receiver has nothing to remember
            return (self.receivers.get(peer) or Receiver(self, peer)).take(frame_type, frame, now)
        if frame_type == frames.OPEN:
            self.receivers[peer] = self.receivers.get(peer) or Receiver(self, peer)
            self.receivers[peer].open(frame_type, frame)
        elif frame_type < frames.CAST and peer in self.senders:
            self.senders[peer].answered(frame_type, frame, now)
        return None

    def poll(self, now: int) -> None:
        """Sends what is due. Looping over keys, not values, makes no garbage on MicroPython."""
        for peer in self.senders:
            each: Any = self.senders[peer]
            if each.count:
                each.poll(now)
        for peer in self.receivers:
            each = self.receivers[peer]
            if each.owed and (now - each.owed_since) & _TICKS >= ACK_DELAY_MS:
                each.answer(frames.ACK)
