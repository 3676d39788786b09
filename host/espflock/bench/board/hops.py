"""Runs on a bare interpreter. Real nodes pass a message to and fro, over stand-ins for the drivers.

The stand-ins allocate only what the real drivers do, which is nothing.
"""

import gc
import os
import sys

from cryptolib import aes
from micropython import RingIO

if False:
    from typing import Any

SETTLING = 40  # hops, in which the connections open and their buffers are made
_PIECE = 2048  # of weights
_PACKETS = 1471


class Chip:
    """Stands in for `time`, `machine`, `espnow` and the console. No heartbeat falls due."""

    IN = PULL_UP = 0
    MAX_DATA_LEN = _PACKETS - 1
    RATE_24M = 9
    # Functions in C, as on a chip. These give 0 and None.
    ticks_ms = ticks_us = RingIO(1).any
    ticks_diff = {0: 0}.get
    receive = [0].reverse

    def __init__(self, *arguments: "Any", **options: "Any") -> None:
        pass


class Uart:
    ends: "list[tuple[Any, Any]]" = []  # for the next that are made

    def __init__(self, *arguments: "Any", **options: "Any") -> None:
        incoming, outgoing = Uart.ends.pop(0)
        self.any, self.read, self.readinto = incoming.any, incoming.read, incoming.readinto
        self.write = outgoing.write


Chip.Pin, Chip.UART = Chip, Uart  # type: ignore[attr-defined]
sys.modules.update(time=Chip, machine=Chip, espnow=Chip, esp32=Chip)  # type: ignore[call-overload]

from flock.links.radio import Radio  # noqa: E402
from flock.links.wires import Wires  # noqa: E402
from flock.node import Node  # noqa: E402
from flockcore.frames import address_of, build  # noqa: E402
from flockcore.messages import pack  # noqa: E402

_ACTIVATION = _CAST = 8
_EVERYONE = 0xFFFFFF


class Air:
    """ESP-NOW's driver, and the station."""

    packets: "dict[int, bytearray]" = {}

    def __init__(self, own: bytes, other: bytes, incoming: "Any", outgoing: "Any") -> None:
        self.own, self.other, self.incoming, self.outgoing = own, other, incoming, outgoing
        self._data = [None, bytearray(_PACKETS - 1)]
        self.size = bytearray(2)
        self.any = incoming.any

    def config(self, name: str = "", rate: int = 0) -> bytes:
        return self.own

    def add_peer(self, mac: bytes) -> None:
        pass

    def stats(self) -> "tuple[int, ...]":
        return (0, 0, 0, 0, 0)

    def send(self, mac: bytes, packet: "Any", wait: bool) -> None:
        self.size[0], self.size[1] = len(packet) & 255, len(packet) >> 8
        self.outgoing.write(self.size)
        self.outgoing.write(packet)

    def recvinto(self, into: "list[Any]", timeout: int) -> "Any":
        self.incoming.readinto(self.size)
        size = self.size[0] | self.size[1] << 8
        if size not in self.packets:
            self.packets[size] = bytearray(size)
        into[0], into[1] = self.other, self.packets[size]
        return self.incoming.readinto(into[1])


class Echo:
    """A worker that sends each message on to `peer`."""

    hops = 0

    def __init__(self, node: Node, peer: int, size: int) -> None:
        self.endpoint, self.peer, self.size = node.endpoint, peer, size
        self.message = memoryview(bytearray(pack(_ACTIVATION, 0, 0, bytes(2 * size))))
        self.inbox: list[bytearray] = []

    def work(self) -> bool:
        if not self.inbox:
            return False
        self.endpoint.recycle(self.inbox.pop())
        if self.size:
            self.endpoint.send(self.peer, self.message, self.size)
        Echo.hops += 1
        return True


def line_of(link: str, boards: int, size: int, roomy: bool) -> "list[Node]":
    """The boards at the two ends have workers. On wires, any between them relay."""
    macs = [b"board%d" % number for number in range(boards)]
    up, down = ([RingIO(2048) for _ in macs[1:]] for _ in range(2))
    nodes = []
    for number, mac in enumerate(macs):
        ends = [(up[number - 1], down[number - 1])] if number else []
        ends += [(down[number], up[number])] if number < len(up) else []
        own: Any
        if link == "radio":
            air = Air(mac, macs[1 - number], *ends[0])
            own = Radio(air, air, bytes(16), 0, roomy)
            own.set_busy(True)
        else:
            Uart.ends = ends
            own = Wires(address_of(mac), [[1, 4, 5]] * len(ends), roomy)
            own.is_fast = True
        nodes.append(Node({}, mac, Chip, own, {}))  # type: ignore[arg-type]
    for node, other in ((nodes[0], nodes[-1]), (nodes[-1], nodes[0])):
        node.shard = Echo(node, other.address, size)
    for node in nodes:  # so that each learns the way to the others
        node.transmit(build(_CAST, node.address, _EVERYONE, bytes(8)))
    for node in nodes + nodes:
        node.turn()
    nodes[0].shard.inbox.append(bytearray(size))
    return nodes


def pass_on(nodes: "list[Node]", hops: int) -> None:
    Echo.hops = turns = 0
    while Echo.hops < hops:
        nodes[turns % len(nodes)].turn()
        turns += 1
        if turns > 20 * hops:
            raise RuntimeError("the message was lost")


def count(link: str, size: int, roomy: bool, free: int, hops: int) -> None:
    """Callgrind closes a count at each `mkdir`. Weights fill the heap until so many bytes are `free`."""
    nodes = line_of(link, 2, size, roomy)
    gc.collect()
    weights = [bytearray(_PIECE) for _ in range((gc.mem_free() - free) // _PIECE)]
    pass_on(nodes, SETTLING)
    os.mkdir("1")
    pass_on(nodes, hops)
    os.mkdir("2")
    for node in nodes:
        node.shard.size = 0
    for name, turns in (("3", SETTLING), ("4", hops)):
        for turn in range(turns):
            nodes[turn % len(nodes)].turn()
        os.mkdir(name)
    weights.clear()
    ecb, cbc, blocks = aes(bytes(16), 1), aes(bytes(16), 2, bytes(16)), bytearray(16 * hops)
    os.mkdir("5")
    ecb.encrypt(blocks, blocks)
    cbc.encrypt(blocks, blocks)
    os.mkdir("6")
