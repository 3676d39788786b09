"""Sets up a deployed classifier, and its part in rounds. It is borrowed: an ESP32-C3 has no heap to spare."""

import gc
import json
import struct
import time
from array import array
from binascii import crc32, unhexlify

from flock import borrow, learned, stages
from flock.learner import Learner, Network
from flockcore import const

if False:
    from typing import Any

_FOLDER = const("/espflock/model/")
_VERSION = const(1)
_STATE_BYTES = const(12)
_STATE_MAGIC = const(b"FLT\x01")
_FULL_DBM = const(20)


def load(model: "Any", about: "Any") -> None:
    """Fills in a `flock.sensor.Model`."""
    if about["version"] != _VERSION or about["kind"] != "classifier":
        raise ValueError("this is another kind of model; run `espflock deploy MODEL`")
    model.labels, model.sha256 = about["labels"], about["sha256"]
    model._inputs = len(about.pop("inputs"))
    model._scaling, model._recipe = about["scaling"], about["recipe"]
    model._features, model._missed = [], [0, 0]
    if about["window"]:  # first, since their rings are the longest objects
        from flock.features import Features

        model._features = [Features(about["window"]), Features(about["window"])]
    model._starts = [each[1] for each in about["stages"]]
    files = [(_FOLDER + each[0], _FOLDER + each[1]) for each in about["stages"]]
    model._network = network = Network(stages.load(files, 1, 1, 1, True))
    borrow("flockcore.formats")  # which only the loader needed
    if not learned.shared:
        learned.shared = learned.Store(about["learned"], network.classes, network.features, about["room"])
    model._store = learned.shared
    model._learner = Learner(network, model._store, about["stand_ins"] and _FOLDER + about["stand_ins"])
    model._path = about["learned"] + "/adapter"
    model._single = array("f", (0,))
    model._blobs = [stage.blobs[0] for stage in network.stages]
    model._spare = [bytearray(blob) for blob in model._blobs]
    restore(model)


def restore(model: "Any") -> None:
    """Reads what has been learned, as the flash has it now."""
    borrow("flock.history").finish()
    store = model._store
    store.close()
    for label in range(len(store.counts)):
        header, size = _beginning(store.path(label), learned.HEADER)
        size = size and size - learned.HEADER
        if size < 0 or size % store.size or (header and header[:4] != learned.ROWS_MAGIC):
            raise ValueError("damaged rows; delete " + store.path(label))
        store.given[label] = int.from_bytes(header[4:], "little")
        store.counts[label] = size // store.size
    model._tuning = None
    header = _beginning(model._path, _STATE_BYTES)[0]
    if header.startswith(_STATE_MAGIC) and _is_sound(model):
        model._read(model._blobs, 0)
        model._tuned = struct.unpack_from("<i", header, 8)[0]
        model._seen = store.changes
    else:  # a new deployment, or a file that has gone bad
        _read_start(model)
        model._write(0, model._spare)


def _beginning(path: str, count: int) -> "tuple[bytes, int]":
    """And the file's size. A missing file is empty."""
    try:
        with open(path, "rb") as file:
            return file.read(count), file.seek(0, 2)
    except OSError as error:
        if error.args[0] != 2:  # ENOENT
            raise
    return b"", 0


def _is_sound(model: "Any") -> bool:
    """All that ends in its own CRC-32 has this one."""
    with open(model._path, "rb") as file:
        file.seek(_STATE_BYTES)
        for own in model._blobs * 2:
            blob = file.read(len(own))
            if len(blob) != len(own) or own[:8] != blob[:8] or crc32(blob) != 0x2144DF1C:
                return False
    return True


def _read_start(model: "Any") -> None:
    for blob, path in zip(model._spare, model._starts):
        with open(_FOLDER + path, "rb") as file:
            file.readinto(blob)


def reset(model: "Any") -> None:
    _read_start(model)
    for stage, blob in zip(model._network.stages, model._spare):
        blob[8 + 2 * blob[6] * stage.dim : -4] = b"\0\x80" * (blob[6] * stage.inner)  # B, as zeros
    borrow("flock.history").reset(model._store, model._state(0, model._spare))


def join(model: "Any", kernels: "Any", calls: "Any") -> None:
    """Gives a `flock.rounds.Model` its node."""
    from flock.links.console import Console
    from flock.node import Node

    start = borrow("flock.start")
    settings, about = start.introduce()
    about.update(kernels)
    about["capacity"] = 0
    about["deployed"] = dict(start.deployment()["deployed"], rank=model._blobs[0][6], rows=[])
    model._node = node = Node(about, start.own_mac(), Console(), None)
    node.calls = calls(node)
    if settings["installed"]["link"] == "uart":
        node.link = start.start_link(about, settings, node.mac)
    else:
        from flock.links.guest import Guest

        model._guest = guest = Guest()
        guest.node, guest.beacon_at = node, time.ticks_ms()
        guest.settings = unhexlify(settings["key"]), settings["channel"]
    node.learner = model._learner
    node.learner.adopt, node.learner.interrupt = model._adopt, model._interrupt


def _power() -> float:
    """As flock.power last chose it. That module's names would stay in the heap."""
    try:
        with open("/espflock/power.json") as file:
            return float(json.load(file)["power"])
    except (OSError, ValueError, KeyError):
        return _FULL_DBM


def start_radio(node: "Any", key: bytes, home: int) -> None:
    """Leaves Wi-Fi as it is, if the owner uses it."""
    import espnow
    import network

    from flock.links.cipher import passes_check
    from flock.links.guest import RING_BYTES, GuestRadio, is_owned, ring

    try:
        station, driver = network.WLAN(network.STA_IF), espnow.ESPNow()
        if driver.active():
            raise OSError("main.py uses ESP-NOW itself")
        if not passes_check():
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
        node.link = GuestRadio(station, driver, key)
        node.link.home = home
    except (OSError, RuntimeError, MemoryError) as error:
        node.about["link_error"] = repr(error)
