"""Starts the radio, and chooses its transmit power.

At full power, a weak supply browns out and a poor antenna is not heard.
The host sets a limit, which stays. The board goes below it on its own evidence, which may mislead: a plug
pulled at the wrong moment looks like a brown-out. So that lasts for some boots, and then it tries again.
"""

import json
import os
import time
from binascii import unhexlify

import espnow
import network

from flock.links.cipher import OVERHEAD, passes_check
from flockcore import const, frames

if False:
    from typing import Any

    from flock.node import Node

_PATH = const("/espflock/power.json")
_VERSION = const(1)
_LEVELS = const((20, 15, 11, 8.5, 5))  # dBm
_BOOTS_LOWERED = const(16)
_TURN_MS = const(150)
_TURNS = const(16)  # bounds the wait, during which the console is not read
_RING_BYTES = const(3000)  # a stranger's largest packet, and most of a window of ours
_C3_RING_BYTES = const(2110)  # either of those, since its heap is so small
_LONG_RING_BYTES = const(14_000)  # the windows of two neighbours
_BEFORE_WIFI_6 = const(7)  # 802.11b, g and n; with ax, a C6 cannot set its rate
_TRIES = const(8)
_MAX_MISSES = const(2)


def read() -> "dict[str, Any]":
    """`cause` says why `power` is below the top, and `boots` is the boot that set it."""
    top = _LEVELS[0]
    state = {"version": _VERSION, "power": top, "limit": top, "cause": None, "boots": 0, "start": False}
    try:
        with open(_PATH) as file:
            stored = json.load(file)
        if stored["version"] == _VERSION:
            state.update(stored)  # so that equal states are written alike
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return state


def write(state: "dict[str, Any]") -> None:
    with open(_PATH, "w") as file:  # littlefs keeps the old contents until the close
        json.dump(state, file)


def update(about: "dict[str, Any]", state: "dict[str, Any]", power: float, cause: "str | None") -> None:
    about["power"] = state["power"] = power
    about["cause"] = state["cause"] = cause
    state["boots"] = about["boots"]
    write(state)


def lower(power: float) -> "list[float]":
    return [level for level in _LEVELS if level < power]


def switch_on(channel: int, power: float, roomy: bool) -> "tuple[Any, Any]":
    """Gives the station, and ESP-NOW's driver."""
    if not passes_check:
        raise RuntimeError("the cipher gave a wrong answer")
    # Wi-Fi keeps its state through a soft reset.
    network.WLAN(network.AP_IF).active(False)
    station = network.WLAN(network.STA_IF)
    station.active(False)
    station.active(True)
    station.config(protocol=_BEFORE_WIFI_6)
    station.config(txpower=power)
    station.config(channel=channel)
    station.config(pm=station.PM_NONE)
    driver = espnow.ESPNow()
    driver.active(False)
    is_c3 = "C3" in os.uname().machine
    driver.config(rxbuf=_LONG_RING_BYTES if roomy else _C3_RING_BYTES if is_c3 else _RING_BYTES)
    driver.active(True)
    return station, driver


def start(about: "dict[str, Any]", settings: "dict[str, Any]", kind: "Any", roomy: bool) -> "Any":
    """Gives a radio of that kind, with long frames if the board is `roomy` and its driver has them.

    A chip reports a brown-out as a power-on. The evidence is a mark that the last start left on flash.
    """
    roomy = roomy and espnow.MAX_DATA_LEN >= frames.LONG_FRAME + OVERHEAD
    state = read()
    wait = settings["turn"] % _TURNS * _TURN_MS
    if state["start"] and about["reset"] == "power-on":
        about["reset"] = "brown-out"
        state["start"] = False
        levels = lower(state["power"])
        update(about, state, levels[0] if levels else state["power"], "brown-out")
        if not levels:
            about["link_cause"] = "brown-out"
            raise OSError("brown-out")  # with its radio off, the board can at least say so
        wait += 2 * os.urandom(1)[0]  # another board may have the same turn
    elif state["power"] < state["limit"] and about["boots"] - state["boots"] >= _BOOTS_LOWERED:
        update(about, state, state["limit"], "limit" if state["limit"] < _LEVELS[0] else None)
    about["power"], about["cause"] = state["power"], state["cause"]
    time.sleep_ms(wait)
    state["start"] = True
    try:
        write(state)
        station, driver = switch_on(settings["channel"], state["power"], roomy)
        radio = kind(station, driver, unhexlify(settings["key"]), settings["channel"], roomy)
        # Full frames at the slowest rate draw the most. They are for no other board.
        address = frames.address_of(radio.cipher.mac)
        frame = frames.build(frames.CAST, address, address, bytes(frames.MAX_FRAME - frames.HEADER))
        for _ in range(_TRIES):
            radio.send(frame, True)
    finally:  # an error or a Ctrl-C is no brown-out
        state["start"] = False
        write(state)
    return radio


def limit(node: "Node", power: "float | None") -> float:
    """Without `power`: one level down, after a brown-out that only the host saw."""
    cause = "limit" if power else "brown-out"
    power = power or (lower(node.about["power"]) or _LEVELS[-1:])[0]
    node.link.station.config(txpower=power)
    node.link.heard = False
    state = read()
    state["limit"] = power
    update(node.about, state, power, cause if power < _LEVELS[0] else None)
    return power


def search(node: "Node") -> None:
    """Settles on the highest power at which a neighbour's radio acknowledges, if there is one."""
    radio, power = node.link, node.about["power"]
    peers = radio.neighbours()
    frame = frames.build(frames.CAST, node.address, peers[os.urandom(1)[0] % len(peers)])

    def heard(level: float) -> bool:
        radio.station.config(txpower=level)
        misses = 0
        for _ in range(_TRIES):
            misses += not radio.send(frame, True)
            if misses > _MAX_MISSES:
                return False
        return True

    for level in [power] + lower(power):
        if heard(level):
            # The neighbour may only have been away for a moment.
            if level < power and not heard(power):
                update(node.about, read(), level, "unheard")
            radio.station.config(txpower=node.about["power"])
            radio.heard = True
            return
    radio.macs.clear()  # so the next search waits for a neighbour that is still there
