"""Follows the channel of a fixed board: a board that its owner's access point holds, and that cannot move.

A fixed board sends beacons. A beacon may be a recording, so a board moves only once the fixed board has
answered its challenge, and stays while the beacons' count rises. Now and then it repeats one on the home
channel, for the boards that are left. When the beacons stop, it challenges the fixed board on the other
channels: that board's radio acknowledges by itself, so each try takes milliseconds.
"""

import os
import struct

from flockcore import const, frames, messages

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.node import Node
    from flockcore.frames import Buffer

_CHANNELS = const(11)  # the stock images allow no more
_LOST = const(2)  # beats without a beacon
_GONE = const(60)  # then the cluster meets at home again
_TRIES_A_BEAT = const(4)  # a send that nobody acknowledges holds the board up for tens of milliseconds
_RARELY = const(4)  # beats
_FRAMES_UNHEARD = const(4096)  # that a fixed board may send between two beacons
_LAYOUT = messages.LAYOUT + "6sI4s"
_HEAP_BYTES = const(2500)


class Guide:
    def __init__(self, node: "Node", radio: "Any") -> None:
        self.node = node
        self.radio = radio
        self.channel: int = radio.home  # where it stays, between its visits to others
        self.fixed_board = b""
        self.silence = _GONE  # in beats
        self.tried = self.count = 0
        self.challenge = b""
        self.rumour: tuple[int, bytes] | None = None  # the channel and MAC in a beacon that proved nothing
        self.visits: list[int] = []  # each takes a beat
        node.about["capacity"] -= _HEAP_BYTES

    def seek(self, channels: "Sequence[int]") -> int:
        if self.silence <= _LOST:
            return self.channel
        self.visits = list(channels) or self.visits
        return 0

    def tune(self, channel: int) -> None:
        if self.radio.station.config("channel") != channel:
            self.radio.station.config(channel=channel)

    def hear(self, frame: "Buffer") -> None:
        kind, _, _, _, channel, mac, count, answer = struct.unpack_from(_LAYOUT, frame, frames.HEADER)
        if kind != messages.BEACON or not 0 < channel <= _CHANNELS:
            return
        is_own = frames.field(frame, frames.SOURCE) == frames.address_of(mac)
        is_next = (
            self.silence <= _LOST and mac == self.fixed_board and 0 < count - self.count < _FRAMES_UNHEARD
        )
        if is_own and (answer == self.challenge or (is_next and channel == self.channel)):
            self.fixed_board, self.channel, self.count, self.visits = mac, channel, count, []
            self.silence = -1  # until the next beat
            self.challenge = b""
        else:
            self.rumour = channel, mac

    def tend(self) -> bool:
        """At each beat. True while it visits another channel."""
        radio, node = self.radio, self.node
        if radio.beacon:
            self.hear(radio.beacon)
        self.silence = min(self.silence + 1, _GONE)
        if self.silence == _GONE:
            self.channel = radio.home
        is_home = radio.station.config("channel") == radio.home
        if self.rumour and self.rumour[0] != radio.home and is_home and self.silence == _GONE:
            # Another host's boards call it away, where its own host would send it on a visit.
            self.rumour = None if node.lease and node.source else self.rumour
        # A second access point does not move a board from a fixed board that it hears.
        visit = self.ask(*self.rumour) if self.rumour and self.silence > _LOST else 0
        radio.beacon = self.rumour = None
        visit = visit or (self.visits.pop(0) if self.visits else self.search())
        if self.silence == 0 and self.channel != radio.home and not node.beats % _RARELY:
            self.tune(radio.home)
            message = messages.pack(messages.BEACON, 0, self.channel, self.fixed_board + bytes(8))
            radio.send(frames.build(frames.CAST, node.address, frames.EVERYONE, message), True)
        self.tune(visit or self.channel)
        return visit not in (0, self.channel)

    def ask(self, channel: int, mac: bytes) -> int:
        """Challenges that board there. Gives the channel if its radio acknowledges, or else 0."""
        address = frames.address_of(mac)
        self.radio.macs[address] = mac
        self.challenge = os.urandom(4)
        message = messages.pack(messages.CHALLENGE, 0, 0, bytes(10) + self.challenge)
        self.tune(channel)
        if self.radio.send(frames.build(frames.CAST, self.node.address, address, message), True):
            return channel
        del self.radio.macs[address]
        return 0

    def search(self) -> int:
        """The channel on which the lost fixed board's radio answers, or 0."""
        node, tries = self.node, _TRIES_A_BEAT
        if self.silence == _GONE:
            tries = not node.beats % _RARELY and node.may_follow()
        for _ in range(tries if self.fixed_board and self.silence >= _LOST else 0):
            self.tried = self.tried % _CHANNELS + 1
            if self.ask(self.tried, self.fixed_board):
                return self.tried
        return 0
