"""Stands in for `network`, as far as ESP-NOW and a station need it. Its state survives a soft reset."""

from .. import console as _console
from .. import events as _events
from .. import heap as _heap
from .. import radio as _radio
from ..outside import quirks as _quirks
from ..outside import registers as _registers
from ..outside import settings as _settings

if False:
    from typing import Any

STA_IF = 0
AP_IF = 1
STAT_IDLE = 1000
STAT_CONNECTING = 1001
STAT_GOT_IP = 1010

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


def _set(name: str, value: float) -> None:
    _radio.tune()
    if _registers.wifi_wanted and (name == "channel" or not _registers.wifi_connected):
        _radio.drop_connection()
        raise OSError("Wifi Internal State Error")
    if name == "channel":
        _require_started()
        if not 1 <= value <= 13:
            raise RuntimeError("Wifi Unknown Error 0x0102")
        _registers.channel = value
        _radio.tune()
    elif name == "txpower":
        _require_started()
        if not 8 <= int(value * 4) <= 84:  # quarters of a dBm
            raise RuntimeError("Wifi Unknown Error 0x0102")
        _registers.tx_power = min(80, int(value * 4))
        _radio.tune()
    elif name == "pm":
        _registers.power_saving = value
    elif name == "protocol":
        _registers.wifi_protocols = value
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
                    _events.sleep(_SURGE_MS)  # time for the pool to cut the power
            _registers.wifi_interfaces = _registers.wifi_interfaces & ~bit | (bit if on else 0)
            if not _registers.wifi_interfaces & 1:
                _registers.wifi_wanted = _registers.wifi_connected = 0
            _radio.tune()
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
        if name == "ssid":
            return "the access point" if _registers.wifi_named else ""
        if name == "channel":
            _radio.tune()
            return _registers.channel
        if name == "txpower":
            _require_started()
            return _registers.tx_power / 4
        if name == "pm":
            return _registers.power_saving
        raise ValueError("unknown config param")

    def connect(self, ssid: str = "", key: str = "") -> None:
        _require_started()
        _registers.wifi_named = _registers.wifi_wanted = 1
        _radio.drop_connection()

    def isconnected(self) -> bool:
        _radio.tune()
        return self._interface == STA_IF and bool(_registers.wifi_connected)

    def status(self) -> int:
        return STAT_GOT_IP if self.isconnected() else STAT_CONNECTING if _registers.wifi_wanted else STAT_IDLE

    def disconnect(self) -> None:
        _require_started()
        _registers.wifi_wanted = _registers.wifi_connected = 0
        _radio.tune()


if not _settings["radio"]:
    del WLAN, STA_IF, AP_IF
