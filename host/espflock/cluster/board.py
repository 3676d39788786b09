"""A board that has answered."""

from dataclasses import dataclass
from typing import Any

from espflock.cluster.gateway import Gateway
from espflock.devices.firmware import firmware_id
from espflock.devices.profiles import Profile, profile
from flockcore import frames

_CHIP_ARCHITECTURES = (10, 11)  # xtensawin and rv32imc, as .mpy files number them


@dataclass(eq=False)
class Board:
    mac: bytes
    gateway: Gateway
    about: dict[str, Any]  # its answer to `describe`
    stages: str = ""  # what it holds, for people

    @property
    def name(self) -> str:
        return self.mac.hex(":")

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
    def problem(self) -> str | None:
        """Why it cannot serve, and the cure."""
        if self.about["installed"]["firmware"] != firmware_id():
            return "its firmware is from another version of espflock; run `espflock flash`"
        if self.about["failed_kernels"]:
            kernels = ", ".join(self.about["failed_kernels"])
            return f"these kernels gave wrong answers at boot: {kernels}; run `espflock flash`"
        if self.about["link_error"]:
            return f"its link did not start: {self.about['link_error']}; free its memory of other programs"
        return None

    def summary(self) -> dict[str, Any]:
        return {
            "mac": self.name,
            "chip": self.profile.chip,
            "profile": self.profile.name,
            "capacity": self.capacity,
            "micropython": self.about["micropython"],
            "port": self.gateway.console.port,
            "relayed": not self.on_usb,
            "problem": self.problem,
        }
