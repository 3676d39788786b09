"""Stands in for `network`, as far as ESP-NOW needs it. Its state survives a soft reset."""

from .. import console as _console
from .. import events as _events
from .. import heap as _heap
from .. import radio as _radio
from ..outside import quirks as _quirks
from ..outside import registers as _registers

if False:
    from typing import Any

STA_IF = 0
AP_IF = 1

_SURGE_MS = 20


def _load() -> None:
    if _quirks["wifi_error"] == "RuntimeError":
        raise RuntimeError("Wifi Unknown Error 0x0101")
    if _quirks["wifi_error"] or not _heap.load_wifi():
        raise OSError("WiFi Out of Memory")
    _registers.wifi_loaded = 1


def _require_started() -> None:
    if not _registers.wifi_interfaces:
        raise OSError("Wifi Not Started")


def _retune() -> None:
    _radio.tune(_registers.channel if _registers.wifi_interfaces else 0)


def _set(name: str, value: float) -> None:
    if name == "channel":
        _require_started()
        if not 1 <= value <= 13:
            raise RuntimeError("Wifi Unknown Error 0x0102")
        _registers.channel = value
        _retune()
    elif name == "txpower":
        _require_started()
        if not 8 <= int(value * 4) <= 84:  # quarters of a dBm
            raise RuntimeError("Wifi Unknown Error 0x0102")
        _registers.tx_power = min(80, int(value * 4))
        _retune()
    elif name == "pm":
        _registers.power_saving = value
    else:
        raise ValueError("unknown config param")


class WLAN:
    IF_STA = STA_IF
    IF_AP = AP_IF
    PM_NONE = 0
    PM_PERFORMANCE = 1
    PM_POWERSAVE = 2

    def __init__(self, interface: int = STA_IF) -> None:
        if not _registers.wifi_loaded:
            _load()
        if interface not in (STA_IF, AP_IF):
            raise ValueError("invalid WLAN interface identifier")
        self._interface = interface

    def active(self, on: "bool | None" = None) -> bool:
        bit = 1 << self._interface
        if on is not None:
            if on and not _registers.wifi_interfaces:
                _console.send(_console.RADIO_STARTS, b"")
                if _quirks["weak_supply"]:
                    _events.sleep(_SURGE_MS)  # time for the supervisor to cut the power
            _registers.wifi_interfaces = _registers.wifi_interfaces & ~bit | (bit if on else 0)
            _retune()
        return bool(_registers.wifi_interfaces & bit)

    def config(self, *names: str, **values: float) -> "Any":
        if names and values:
            raise TypeError("either pos or kw args are allowed")
        for name, value in values.items():
            _set(name, value)
        if values:
            return None
        if len(names) != 1:
            raise TypeError("can query only one param")
        return self._get(names[0])

    def _get(self, name: str) -> "Any":
        if name == "mac":
            return _radio.mac[:5] + bytes((_radio.mac[5] + self._interface,))
        if name == "channel":
            return _registers.channel
        if name == "txpower":
            _require_started()
            return _registers.tx_power / 4
        if name == "pm":
            return _registers.power_saving
        raise ValueError("unknown config param")

    def isconnected(self) -> bool:
        return False

    def disconnect(self) -> None:
        _require_started()
