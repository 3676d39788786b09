"""What a board is told when the firmware is installed."""

import hashlib
import json
from dataclasses import dataclass, field, replace

from espflock import defaults
from espflock.devices.firmware import firmware_files, firmware_id
from espflock.devices.profiles import Profile

SETTINGS_PATH = "/espflock/settings.json"
SETTINGS_VERSION = 1
DEFAULT_CLUSTER = "default"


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
