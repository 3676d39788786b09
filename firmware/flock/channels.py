"""Follows the channel of an anchor: a board that its owner's access point holds, and that cannot move.

An anchor sends beacons. A board that hears one moves there, and now and then repeats it on the home
channel for the boards that are left. When the beacons stop, it calls the anchor on the other channels: the
anchor's radio acknowledges by itself, so each try takes milliseconds. Only a beacon makes it stay.
"""

import struct

from flockcore import const, frames, messages

if False:
    from collections.abc import Sequence

    from flock.links.radio import Radio
    from flock.node import Node

_CHANNELS = const(11)  # the stock images allow no more
_LOST = const(2)  # beats without a beacon
_GONE = const(60)  # then the cluster meets at home again
_TRIES_A_BEAT = const(4)  # a send that nobody acknowledges holds the board up for tens of milliseconds
_RARELY = const(4)  # beats
_HEAP_BYTES = const(2500)


class Guide:
    def __init__(self, node: "Node", radio: "Radio") -> None:
        self.node = node
        self.radio = radio
        self.channel = radio.home  # where it stays, between its visits to others
        self.anchor = b""
        self.silence = _GONE  # in beats
        self.tried = 0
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

    def tend(self) -> bool:
        """At each beat. True while it visits another channel."""
        radio, node = self.radio, self.node
        self.silence = min(self.silence + 1, _GONE)
        heard, radio.beacon = radio.beacon, None
        if heard:
            kind, _, _, _, channel, mac = struct.unpack_from(messages.LAYOUT + "6s", heard, frames.HEADER)
            # A repeated beacon, or a second access point, does not move a board from an anchor that it hears.
            is_own = frames.field(heard, frames.SOURCE) == frames.address_of(mac)
            is_news = self.silence > _LOST or (is_own and channel == self.channel)
            if kind == messages.BEACON and is_news and 0 < channel <= _CHANNELS:
                self.anchor, self.channel, self.silence, self.visits = mac, channel, 0, []
        if self.silence == _GONE:
            self.channel = radio.home
        visit = self.visits.pop(0) if self.visits else self.search()
        if self.silence == 0 and self.channel != radio.home and not node.beats % _RARELY:
            self.tune(radio.home)
            message = messages.pack(messages.BEACON, 0, self.channel, self.anchor)
            radio.send(frames.build(frames.CAST, node.address, frames.EVERYONE, message), True)
        self.tune(visit or self.channel)
        return visit not in (0, self.channel)

    def search(self) -> int:
        """The channel on which the lost anchor's radio answers, or 0."""
        node, tries = self.node, _TRIES_A_BEAT
        if self.silence == _GONE:  # a pipeline, which has no calls of its own, has no use for an anchor
            tries = not node.beats % _RARELY and not (node.shard and not node.shard.CALLS)
        if not self.anchor or self.silence < _LOST:
            return 0
        address = frames.address_of(self.anchor)
        self.radio.macs[address] = self.anchor
        for _ in range(tries):
            self.tried = self.tried % _CHANNELS + 1
            self.tune(self.tried)
            if self.radio.send(frames.build(frames.CAST, node.address, address), True):
                return self.tried
        return 0
