"""A board: the firmware's Node, with a clock, memory and a power switch."""

from espflock.devices.console import Arrival
from espflock.devices.firmware import firmware_id
from flockcore import delivery, frames, messages
from tests.simulation.chains import Chunk, Stage
from tests.simulation.firmware import TICKS, Reset, Rest
from tests.simulation.flash import Flash, PowerCut
from tests.simulation.links import Cable, Radio, Uart
from tests.simulation.slots import SLOT

_BOOT_MS = 400


class Board:
    def __init__(self, world, number, outfit):
        self.world = world
        self.mac = bytes([2, 0, 0, 0, 0, number + 1])
        self.address = frames.address_of(self.mac)
        self.claimed_slots = self.slots = outfit.slots
        self.roomy = outfit.roomy
        self.native = outfit.native
        self.flash = Flash(lambda moment: world.reach(moment, self))
        self.cable = Cable(self, f"port{number}" if outfit.on_port else None)
        self.uarts = [Uart(self), Uart(self)]
        self.node = None  # while it runs
        self.boots = 0
        self.clock = 0  # ahead of the world's while it computes
        self.epoch = 0  # of its ticks
        self._alarm = None
        # What faults change. Counts let them overlap.
        self.unpowered = int(outfit.late)
        self.deaf = self.slow = 0
        self.side = 0  # of partitions, a bit for each
        self.errors = []  # for the next computations to raise
        self.broken = False

    def boot(self):
        if self.node or self.unpowered:
            return
        world, schedule = self.world, self.world.schedule
        self.boots += 1
        self.clock = world.now
        self.epoch = -world.now - world.random.randrange(8000)  # its ticks soon wrap
        link = "uart" if schedule.wired else "espnow"
        about = {
            "architecture": 2,
            "micropython": "1.29.0",
            "installed": {
                "firmware": firmware_id(),
                "profile": "esp32-s3",
                "link": link,
                "network": link,
                "baud": 115_200,
            },
            "boots": self.boots,
            "reset": "power-on",
            "failed_kernels": [],
            "link_error": None,
            "capacity": self.claimed_slots * SLOT + SLOT // 2,
        }
        world.firmware.board = self
        uarts = [[0, 0, 0], [1, 0, 0]]
        link = world.firmware.Wires(self.address, uarts, self.roomy) if schedule.wired else Radio(self)
        self.node = world.firmware.Node(about, self.mac, self.cable, link, world.firmware.CALLS)
        if console := self.cable.console:
            console.deliver(Arrival(console, text="rst:0x1 (POWERON)"))
        self.wake()

    def halt(self):
        self.node = self._alarm = None
        self.cable.inbox.clear()
        self.cable.check()

    def power(self, on):
        self.unpowered += -1 if on else 1
        if on:
            self.world.at(self.world.now + _BOOT_MS, self.boot)
        else:
            self.halt()

    def begin_turn(self):
        if self.clock > self.world.now:
            raise Rest

    def wake(self):
        world = self.world
        if self.clock > world.now:
            return
        self.clock = world.now
        world.firmware.board = self
        try:
            self.node.run()
        except Rest:
            due = self.clock if self.clock > world.now else world.now + max(self._idle_ms(), 1)
            if self._alarm is None or due < self._alarm or self._alarm <= world.now:
                self._alarm = due
                world.at(due, self._ring, due)
        except PowerCut:
            self.halt()
        except Reset:
            self.halt()
            world.at(world.now + _BOOT_MS, self.boot)

    def _ring(self, due):
        if due == self._alarm:
            self._alarm = None
            if self.clock > due:
                self._alarm = self.clock
                self.world.at(self.clock, self._ring, self.clock)
            else:
                self.wake()

    def _idle_ms(self):
        ticks = self.clock + self.epoch
        return idle_ms(self.node.endpoint, ticks, messages.HEARTBEAT_MS - (ticks - self.node.beat_at) % TICKS)

    def free_bytes(self):
        held = len(self.node.shard.stages) if self.node.shard else 0
        return (self.slots - held) * SLOT + SLOT // 2

    def load(self, files, context, chunk, streams, training, pause, roomy, held, keeps, *_):
        self.world.reach("load", self)
        if len(files) > self.slots:
            raise MemoryError("memory allocation failed")
        read = self.flash.read
        shared = Chunk(chunk, context * keeps)
        stages = [
            Stage(read(file), adapter and read(adapter), shared, self._compute) for file, adapter in files
        ]
        shared.lay_out(stages)
        return stages

    def _compute(self):
        self.world.reach("work", self)
        self.clock += 900 if self.slow else self.world.schedule.stage_ms
        if self.errors or self.broken:
            raise self.errors.pop() if self.errors else ZeroDivisionError("divide by zero")


def idle_ms(endpoint, ticks, longest):
    """Until the endpoint has something to send by itself."""
    for sender in endpoint.senders.values():
        if sender.count:
            longest = min(longest, sender.timeout + 1 - (ticks - sender.waiting_since) % TICKS)
    for receiver in endpoint.receivers.values():
        if receiver.owed:
            longest = min(longest, delivery.ACK_DELAY_MS - (ticks - receiver.owed_since) % TICKS)
    return longest
