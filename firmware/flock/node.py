"""The board's loop: move frames, answer the host, compute, send heartbeats.

A board serves one host at a time. Any call but `describe` gives that host the lease, and a greeting reserves
the board on the host's own port. Each greeting renews the lease there, and through that board's next
heartbeat on the others. A port is open to one program only, so a new host on it ends the last one's leases.
"""

import gc
import io
import json
import os
import struct
import sys
import time

import machine

from flock import borrow, densely, forget
from flock.memory import free_bytes, is_starved
from flockcore import const, frames, messages
from flockcore.delivery import Endpoint

if False:
    from typing import Any

    from flock.links.console import Console
    from flockcore.frames import Buffer

    Caller = tuple[int, int, int]  # the host's address, its plan, the call's ticket

_QUIET_AFTER_BEATS = const(10)  # without a host: a write that nobody reads blocks on native USB
_BEATS_A_COLLECTION = const(8)  # free memory means nothing without one, and it takes milliseconds
_SMALL = const(0x1FFFFFFF)  # a larger counter would be an object on the heap
_PAUSE_MS = const(100)  # of a long call, between turns
_FRAMES_A_TURN = const(16)  # so that a flood cannot stop the heartbeats


class Node:
    """`calls` is a table as in `flock.calls`. A `roomy` board has PSRAM, which its plans may fill."""

    if False:
        pin: object  # keeps an area of the heap

    def __init__(
        self,
        about: "dict[str, Any]",
        mac: bytes,
        console: "Console",
        link: "Any",
        calls: "dict[str, Any]",
        roomy: bool = False,
    ) -> None:
        self.about = about
        self.mac = mac
        self.address = frames.address_of(mac)
        self.console = console
        self.link = link  # to other boards; None if it would not start
        self.endpoint = Endpoint(self.address, self.transmit, os.urandom, link)
        self.calls = calls
        self.roomy = roomy
        self.modules = tuple(sys.modules)  # any that comes later leaves with its plan
        self.shard: Any = None  # the worker of a plan, as `flock.modes` describes it
        self.upload: Any = None  # the file that is arriving
        self.plan = 0
        self.caller: Caller = (0, 0, 0)  # of the latest call
        self.host = self.lease = 0  # the id of the host that it serves, and for how many more beats
        self.source = 0  # of that host's calls; 0 while the board is only reserved
        self.greeted = 0  # the id in the latest greeting, until a heartbeat has passed it on
        self.relaying = 0  # 1 for every broadcast; 2 for those of boards outside its plan
        self.host_beats = 0  # for which the console still counts as read
        self.beats = self.tokens = self.free = self.margin = 0
        self.beat_at = self.called_at = time.ticks_ms()
        self.in_call = False
        self.busy_us = self.busy_ms = self.load = 0

    def transmit(self, frame: "Buffer") -> None:
        if frames.field(frame, frames.DESTINATION) != self.address | frames.HOST:
            if self.link:
                self.link.send(frame)
        elif self.host_beats:
            self.console.send(frame)

    def measure(self) -> None:
        """It takes longer the more weights there are, so no heartbeat of a shard waits for it."""
        gc.collect()
        self.free = free_bytes() - self.margin

    def measure_capacity(self) -> None:
        """From two depths, since a pointer that start-up has left on the stack can keep a module alive."""
        self.measure()
        free = self.free
        densely(self.measure)
        self.about["capacity"] = max(free, self.free)

    def damaged(self) -> int:
        return self.console.damaged + (self.link.damaged if self.link else 0)

    def may_follow(self) -> bool:
        """Whether it may move to the channel of a fixed board."""
        return not self.shard or getattr(self.shard, "follows_beacons", False)

    def beat(self) -> bytearray:
        if not (self.beats % _BEATS_A_COLLECTION or self.shard or self.in_call):
            self.measure()
        self.beats += 1
        traffic = self.link.traffic if self.link else [0] * 4
        for way in range(4):
            traffic[way] &= _SMALL
        values = (self.mac, self.about["boots"], self.beats, self.load, max(self.free, 0), self.tokens)
        errors = (self.endpoint.resends, self.damaged())
        message = messages.pack(
            messages.HEARTBEAT,
            self.plan,
            self.lease,
            struct.pack(messages.HEARTBEAT_LAYOUT, *(values + errors + tuple(traffic))),
            self.greeted,
        )
        return frames.build(frames.CAST, self.address, frames.EVERYONE, message)

    def route(self, frame: "Buffer", from_host: bool) -> None:
        destination = frames.field(frame, frames.DESTINATION)
        if destination == self.address:
            if self.in_call and frames.type_of(frame) < frames.ACK:
                return  # it is sent again
            message = self.endpoint.receive(frame, time.ticks_ms())
            if not message:
                return
            if message[0] <= messages.CHUNK or message[0] == messages.BUSY:
                self.handle(frames.field(frame, frames.SOURCE), message)
            elif self.shard and messages.word(message, messages.PLAN) == self.plan:
                self.shard.inbox.append(message)
        elif destination != frames.EVERYONE:
            if from_host or destination == self.address | frames.HOST:
                self.transmit(frame)
        elif from_host:
            self.introduce(frame)
        elif len(frame) >= frames.HEADER + messages.BODY:
            if self.host and messages.word(frame, frames.HEADER + messages.STAGE) == self.host:
                self.lease = messages.LEASE_BEATS
            is_outside = messages.word(frame, frames.HEADER + messages.PLAN) != self.plan
            if self.host_beats and self.relaying and (self.relaying == 1 or is_outside):
                self.console.send(frame)  # which holds the board up for 10 ms, and with it the whole pipeline

    def introduce(self, frame: "Buffer") -> None:
        _, _, host, _, self.relaying = messages.header(frame[frames.HEADER :])
        self.greeted = host
        if host != self.host and self.source in (0, self.address | frames.HOST):
            self.host = self.lease = 0
        if host and not (host == self.host or self.lease or "deployed" in self.about):
            self.host, self.source = host, 0
        if host and host == self.host:
            self.lease = messages.LEASE_BEATS
        self.console.send(self.beat())
        if self.link:
            self.link.greeted(frame, self.relaying)

    def handle(self, source: int, message: bytearray) -> None:
        """A message of the kinds that pass between a host and a board."""
        kind, _, plan, host, position = messages.header(message)
        # Not after a restart; the call that ends the file then fails.
        if kind == messages.CHUNK and self.upload and source == self.source:
            self.upload.write(memoryview(message)[messages.BODY :])
            if position:
                self.upload.flush()
        if kind != messages.CALL:
            return
        if self.lease and host != self.host and source != self.source:
            self.answer((source, plan, position), messages.BUSY, self.about)
            return
        self.caller = (source, plan, position)
        self.called_at = time.ticks_ms()
        call = json.loads(bytes(message[messages.BODY :]))
        if call[0] != "describe":  # a call with the id 0 gives the lease back
            self.host, self.source, self.lease = host, source, host and messages.LEASE_BEATS
        self.call(*call)

    def call(self, name: str, *arguments: "Any") -> None:
        if self.shard and self.caller[1] == self.plan and name in self.shard.CALLS:
            getattr(self.shard, name)(*arguments)  # which answers when its work is done
            return
        function = self.calls.get(name)
        if not function:
            raise ValueError("no such call in this plan", name, self.caller[1])
        if isinstance(function, str):
            function = getattr(borrow(function), name)
        self.answer(self.caller, messages.REPLY, function(self, *arguments))

    def release(self) -> None:
        """Ends the plan, and frees its weights and its code."""
        shard = self.shard
        self.shard = None
        if shard:  # a pointer that its work has left on the stack would keep all of it in the heap
            shard.inbox.clear()
            try:
                for stage in getattr(shard, "stages", {}).values():
                    stage.empty()
                shard.empty()
            except MemoryError:  # which may be why it is released
                pass
            shard = stage = None
        self.plan = 0
        # No late frame of an older plan is then delivered, even one that came by another relay.
        self.endpoint.release(self.caller[0])
        for name in sorted(sys.modules, reverse=True):  # a package after its modules
            # Kernels stay, since only a reset frees their machine code.
            if (
                name not in self.modules
                and "kernels" not in name
                and name.split(".")[0] in ("flock", "flockcore")
            ):
                forget(name)
        if self.link:
            self.link.set_busy(False)
        gc.collect()

    def answer(self, caller: "Caller", kind: int, result: object, cause: int = 0) -> None:
        body = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.endpoint.send(caller[0], messages.pack(kind, caller[1], caller[2], body, cause))

    def turn(self) -> bool:
        """False if there was nothing to do."""
        frame = self.console.receive()
        if frame:
            self.host_beats = _QUIET_AFTER_BEATS
            self.route(frame, True)
        link, active = self.link, 1 if frame else 0
        while link and active < _FRAMES_A_TURN and (frame := link.receive()):
            active += 1
            self.route(frame, False)
        if self.shard:
            now = time.ticks_us()
            if self.shard.work():
                active = 1
                now = time.ticks_diff(time.ticks_us(), now)
                self.busy_us += now
        now = time.ticks_ms()
        self.endpoint.poll(now)
        if time.ticks_diff(now, self.beat_at) >= messages.HEARTBEAT_MS:
            self.keep_time(now)
        return active > 0

    def pause(self) -> None:
        """A long call lets heartbeats and other boards' frames go on."""
        if not 0 <= time.ticks_diff(time.ticks_ms(), self.called_at) < _PAUSE_MS:
            self.in_call = True
            try:
                self.turn()
            finally:
                self.in_call = False
                self.called_at = time.ticks_ms()

    def keep_time(self, now: int) -> None:
        elapsed_ms, self.beat_at = time.ticks_diff(now, self.beat_at), now
        busy_ms, self.busy_us = divmod(self.busy_us, 1000)
        self.busy_ms += busy_ms
        self.load = min(255 * busy_ms // elapsed_ms, 255)
        self.lease = max(self.lease - 1, 0)
        frame = self.beat()
        self.greeted = 0
        if self.link:
            self.link.tend(self)
            self.transmit(frame)
        if self.host_beats:
            self.host_beats -= 1
            self.console.send(frame)
        if self.shard and hasattr(self.link, "driver") and is_starved():
            for sender in self.endpoint.senders.values() if self.roomy else ():
                if sender.count:  # long frames to several boards may hold the whole reserve for a moment
                    return
            raise MemoryError("the shard leaves the radio too little")

    def fail(self, error: Exception) -> None:
        """An error ends the plan, and goes to the host."""
        self.release()
        text = io.BytesIO()
        sys.print_exception(error, text)
        sys.print_exception(error)
        if self.caller[0]:
            cause = messages.NO_MEMORY if isinstance(error, MemoryError) else 0
            self.answer(self.caller, messages.ERROR, text.getvalue(), cause)

    def run(self) -> None:
        """Only Ctrl-C ends it."""
        is_dense = False
        while True:
            # Between shards, what stays must lie together, or a small heap has no stretch for the weights.
            if is_dense != (not (self.shard or self.roomy)):
                is_dense = not is_dense
                gc.threshold(max(self.about["capacity"] // 6, 4096) if is_dense else -1)
                if getattr(self.shard, "collects_early", False):
                    gc.threshold(max(self.free // 4, 1024))
            try:
                if self.turn():
                    continue
            except Exception as error:
                self.fail(error)
                continue
            # A blocking wait would sleep out a whole 10 ms tick, and the radio does not end it early.
            machine.idle()
            # Only a restart frees an area that the heap took from Wi-Fi, once an object stays in it.
            is_idle = not self.shard and self.beats & 3 == 3
            if is_idle and self.free < 0 < self.about["capacity"] and is_starved():
                machine.reset()
