"""What goes wrong with virtual boards: what `--faults` asks for, and defects that only some boards have."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from espflock.errors import UserError

_SHARES = ("loss", "corrupt", "duplicate", "reorder")
_NUMBERS = {  # what each takes, its type and its range
    **dict.fromkeys(_SHARES, ("a share", float, 0, 1)),
    "delay": ("milliseconds", float, 0, 10_000),
    "seed": ("a whole number", int, 0, 2**30),
    "usb": ("a number of boards", int, 1, 32),
}
_MISHAPS = {  # with the fullest form of each
    "kill": "2@500",
    "reboot": "2@500",
    "powercut": "2@500",
    "unplug": "2@500:3",
    "partition": "2+3@500:3",
    "slow": "2x10@500:3",
}
_MISHAP = re.compile(
    r"(\d{1,9}(?:\+\d{1,9})*)(?:x(\d{1,9}))?(?:@(\d{1,12}))?(?::(\d{1,9}(?:\.\d+)?))?", re.ASCII
)
_SLOWNESS = 4
_SLOWEST = 50


@dataclass(frozen=True)
class Mishap:
    """A fault that strikes some boards once."""

    text: str  # as the user wrote it
    kind: str
    boards: tuple[int, ...]
    tokens: int  # done when it strikes
    seconds: float | None = None  # until it heals; None: never
    slowness: int = _SLOWNESS


@dataclass(frozen=True)
class Faults:
    """The first four are the share of radio frames and of UART writes that each strikes."""

    loss: float = 0.0
    corrupt: float = 0.0  # one bit flips
    duplicate: float = 0.0
    reorder: float = 0.0
    delay: float = 0.0  # ms, of every frame
    seed: int = 0
    usb: int | None = None  # only so many boards have a port
    mishaps: tuple[Mishap, ...] = ()

    @property
    def disturbs_timing(self) -> bool:
        return bool(self.duplicate or self.reorder or self.delay)

    def check(self, boards: int) -> None:
        if (self.usb or 0) > boards:
            raise UserError(f"usb={self.usb} asks for more boards than the {boards} that there are.")
        for mishap in self.mishaps:
            last = max(mishap.boards)
            if last >= boards:
                raise UserError(f"{mishap.text}: there is no board {last}. The boards are 0 to {boards - 1}.")
            if mishap.kind == "unplug" and last >= (self.usb or boards):
                raise UserError(f"{mishap.text}: with usb={self.usb}, board {last} has no cable. Use kill.")
            if mishap.kind == "partition" and len(mishap.boards) == boards:
                raise UserError(f"{mishap.text} leaves no board on the other side. Name fewer.")


def parse_faults(spec: str) -> Faults:
    """From text such as `loss=0.2,kill=2@500`. Mishaps add up; of a repeated number, the last holds."""
    numbers = {}
    mishaps = []
    for part in filter(str.strip, spec.split(",")):
        kind, _, value = (word.strip() for word in part.partition("="))
        if kind in _NUMBERS:
            numbers[kind] = _number(kind, value)
        elif kind in _MISHAPS:
            mishaps.append(_mishap(kind, value))
        else:
            kinds = ", ".join([*_NUMBERS, *_MISHAPS])
            raise UserError(f"There is no fault {kind!r}. Choose from {kinds}, as in loss=0.2,kill=2@500.")
    return Faults(**numbers, mishaps=tuple(mishaps))  # type: ignore[arg-type]


def _number(kind: str, value: str) -> float:
    what, convert, lowest, highest = _NUMBERS[kind]
    try:
        number: float = convert(value)
    except ValueError:
        number = math.nan
    if not lowest <= number <= highest:
        raise UserError(f"The fault {kind} takes {what} from {lowest} to {highest:,}, not {value!r}.")
    return number


def _mishap(kind: str, value: str) -> Mishap:
    example, match = _MISHAPS[kind], _MISHAP.fullmatch(value)
    if not match or (match[2] and "x" not in example) or (match[4] and ":" not in example):
        parts = "boards counted from 0" + ", how many times slower" * ("x" in example) + ", the tokens done"
        parts += ", and the seconds that it lasts" * (":" in example)
        raise UserError(f"Cannot read {kind}={value}. Write it as in {kind}={example}: {parts}.")
    boards, slowness, tokens, seconds = match.groups()
    if slowness and not 2 <= int(slowness) <= _SLOWEST:
        raise UserError(f"Cannot slow a board {slowness} times. Give a factor from 2 to {_SLOWEST}.")
    return Mishap(
        f"{kind}={value}",
        kind,
        tuple(sorted(set(map(int, boards.split("+"))))),
        int(tokens or 0),
        float(seconds) if seconds else None,
        int(slowness or _SLOWNESS),
    )


@dataclass(frozen=True)
class Quirks:
    # The console
    resets_on_open: bool = False  # and then ignores input for two seconds
    never_answers: bool = False
    console_loss: float = 0.0  # the share of output bytes that vanish
    slow_console: bool = False  # 10 kB/s, and a write appears only when its time is over
    port_moves_on_reset: bool = False  # after a hard reset it returns under another name

    # The radio
    max_data_len: Literal[250, 1470] | None = None  # None: 250 on odd boards without PSRAM, or else 1470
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
