"""The ESP-NOW link. Every frame is encrypted and authenticated with the cluster's key."""

import os
import struct
import sys

import espnow
import uctypes

from flock import borrow
from flock.links.cipher import OVERHEAD, Cipher
from flock.memory import is_starved
from flockcore import const, frames

if False:
    from typing import Any

    from flock.node import Node
    from flockcore.frames import Buffer

_BROADCAST = const(b"\xff\xff\xff\xff\xff\xff")
_MAX_PEERS = const(16)  # the driver allows 20
_RATES = const(("RATE_1M", "RATE_6M", "RATE_12M", "RATE_24M"))
_RATE_SAMPLE = const(32)  # sends between looks at the share that failed
_BEACON_BYTES = const(35)  # no other broadcast has this length
_FIRST_UNCHECKED = const((1, 30))  # version of MicroPython, whose dicts may be laid out otherwise
_QUIET_DBM = const(8)  # boards with a poor antenna are heard at this power


class Radio:
    """flock.power starts it."""

    def __init__(self, station: "Any", driver: "Any", key: bytes, home: int = 0, roomy: bool = False) -> None:
        """A `roomy` one takes long frames, and its driver must have a ring for them."""
        self.longest = frames.LONG_FRAME if roomy else frames.MAX_FRAME
        self.station = station
        self.driver = driver
        # The driver's own buffer, which takes the largest packet: a smaller one would empty the ring.
        self.arrival = driver._data
        # With short frames, only a stranger's packet reaches past 256 bytes, once ours is done with.
        room = memoryview(self.arrival[1])[256:]
        # os.urandom is truly random only once the radio runs.
        self.cipher = Cipher(key, station.config("mac"), os.urandom(7), room, self.longest)
        self.macs: dict[int, bytes] = {}
        self.peers: list[bytes] = []
        self.peer = self.mac = b""  # the latest that it has sent to, and heard
        self.data: Buffer = b""  # the packet that is leaving
        self.rate = self.is_fast = 0
        self.sends = self.before = self.failures = 0
        self.damaged = 0
        self.traffic = [0, 0, 0, 0]
        self.quiet = True
        self.heard = False  # by any other board, since the power was set
        self.home = home  # the cluster's own channel
        self.blocked = False
        self.beacon: bytes | None = None  # the first, until there is a guide
        self.guide: Any = None

    def guided(self, node: "Node") -> "Any":
        """Few clusters have a board on an access point, so the others do not pay for the guide."""
        if not self.guide:
            self.guide = borrow("flock.channels", not node.shard).Guide(node, self)
        return self.guide

    def tend(self, node: "Node") -> None:
        """Before each heartbeat. Until it is heard, a board sends every other one quietly."""
        self.verify()
        if getattr(node.shard, "collects_early", not node.shard):
            self.cipher.kept = 1  # its views would lie scattered in a small heap, and save little
        self.mac = b""  # since a search may drop it from `macs`
        # A run or a writer must stay together, and a pipeline has no heap to spare for a guide.
        if (node.lease and node.source) or "deployed" in node.about or not node.may_follow():
            self.beacon = None
        if (self.guide or self.beacon) and self.guided(node).tend():
            return
        if self.macs and not self.heard:
            borrow("flock.power", not node.shard).search(node)
        if not self.heard:
            power = node.about["power"]
            self.quiet = not self.quiet
            self.station.config(txpower=min(power, _QUIET_DBM) if self.quiet else power)

    def set_busy(self, busy: bool) -> None:
        """An idle board uses the rate with the longest reach, so that it is found."""
        self.cipher.views.clear()
        self.cipher.kept = frames.REMEMBERED
        self.set_rate(len(_RATES) - 1 if busy else 0)

    def greeted(self, frame: "Buffer", pass_on: bool) -> None:
        """A radio finds its own speed."""

    def neighbours(self, forget: bool = False) -> "list[int]":
        """The boards that have been heard. Heartbeats bring back those that it forgets."""
        if forget:
            self.macs.clear()
            self._senders().clear()
            self.mac = b""
            while self.peers:
                self.driver.del_peer(self.peers.pop())
        return list(self.macs)

    def set_rate(self, rate: int) -> None:
        try:
            self.driver.config(rate=getattr(espnow, _RATES[rate]))
            self.rate = self.is_fast = rate
        except (OSError, AttributeError):
            pass  # some builds have only the default rate, as has a C6 that its owner keeps on Wi-Fi 6
        self.sends = self.before = 0
        self.failures = self.driver.stats()[2]

    def verify(self) -> None:
        """Steps down if many sends have failed. It allocates, so later looks wait for a heartbeat."""
        if self.sends - self.before >= _RATE_SAMPLE:
            failures = self.driver.stats()[2]
            if self.rate and failures - self.failures > (self.sends - self.before) // 4:
                self.set_rate(self.rate - 1)
            else:
                self.sends = self.before = _RATE_SAMPLE
                self.failures = failures

    def send(self, frame: "Buffer", wait: bool = False) -> bool:
        """With `wait`, tells whether the other radio acknowledged."""
        if self.blocked and is_starved():
            return False  # each try would hold the board up for two seconds
        self.traffic[0] += 1
        self.traffic[1] += len(frame)
        self.peer = self.macs.get(frames.field(frame, frames.DESTINATION) & ~frames.HOST, _BROADCAST)
        self.data = self.cipher.seal(frame)
        self.sends += 1
        if self.sends == _RATE_SAMPLE:
            self.verify()
        return self.transmit(wait)

    def transmit(self, wait: bool) -> bool:
        """A function that catches an error has room for two locals, or each call of it allocates."""
        try:
            if self.peer not in self.peers:
                if len(self.peers) == _MAX_PEERS:
                    self.driver.del_peer(self.peers.pop(0))
                self.driver.add_peer(self.peer)
                self.peers.append(self.peer)
            self.blocked = False
            return self.driver.send(self.peer, self.data, wait)  # type: ignore[no-any-return]
        except OSError:
            self.blocked = True
            return False  # as good as lost in the air: delivery sends it again

    def receive(self) -> "Buffer | None":
        try:
            # The other core stores a packet in parts, and a read between them empties the ring. Asking first
            # gives it time to finish.
            size = self.driver.any() and self.driver.recvinto(self.arrival, 0)
        except ValueError:  # a packet read while the other core was still storing it
            return None
        return self.take(size - OVERHEAD) if size else None

    def take(self, size: int) -> "Buffer | None":
        mac, frame = self.arrival
        frame = self.cipher.open(mac, frame)
        if frame and size >= frames.HEADER and frame[0] & 0xF0 == frames.VERSION:
            if mac is not self.mac:
                self.macs[frames.address_of(mac)] = self.mac = mac
            frame[frames.HOPS] += 1
            if size == _BEACON_BYTES and frames.type_of(frame) == frames.CAST:
                (self.guide or self).hear(frame)
                return None
            self.traffic[2] += 1
            self.traffic[3] += size
            return frame
        self.damaged += 1
        self._senders().pop(mac, None)  # or strangers would fill the heap
        return None

    def hear(self, frame: "Buffer") -> None:
        self.beacon = bytes(frame)

    def _senders(self) -> "Any":
        """The driver keeps each for ever in a read-only dict. This unlocks it until the next packet."""
        if sys.implementation.version >= _FIRST_UNCHECKED:
            return {}
        # Its lock is bit 1 of the dict's second word (`is_fixed` of mp_map_t in py/obj.h).
        # `id` is no address from 2**30 on, where the C6 has its RAM.
        table = self.driver.peers_table
        at = struct.pack("O", table)
        uctypes.bytearray_at(struct.unpack("P", at)[0] + len(at), 1)[0] &= ~2
        return table
