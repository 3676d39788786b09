"""The heap that passing on one vector leaves to the collector, on the 32-bit interpreter. `-s` prints it."""

import pytest

from flockcore.messages import ACTIVATION
from tests.micropython import run_with_firmware

VECTOR_BYTES = 2 * 64 + 2  # that of stories260K
BOUNDS = {"radio": 1500, "wires": 1300}

# Two real nodes pass a vector to and fro. The drivers' stand-ins allocate only what the real ones do.
SCRIPT = """
import gc, sys
from micropython import RingIO

class time:
    ticks_ms = ticks_us = lambda: 0  # so no heartbeat falls due
    ticks_diff = lambda a, b: a - b

class machine:
    UART = lambda *arguments, **options: None
    class Pin:
        IN = PULL_UP = 0
        __init__ = lambda *arguments: None

sys.modules.update(time=time, machine=machine, espnow=object, esp32=object)
from flock.links.radio import Radio
from flock.links.wires import Wires
from flock.node import Node
from flock.modes.pipeline import PipelineWorker
from flockcore import frames
from flockcore.messages import pack

class Idle:
    number = 0
    def receive(self): pass
    def forward(self, chunk, step): passed[0] += 1

class Uart:
    def __init__(self, incoming, outgoing):
        self.any, self.read, self.write = incoming.any, incoming.read, outgoing.write

class Air:
    def __init__(self, own, other, incoming, outgoing):
        self.own, self.other, self.incoming, self.outgoing = own, other, incoming, outgoing
        self._data = [None, bytearray(1470)]
        self.packets = [bytearray(size) for size in range(251)]
        self.size = bytearray(1)
    def config(self, name): return self.own
    def add_peer(self, mac): pass
    def stats(self): return (0, 0, 0, 0, len(self.size))
    def send(self, mac, packet, wait):
        self.size[0] = len(packet)
        self.outgoing.write(self.size)
        self.outgoing.write(packet)
    def any(self): return self.incoming.any()
    def recvinto(self, into, timeout):
        if not self.incoming.readinto(self.size):
            return 0
        into[0], into[1] = self.other, self.packets[self.size[0]]
        return self.incoming.readinto(into[1])

def radio(own, other, incoming, outgoing):
    air = Air(own, other, incoming, outgoing)
    return Radio(air, air, bytes(16))

def wires(own, other, incoming, outgoing):
    link = Wires(frames.address_of(own), [[1, 4, 5]])
    link.uarts[0] = Uart(incoming, outgoing)
    return link

def garbage(link, vector_bytes, settling=32, measured=320):
    macs, rings = (b"board1", b"board2"), (RingIO(4096), RingIO(4096))
    owners = [frames.address_of(macs[stage & 1]) for stage in range(settling + measured + 8)]
    nodes, plan = [], dict(owners=owners, chunk=1, in_flight=1, streams=1)
    Idle.in_bytes = Idle.out_bytes = vector_bytes
    for side in (0, 1):
        own = link(macs[side], macs[1 - side], rings[side], rings[1 - side])
        node = Node({}, macs[side], Idle(), own, {})
        Idle.scratch, Idle.tokens = Idle, [Idle()]
        stages = {stage: Idle() for stage in range(2 + side, len(owners), 2)}
        node.shard = PipelineWorker(node, stages, plan)
        nodes.append(node)
    nodes[0].shard.inbox.append(pack(ACTIVATION, 0, 0, bytes(vector_bytes), 2))

    def run_until(count):
        for turn in range(10000):
            nodes[turn & 1].turn()
            if passed[0] == count:
                return gc.mem_alloc()
        raise RuntimeError("the vector was lost")

    gc.disable()
    before = run_until(settling)
    return (run_until(settling + measured) - before) // measured

passed = [0]
"""


@pytest.mark.parametrize("link", BOUNDS)
def test_passing_on_a_vector_makes_little_garbage(micropython32, tmp_path, link):
    """Receiving it, acknowledging it and sending it on."""
    garbage = int(
        run_with_firmware(
            micropython32, tmp_path, f"{ACTIVATION = }{SCRIPT}print(garbage({link}, {VECTOR_BYTES}))"
        )
    )
    print(f"\n{link}: {garbage} bytes of garbage for a vector of {VECTOR_BYTES}")
    assert VECTOR_BYTES < garbage <= BOUNDS[link]
