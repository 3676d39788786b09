"""This PC's cluster: its key, the link last chosen, and the order in which its boards joined."""

import dataclasses
import json
import os
import re
import secrets
import threading

from espflock import defaults
from espflock.devices.private import make_private_dir, private_dir, read_record, write_record
from espflock.devices.settings import Network
from espflock.errors import UserError

CHANNELS = range(1, 12)  # the stock images allow only those that are legal everywhere
_VERSION = 1
_LOCK = threading.Lock()


def cluster_key() -> bytes:
    """Made on first use, and never written again."""
    path = make_private_dir() / "key.json"
    cure = "Put it back from a backup, or delete it and flash all boards again."
    if not path.exists():
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump({"version": _VERSION, "key": secrets.token_hex(16)}, file)
    key = read_record(path, _VERSION, {"key": ""}, cure)["key"]
    if not re.fullmatch("[0-9a-f]{32}", key):
        raise UserError(f"{path} is damaged. {cure}")
    return bytes.fromhex(key)


@dataclasses.dataclass
class _Choices:
    channel: int = Network.channel
    link: str = Network.link
    baud: int = Network.baud
    macs: list[str] = dataclasses.field(default_factory=list)


def _load() -> _Choices:
    cure = "Delete it, and flash all boards again."
    return _Choices(**read_record(private_dir() / "cluster.json", _VERSION, vars(_Choices()), cure))


def choose_network(channel: int | None, link: str | None, baud: int | None) -> Network:
    """What is not given stays as it was for the last board."""
    last = _load()
    link = link or last.link
    if channel is not None and channel not in CHANNELS:
        raise UserError(f"There is no channel {channel}. Give --channel {CHANNELS[0]} to {CHANNELS[-1]}.")
    if link not in ("espnow", "uart"):
        raise UserError("--link is espnow or uart.")
    if baud is not None and (link != "uart" or not defaults.BAUDS[0] <= baud <= defaults.BAUDS[1]):
        raise UserError("--baud needs --link uart, and runs from {} to {}.".format(*defaults.BAUDS))
    return Network(cluster_key(), channel or last.channel, link, baud or last.baud)


def objection_to_wires(link: str | None) -> str | None:
    """Why a board without a radio may not bring the cluster onto wires. `link` is what the user gave."""
    last = _load()
    cure = "Give --link uart, with all of the cluster's boards on USB, and then wire them."
    if link == "espnow":
        return f"--link espnow needs one. {cure}"
    if link is None and last.link == "espnow" and last.macs:
        return f"this PC's cluster uses the radio. {cure}"
    return None


def left_behind(network: Network) -> list[str]:
    """The MACs of the boards that were set up for another channel or link."""
    last = _load()
    same = (last.channel, last.link, last.baud) == (network.channel, network.link, network.baud)
    return [] if same else last.macs


def join(network: Network, mac: str) -> int:
    """Remembers the network for later boards, and gives this one its turn."""
    with _LOCK:
        macs = list(dict.fromkeys([*_load().macs, mac]))
        choices = _Choices(network.channel, network.link, network.baud, macs)
        write_record(private_dir() / "cluster.json", _VERSION, vars(choices))
        return macs.index(mac)
