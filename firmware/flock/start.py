"""Start-up. Its order matters: kernels need executable RAM before Wi-Fi takes it, and Wi-Fi needs
its heap before the weights take it."""

import json
import os
import sys

import esp
import machine
import network
from flashbdev import bdev

from flock import borrow, densely
from flock.calls import CALLS
from flock.links.console import Console
from flock.memory import PSRAM_BYTES, free_bytes, without_wifi
from flock.node import Node
from flockcore import const
from flockcore.frames import address_of

if False:
    from typing import Any

_SETTINGS = const("/espflock/settings.json")
_BOOTS = const("/espflock/boots")
_DEPLOYED = const("/espflock/model/model.json")
_IN_EVERY_PLAN = const(
    ("storage", "loading", "stages.limits", "stages.linker", "stages.loader", "stages.finishing")
)
_RESETS = const(("unknown", "power-on", "hard", "watchdog", "deep sleep", "soft"))  # by machine.reset_cause()


def count_boot() -> int:
    try:
        with open(_BOOTS) as file:
            boots = int(file.read()) + 1
    except (OSError, ValueError):
        boots = 1
    with open(_BOOTS + ".new", "w") as file:
        file.write(str(boots))
    os.rename(_BOOTS + ".new", _BOOTS)
    return boots


def start_link(about: "dict[str, Any]", settings: "dict[str, Any]", mac: bytes, roomy: bool = False) -> "Any":
    """Only a `roomy` board pays for long frames."""
    if settings["installed"]["link"] == "uart":
        from flock.links.wires import Wires

        return Wires(address_of(mac), settings["uarts"], roomy)
    from flock.links.radio import Radio

    return borrow("flock.power").start(about, settings, Radio, roomy)


def introduce() -> "tuple[dict[str, Any], dict[str, Any]]":
    """The settings, and what the board tells the host of itself."""
    with open(_SETTINGS) as file:
        settings = json.load(file)
    about = {
        "architecture": sys.implementation._mpy >> 10 & 15,
        "micropython": os.uname().release,
        "installed": settings["installed"],
        "boots": count_boot(),
        "reset": _RESETS[machine.reset_cause()],
        "link_error": None,
    }
    return settings, about


def own_mac() -> bytes:
    # A C6's unique_id is the start of a longer address, and many share it. A P4's board may name a C6 too.
    if "C6" in os.uname().machine.split()[-1]:
        return bytes(network.WLAN(network.STA_IF).config("mac"))
    return machine.unique_id()


def deployment() -> "dict[str, Any]":
    try:
        with open(_DEPLOYED) as file:
            about: dict[str, Any] = json.load(file)
    except OSError:
        return {}
    # The first release lacked this record.
    about.setdefault("deployed", {"model": about["sha256"], "kind": about.get("kind")})
    return about


def prepare(kind: "Any" = Node, is_alone: bool = False) -> "Any":
    """Gives a node of that kind."""
    deployed = deployment()
    esp.osdebug(None)
    try:
        machine.freq(240_000_000)
    except ValueError:
        pass  # the RISC-V chips already run at their top speed
    settings, about = introduce()
    if deployed:
        about["deployed"] = deployed["deployed"]
    about["filesystem"] = bdev.info()[3]  # os.statvfs would follow every file's blocks
    about.update(borrow("flock.tier").choose())
    link, roomy = None, free_bytes() > PSRAM_BYTES
    mac = machine.unique_id()
    try:
        mac = own_mac()
        link = None if is_alone else start_link(about, settings, mac, roomy)
    except (OSError, RuntimeError, MemoryError) as error:
        about["link_error"] = repr(error)  # the board still answers on its console, and says why
    if link and roomy:
        about["longest"] = link.longest
    node = kind(about, mac, Console(), link, CALLS, roomy)
    # A lead without the radio leaves the rest to its owner's own Wi-Fi, unless its plan needs it.
    if kind is Node or "power" in about or deployed.get("claim"):
        from flock.pinning import claim

        if settings["installed"]["link"] == "uart" and (kind is Node or "takes_reserve" in deployed):
            without_wifi()
        claim(node)
    # A module's names stay in the heap for good, so the capacity must count them.
    for name in _IN_EVERY_PLAN:
        node.release()
        densely(__import__, "flock." + name)
    node.release()
    return node
