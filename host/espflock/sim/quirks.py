"""Defects that only some boards have."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Quirks:
    # The console
    resets_on_open: bool = False  # and then ignores input for two seconds
    never_answers: bool = False
    console_loss: float = 0.0  # the share of output bytes that vanish
    slow_console: bool = False  # 10 kB/s, and a write appears only when its time is over
    port_moves_on_reset: bool = False  # after a hard reset it returns under another name

    # The radio
    max_data_len: Literal[250, 1470] | None = None  # None: 1470 on even boards and 250 on odd ones
    wifi_error: Literal["OSError", "RuntimeError"] | None = None  # raised by network.WLAN()
    rate_fails: bool = False  # as on a C6 while it uses Wi-Fi 6
    unheard_above_dbm: float | None = None
    highest_rate: int | None = None  # Mbit/s, below 64. Faster unicast frames to or from it fail.

    # The wires
    highest_baud: int | None = None  # above it, one in 16 of the bytes that reach the board is damaged

    # Power and memory
    weak_supply: bool = False  # browns out if its radio starts within 100 ms of another board's
    brownout_above_dbm: float | None = None  # when it transmits
    early_revision: bool = False  # a first ESP32 of revision 1, as its registers tell
    scarce_executable_ram: bool = False  # a native .mpy imports only once, and only before Wi-Fi
