"""A deployed cluster's lead chooses the rate of its wires, as the host otherwise does.

It tries each rate on the work itself, since delivery repeats what is lost. A rate is given up if a board
falls silent as soon as it begins, or finds over a tenth of its frames damaged. Whenever the lead cannot be
sure of every board, all meet again at the idle rate.
"""

import time

from flockcore import const, frames, messages
from flockcore.wire import BAUDS, IDLE_BAUD, LEASE_MS

if False:
    from flock.node import Node

_SILENT = const(4)  # beats, of which only those count in which the lead listens
_DOUBT_MS = const(700)  # on either side of a lease's end, which each board sees only at a heartbeat
_SWITCH_MS = const(10)  # for a board to pass a greeting on three times
_DAMAGED = const(8)  # fewer may come of a change of rate, or of a full ring
_SAMPLE = const(200)  # frames


class Baud:
    def __init__(self, node: "Node", boards: "list[int]") -> None:
        """`boards` are the addresses of the others."""
        self.node = node
        # The most, in the hundreds that a greeting counts, and the rate that it wants.
        self.limit = self.baud = node.about["installed"]["baud"] // 100 * 100
        self.silence = dict.fromkeys(boards, 0)
        self.before: dict[
            int, tuple[int, int]
        ] = {}  # by address: damaged and sound frames, as a sample began
        self.beats = 0  # at this rate
        self.beat_at = self.leased_at = time.ticks_add(time.ticks_ms(), -2 * LEASE_MS)

    def hear(self, source: int, damaged: int, sound: int) -> None:
        """A board's counts of the frames that it has received."""
        if source in self.silence:
            self.silence[source] = 0
        if self.node.link.baud == IDLE_BAUD:
            return
        before = self.before.setdefault(source, (damaged, sound))
        bad, good = damaged - before[0], sound - before[1]
        if bad >= _DAMAGED and 9 * bad > good:
            self.lower()
        elif not 0 <= bad + good < _SAMPLE:
            self.before[source] = damaged, sound

    def lower(self) -> None:
        self.baud = max(baud for baud in BAUDS if baud < self.baud or baud == IDLE_BAUD)
        self.use(IDLE_BAUD)

    def use(self, baud: int) -> None:
        link = self.node.link
        is_new = baud != link.baud
        if baud != IDLE_BAUD:
            self.leased_at = time.ticks_ms()
        if is_new or baud != IDLE_BAUD:
            greeting = messages.pack(messages.DISCOVER, 0, 0, stage=baud // 100)
            link.greeted(frames.build(frames.CAST, 0, frames.EVERYONE, greeting), True)
        if is_new:
            self.before.clear()
            self.beats = 0
            time.sleep_ms(_SWITCH_MS * (len(self.silence) + 1))

    def poll(self) -> None:
        """Before each turn of a plan. The owner's program may have kept the lead away for any time."""
        if not 0 <= time.ticks_diff(time.ticks_ms(), self.beat_at) < messages.HEARTBEAT_MS:
            self.beat_at = time.ticks_ms()
            self.tend()

    def tend(self) -> None:
        link = self.node.link
        for address in self.silence:
            self.silence[address] += 1
        is_missing = max(self.silence.values()) > _SILENT
        since = time.ticks_diff(self.beat_at, self.leased_at)
        has_lapsed = not 0 <= since < LEASE_MS + _DOUBT_MS
        self.beats += 1
        if has_lapsed:
            link.set_baud(IDLE_BAUD)
        if link.baud == IDLE_BAUD:
            if has_lapsed and not is_missing:
                self.use(self.baud)
        elif is_missing and self.beats <= _SILENT + 2:
            self.lower()
        else:
            self.use(IDLE_BAUD if is_missing or since > LEASE_MS - _DOUBT_MS else self.baud)
            self.hear(self.node.address, link.damaged, link.traffic[2])

    def reset(self, has_restarted: bool) -> None:
        """Before a new plan, since a board that loads is slow to hear a greeting."""
        self.use(IDLE_BAUD)
        if has_restarted:  # so its silence said nothing of the wires
            self.baud = self.limit
