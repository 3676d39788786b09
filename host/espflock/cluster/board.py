"""A board that has answered."""

import functools
from dataclasses import dataclass
from typing import Any

from espflock.cluster.gateway import Gateway
from espflock.devices.firmware import firmware_id
from espflock.devices.names import given_name
from espflock.devices.profiles import Profile, profile
from flockcore import frames

_CHIP_ARCHITECTURES = (10, 11)  # xtensawin and rv32imc, as .mpy files number them

SUPPLY_CURE = "Use a short, thick cable, and a hub with a supply of its own that gives 0.5 A a board."
RESET_CURES = {
    "power-on": f"Its supply or its cable failed, or RESET was pressed. {SUPPLY_CURE}",
    "brown-out": SUPPLY_CURE,
    "hard": "A program reset it, or it crashed; `espflock monitor` shows which.",
    "panic": "It crashed. Please report this, with the output of `espflock doctor`.",
    "watchdog": "Remove any watchdog that its boot.py starts.",
    "deep sleep": "Remove the timers that its boot.py starts.",
    "soft": "Close other programs that use its port.",
    "unknown": "Close other programs that use its port, and check its supply.",
}


@dataclass(eq=False)
class Board:
    mac: bytes
    gateway: Gateway
    about: dict[str, Any]  # its answer to `describe`
    stages: str = ""  # what it holds, for people
    obstacle: str | None = None  # why this host cannot use it, though it is not busy

    @property
    def key(self) -> str:
        """Its MAC as text, for whatever is stored or looked up."""
        return self.mac.hex(":")

    @functools.cached_property
    def given_name(self) -> str | None:
        return given_name(self.mac)

    @property
    def name(self) -> str:
        """For people only, since its owner can change it."""
        return self.given_name or self.key

    @property
    def address(self) -> int:
        return frames.address_of(self.mac)

    @property
    def on_usb(self) -> bool:
        return self.gateway.mac == self.mac

    @property
    def profile(self) -> Profile:
        return profile(self.about["installed"]["profile"])

    @property
    def is_hardware(self) -> bool:
        """A virtual board's interpreter runs the PC's machine code, and says so, behind any port."""
        return self.about["architecture"] in _CHIP_ARCHITECTURES

    @property
    def capacity(self) -> int:
        return max(int(self.about["capacity"]), 0)

    @property
    def runs_our_firmware(self) -> bool:
        return bool(self.about["installed"]["firmware"] == firmware_id())

    @property
    def deployed(self) -> dict[str, Any] | None:
        """Its model's hash as `model`. A classifier adds its adapter's `rank`, and its `rows` by class."""
        return self.about.get("deployed")

    @property
    def busy(self) -> bool:
        """For another host, when it was last asked."""
        return bool(self.about.get("busy"))

    @property
    def link(self) -> str:
        return str(self.about["installed"]["link"])

    @property
    def network(self) -> str:
        """Boards hear one another only if it is the same."""
        return str(self.about["installed"]["network"])

    @property
    def has_radio(self) -> bool:
        return self.link == "espnow" and not self.about["link_error"]

    @property
    def defect(self) -> tuple[str, str, str] | None:
        """If it cannot serve: the code of that finding, the cause, and the cure."""
        about = self.about
        reinstall = f"Run `espflock {'deploy' if self.deployed else 'flash'}`."
        if not self.runs_our_firmware:
            return "other-firmware", "its firmware is from another version of espflock", reinstall
        if about["failed_kernels"]:
            kernels = ", ".join(about["failed_kernels"])
            return "wrong-kernels", f"these kernels give wrong answers: {kernels}", reinstall
        if about.get("link_cause") == "brown-out":
            return "link-not-started", "its radio browns out even at the lowest power", SUPPLY_CURE
        if about["link_error"]:
            cause = f"its link did not start: {about['link_error']}"
            return "link-not-started", cause, "Remove what its boot.py imports."
        return None

    @property
    def problem(self) -> str | None:
        return self.defect and ". ".join(self.defect[1:]).removesuffix(".")

    def summary(self) -> dict[str, Any]:
        return {
            "mac": self.key,
            "name": self.given_name,
            "chip": self.profile.chip,
            "profile": self.profile.name,
            "capacity": self.capacity,
            "micropython": self.about["micropython"],
            "reset": self.about.get("reset", "unknown"),  # other firmware may not say
            "power_dbm": self.about.get("power"),
            "port": self.gateway.console.port,
            "relayed": not self.on_usb,
            "deployed": self.deployed,
            "busy": self.busy,
            "problem": self.problem,
        }
