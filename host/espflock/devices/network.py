"""This PC's clusters, with each one's key, link and boards, and the settings that make a board a member."""

import hashlib
import hmac
import json
import re
import secrets
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

import filelock

from espflock import defaults
from espflock.devices import names
from espflock.devices.firmware import firmware_files, firmware_id
from espflock.devices.private import make_private_dir, private_dir, read_record, write_record
from espflock.devices.profiles import Profile
from espflock.errors import UserError
from espflock.locations import state_dir

SETTINGS_PATH = "/espflock/settings.json"
SETTINGS_VERSION = 1
DEFAULT_CLUSTER = "default"

CHANNELS = range(1, 12)  # the stock images allow only those that are legal everywhere
_VERSION = 1
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Network:
    """Boards with equal networks form one cluster."""

    key: bytes = field(repr=False)
    channel: int = 6
    link: str = "espnow"
    baud: int = defaults.BAUD
    cluster: str = field(default=DEFAULT_CLUSTER, repr=False)  # the name under which the PC keeps it

    @property
    def id(self) -> str:
        """Tells clusters apart, and gives nothing of the key away."""
        return hashlib.sha256(self.key + repr(self).encode()).hexdigest()[:8]

    def on_wires(self) -> "Network":
        return replace(self, link="uart")


def board_files(profile: Profile, network: Network, architecture: str, turn: int) -> dict[str, bytes]:
    """Every file that makes a board part of a cluster, by its path on the board.

    Boards start their radios in the order of `turn`, since several at once can brown out a hub.
    """
    settings = {
        "version": SETTINGS_VERSION,
        "key": network.key.hex(),
        "channel": network.channel,
        "turn": turn,
        "uarts": profile.uarts,
        # The board repeats this part to the host.
        "installed": {
            "firmware": firmware_id(),
            "profile": profile.name,
            "network": network.id,
            "link": network.link,
            "baud": network.baud,
        },
    }
    return {SETTINGS_PATH: json.dumps(settings).encode()} | firmware_files(architecture)


def cluster_key(cluster: str = DEFAULT_CLUSTER) -> bytes:
    """Made on first use, and never written again. Other clusters' keys follow from it and their names."""
    path = make_private_dir() / "key.json"
    cure = "Put it back from a backup, or delete it and flash all boards again."
    if not path.exists():
        with filelock.FileLock(state_dir() / "key.lock"):
            if not path.exists():
                write_record(path, _VERSION, {"key": secrets.token_hex(16)})
    key = read_record(path, _VERSION, {"key": ""}, cure)["key"]
    if not re.fullmatch("[0-9a-f]{32}", key):
        raise UserError(f"{path} is damaged. {cure}")
    if cluster == DEFAULT_CLUSTER:
        return bytes.fromhex(key)
    return hmac.digest(bytes.fromhex(key), cluster.encode(), "sha256")[:16]


@dataclass
class _Choices:
    channel: int = Network.channel
    link: str = Network.link
    baud: int = Network.baud
    macs: list[str] = field(default_factory=list)


def _path(cluster: str) -> Path:
    return private_dir() / ("cluster.json" if cluster == DEFAULT_CLUSTER else f"cluster-{cluster}.json")


def _load(cluster: str) -> _Choices:
    cure = f"Delete it, and flash all its boards again with --cluster {cluster}."
    return _Choices(**read_record(_path(cluster), _VERSION, vars(_Choices()), cure))


def members() -> dict[str, list[str]]:
    """The MACs of the boards that this PC has set up, by the name of their cluster."""
    named = sorted(path.stem.removeprefix("cluster-") for path in private_dir().glob("cluster-*.json"))
    return {cluster: _load(cluster).macs for cluster in (DEFAULT_CLUSTER, *named)}


def cluster_of(mac: str | None) -> str:
    return next((cluster for cluster, macs in members().items() if mac in macs), DEFAULT_CLUSTER)


def cluster_named(name: str) -> str:
    """In the form in which it is kept."""
    if reason := names.objection(name) or (names.mac_of(name) and "a board has it"):
        raise UserError(f"'{name}' cannot be a cluster's name: {reason}. Choose another, such as bench-2.")
    return name.casefold()


def choose_network(
    channel: int | None = None,
    link: str | None = None,
    baud: int | None = None,
    cluster: str = DEFAULT_CLUSTER,
) -> Network:
    """What is not given stays as it was for the cluster's last board."""
    last = _load(cluster)
    link = link or last.link
    if channel is not None and channel not in CHANNELS:
        raise UserError(f"There is no channel {channel}. Give --channel {CHANNELS[0]} to {CHANNELS[-1]}.")
    if link not in ("espnow", "uart"):
        raise UserError("--link is espnow or uart.")
    if baud is not None and (link != "uart" or not defaults.BAUDS[0] <= baud <= defaults.BAUDS[1]):
        raise UserError("--baud needs --link uart, and runs from {} to {}.".format(*defaults.BAUDS))
    return Network(cluster_key(cluster), channel or last.channel, link, baud or last.baud, cluster)


def objection_to_wires(link: str | None, cluster: str = DEFAULT_CLUSTER) -> str | None:
    """Why a board without a radio may not bring the cluster onto wires. `link` is what the user gave."""
    last = _load(cluster)
    cure = "Give --link uart, with all of the cluster's boards on USB, and then wire them."
    if link == "espnow":
        return f"--link espnow needs one. {cure}"
    if link is None and last.link == "espnow" and last.macs:
        return f"this PC's cluster uses the radio. {cure}"
    return None


def left_behind(network: Network) -> list[str]:
    """The MACs of the boards that were set up for another channel or link."""
    last = _load(network.cluster)
    same = (last.channel, last.link, last.baud) == (network.channel, network.link, network.baud)
    return [] if same else last.macs


def join(network: Network, mac: str) -> int:
    """Remembers the network for later boards, and gives this one its turn."""
    with _LOCK:
        if (earlier := cluster_of(mac)) != network.cluster and mac in (left := _load(earlier)).macs:
            left.macs.remove(mac)
            write_record(_path(earlier), _VERSION, vars(left))
        macs = list(dict.fromkeys([*_load(network.cluster).macs, mac]))
        choices = _Choices(network.channel, network.link, network.baud, macs)
        write_record(_path(network.cluster), _VERSION, vars(choices))
        return macs.index(mac)
