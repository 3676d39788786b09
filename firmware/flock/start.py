"""Start-up. Its order matters: kernels need executable RAM before Wi-Fi takes it, and Wi-Fi needs
its heap before the weights take it."""

import json
import os
import sys
from binascii import unhexlify

import esp
import machine
import network

import flock.kernels
import flock.stages.attention
import flock.stages.feedforward
import flock.stages.head  # noqa: F401
from flock import selftest
from flock.links import cipher
from flock.links.console import Console
from flock.node import Node

if False:
    from typing import Any

_SETTINGS = "/espflock/settings.json"
_BOOTS = "/espflock/boots"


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


def start_link(settings: "dict[str, Any]") -> "Any":
    from flock.links.radio import Radio

    return Radio(unhexlify(settings["key"]), settings["channel"])


def prepare() -> Node:
    esp.osdebug(None)
    try:
        machine.freq(240_000_000)
    except ValueError:
        pass  # the RISC-V chips already run at their top speed
    with open(_SETTINGS) as file:
        settings = json.load(file)
    about = {
        "architecture": sys.implementation._mpy >> 10 & 15,
        "micropython": os.uname().release,
        "installed": settings["installed"],
        "boots": count_boot(),
        "failed_kernels": selftest.failures() + ([] if cipher.passes_check() else ["cipher"]),
        "link_error": None,
    }
    link = None
    mac = machine.unique_id()  # a last resort: many C6 chips share theirs
    try:
        mac = network.WLAN(network.STA_IF).config("mac")
        link = start_link(settings)
    except (OSError, RuntimeError, MemoryError) as error:
        about["link_error"] = repr(error)  # the board still answers on its console, and says why
    return Node(about, mac, Console(), link)
