"""The radio of a deployed board, which is its owner's first.

Once the owner has named a network or started an access point, the board is fixed: nothing here switches
Wi-Fi on or off, or sets its channel or its power. It only keeps power saving off, under which ESP-NOW hears
almost nothing. Until then, the board follows like any other.
"""

import time

import network

from flock.links.radio import Radio
from flockcore import const, frames, messages

if False:
    from collections.abc import Callable
    from typing import Any

    from flock.node import Node
    from flockcore.frames import Buffer

_BEACON_MS = const(150)  # so that a visit of one beat hears several
_CHANNELS = const(11)
_BEATS_AFTER_A_CALL = const(40)

RING_BYTES = 1400  # five of our frames
ring = [bytearray(RING_BYTES + 64)]  # keeps a stretch for the driver's, as a model leaves none so long


def is_owned(station: "Any") -> bool:
    """`status` is idle for a while in a connection that follows a `disconnect`, so it cannot tell."""
    return bool(network.WLAN(network.AP_IF).active() or (station.active() and station.config("ssid")))


class Guest:
    """It starts at the first poll, so the owner may connect before or after loading the model."""

    def __init__(self, node: "Node", start: "Callable[[], GuestRadio] | None") -> None:
        self.node = node
        self.start = start
        self.beacon_at = time.ticks_ms()

    def poll(self) -> None:
        node = self.node
        if self.start:
            start, self.start = self.start, None
            try:
                node.link = start()
            except (OSError, RuntimeError, MemoryError) as error:
                node.about["link_error"] = repr(error)
        if not node.link or 0 <= time.ticks_diff(time.ticks_ms(), self.beacon_at) < _BEACON_MS:
            return
        self.beacon_at = time.ticks_ms()
        station = node.link.station
        if station.isconnected() and station.config("pm") != station.PM_NONE:
            try:
                station.config(pm=station.PM_NONE)
            except (OSError, RuntimeError):
                pass  # the connection has just dropped, and a station that connects takes no settings
        # While it looks for its access point, it passes through every channel.
        is_held = station.isconnected() or network.WLAN(network.AP_IF).active()
        is_held = station.active() and (is_held or station.status() == network.STAT_IDLE)
        node.link.held_on = station.config("channel") if is_held and is_owned(station) else 0
        node.link.announce(frames.EVERYONE, bytes(4))


class GuestRadio(Radio):
    held_on = 0  # the channel, if it is a fixed board
    caller: object = None
    quiet_beats = 0

    def announce(self, destination: int, challenge: "Buffer") -> None:
        """Its count is the cipher's, which starts at random and only rises."""
        if self.held_on:
            mac = self.cipher.mac
            message = messages.pack(
                messages.BEACON, 0, self.held_on, mac + self.cipher.counter[:4] + challenge
            )
            self.send(frames.build(frames.CAST, frames.address_of(mac), destination, message))

    def hear(self, frame: "Buffer") -> None:
        if frame[frames.HEADER] == messages.CHALLENGE:
            self.announce(frames.field(frame, frames.SOURCE), frame[-4:])

    def tend(self, node: "Node") -> None:
        if is_owned(self.station) or not self.station.active():
            self.guide = None
            return
        guide = self.guided(node)
        if node.host_beats or node.shard or node.caller is not self.caller:
            self.caller, self.quiet_beats = node.caller, _BEATS_AFTER_A_CALL * bool(node.caller[0])
        # With no board on USB to lead the way, it must find a fixed board: it is away every other beat.
        self.quiet_beats = max(self.quiet_beats - 1, 0)
        if not (guide.fixed_board or self.quiet_beats or node.host_beats or node.beats & 1):
            guide.seek(((node.beats >> 1) % _CHANNELS + 1,))
        guide.tend()
