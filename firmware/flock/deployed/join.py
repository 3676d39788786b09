"""Sets up a deployed classifier's links, for `flock.rounds`."""

import gc
import json
from binascii import unhexlify

from flock import borrow
from flock.deployed import KERNELS
from flock.deployed.node import RoundsNode
from flockcore import const
from flockcore.adapters import RANK

if False:
    from typing import Any

_FULL_DBM = const(20)


def join(model: "Any") -> "tuple[Any, Any]":
    """A node, and the `Guest` that starts its radio at the first poll. A board on wires has no such guest."""
    start = borrow("flock.start")
    settings, about = start.introduce()
    rank = model._blobs[0][RANK]
    about.update(KERNELS, capacity=0, deployed=dict(start.deployment()["deployed"], rank=rank, rows=[]))
    mac = start.own_mac()
    if settings["installed"]["link"] == "uart":
        return RoundsNode(model, about, mac, start.start_link(about, settings, mac)), None
    from flock.links.guest import Guest

    node, key, home = RoundsNode(model, about, mac, None), unhexlify(settings["key"]), settings["channel"]
    return node, Guest(node, lambda: _start_radio(key, home))


def _power() -> float:
    """As flock.power last chose it. That module's names would stay in the heap."""
    try:
        with open("/espflock/power.json") as file:
            return float(json.load(file)["power"])
    except (OSError, ValueError, KeyError):
        return _FULL_DBM


def _start_radio(key: bytes, home: int) -> "Any":
    """Leaves Wi-Fi as it is, if the owner uses it."""
    import espnow
    import network

    from flock.links.cipher import passes_check
    from flock.links.guest import RING_BYTES, GuestRadio, is_owned, ring

    station, driver = network.WLAN(network.STA_IF), espnow.ESPNow()
    if driver.active():
        raise OSError("main.py uses ESP-NOW itself")
    if not passes_check:
        raise RuntimeError("the cipher gave a wrong answer")
    if not station.active():
        station.active(True)  # ESP-NOW sends from this interface
    if not is_owned(station):
        station.config(txpower=_power(), channel=home)
        station.config(pm=station.PM_NONE)
    driver.config(rxbuf=RING_BYTES)
    ring.clear()
    gc.collect()
    driver.active(True)
    return GuestRadio(station, driver, key, home)
