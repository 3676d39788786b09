"""A station's connection to the one access point in the room, after ports/esp32/network_wlan.c.

It is worked out whenever the board uses its radio or asks about it.
"""

from time import ticks_diff

from micropython import const

from . import radio
from .clock import ticks_ms
from .outside import registers

_SCAN_MS = const(1320)
_DWELL_MS = const(120)  # on each channel of a scan
_BEACON_MS = const(100)
_AWAKE_MS = const(10)  # of each beacon's period, with power saving on

_scan_began = ticks_ms()


def drop() -> None:
    """While a connection is wanted, MicroPython tries again for ever."""
    global _scan_began
    _scan_began = ticks_ms()
    registers.wifi_connected = 0


def advance() -> bool:
    """False while the radio sleeps."""
    if registers.wifi_connected and registers.channel != registers.access_point:
        drop()
    if registers.wifi_wanted and not registers.wifi_connected:
        scanned = ticks_diff(ticks_ms(), _scan_began)
        registers.channel = scanned // _DWELL_MS % 11 + 1
        if scanned >= _SCAN_MS and registers.access_point:
            registers.channel = registers.access_point
            registers.wifi_connected = registers.power_saving = 1
    saves = registers.wifi_connected and registers.power_saving and registers.wifi_interfaces == 1
    awake = not saves or ticks_ms() % _BEACON_MS < _AWAKE_MS
    radio.tune(registers.channel if registers.wifi_interfaces and awake else 0)
    return awake


radio.advance_association = advance
