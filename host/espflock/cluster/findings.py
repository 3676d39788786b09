"""What is wrong with boards and their links, each with its cure. No I/O."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from espflock.cluster.board import RESET_CURES, SUPPLY_CURE, Board
from espflock.cluster.checkup import Kernels, Probed
from espflock.cluster.restarts import BROWN_OUT_TEXT
from espflock.devices.firmware import OLDEST_MICROPYTHON
from espflock.units import size_text

FAULT = "fault"  # work fails or crawls
WARNING = "warning"

_LOW_CAPACITY = 0.8  # of the profile's
_SLOW = 1.25  # times the usual time of its kind
_WARNING_LOSS = 0.03
_FAULT_LOSS = 0.1
_LINK_CURES = {
    "espnow": "Move the boards closer together, clear of metal and of USB 3 hubs, or choose a quieter "
    "channel with `espflock flash --channel`.",
    "uart": "Check GND and each wire against `espflock plan --link uart`. Shorten the wires, or choose a "
    "lower rate with `espflock flash --link uart --baud`.",
}
_FULL_POWER = "`espflock doctor --power 20` restores full power."
_LOWERED = {
    "brown-out": ("after a brown-out", f"{SUPPLY_CURE} Then {_FULL_POWER}"),
    "unheard": (
        "as no board heard it at a higher power",
        "Nothing is needed while its links lose little. Keep its antenna clear of metal and wires.",
    ),
    "limit": ("as `espflock doctor --power` set it", _FULL_POWER),
}
_SILENCES = (  # a sign in the console's text, what it means, and the cure
    (BROWN_OUT_TEXT, "The board browns out as it starts.", SUPPLY_CURE),
    ("waiting for download", "The board is in its bootloader.", "Let go of BOOT, and press RESET."),
    ("invalid header", "The board has no image that it can start.", "Run `espflock flash`."),
    ("Traceback", "The board's program fails as it starts.", "Run `espflock flash`."),
    ("", "No espflock firmware answers.", "Press RESET. If that does not help, run `espflock flash`."),
)


@dataclass(frozen=True)
class Finding:
    level: str
    subject: str  # a MAC, a port, "boards", "links" or "PC"
    problem: str
    cure: str


def of_silence(port: str, last_words: str) -> Finding:
    problem, cure = next((problem, cure) for sign, problem, cure in _SILENCES if sign in last_words)
    return Finding(FAULT, port, problem + last_words, cure)


def of_board(board: Board, expected_capacity: int) -> Iterator[Finding]:
    about, mac = board.about, board.mac.hex(":")
    version = tuple(int(part) for part in re.findall("[0-9]+", about["micropython"])[:2])
    if version < OLDEST_MICROPYTHON:
        oldest = ".".join(map(str, OLDEST_MICROPYTHON))
        problem = f"Its MicroPython {about['micropython']} is older than {oldest}, and may compute wrongly."
        yield Finding(FAULT, mac, problem, "Run `espflock flash`.")
    if defect := board.defect:
        yield Finding(FAULT, mac, f"It cannot serve: {defect[0]}.", defect[1])
        return
    if board.deployed:
        cure = "`espflock flash --port PORT` makes it serve again."
        yield Finding(WARNING, mac, "It runs a deployed model, so it was not measured.", cure)
        return
    if about["tier_note"]:
        problem = f"It runs the slower viper kernels, since {about['tier_note']}."
        yield Finding(WARNING, mac, problem, "Run `espflock flash` to try the native ones again.")
    if about["reset"] in ("brown-out", "watchdog"):
        level = FAULT if about["reset"] == "brown-out" else WARNING
        yield Finding(level, mac, f"Its last reset was a {about['reset']}.", RESET_CURES[about["reset"]])
    if about.get("cause"):
        reason, cure = _LOWERED[about["cause"]]
        yield Finding(WARNING, mac, f"It sends at {about['power']:g} dBm, {reason}.", cure)
    if board.capacity < _LOW_CAPACITY * expected_capacity:
        problem = (
            f"Its capacity is {size_text(board.capacity)}, "
            f"and an {board.profile.name} should have about {size_text(expected_capacity)}."
        )
        cure = "Remove what its boot.py imports."
        if board.profile.psram:
            cure = "Its PSRAM may not have started: run `espflock flash`. Or remove what its boot.py imports."
        yield Finding(WARNING, mac, problem, cure)


def of_speeds(kernels: Mapping[Board, Kernels]) -> Iterator[Finding]:
    slowness = {board: each.slowness for board, each in kernels.items() if each.slowness}
    for board, own in slowness.items():
        usual = statistics.median_low(slowness[other] for other in slowness if other.profile is board.profile)
        if own > _SLOW * usual:
            problem = f"Its kernels take {own / usual:.1f} times as long as on the other boards of its kind."
            cure = "Remove timers and threads that its boot.py starts."
            yield Finding(WARNING, board.mac.hex(":"), problem, cure)


def of_links(link: str, apart: Sequence[tuple[Board, Board]], probed: Sequence[Probed]) -> Iterator[Finding]:
    """One finding for each sort of trouble, since a single cause touches many links."""
    if apart:
        problem = f"Board {apart[0][1].name} does not hear board {apart[0][0].name}."
        if len(apart) > 1:
            problem += f" In all, {len(apart)} directions are cut."
        yield Finding(FAULT, "links", problem, _LINK_CURES[link])
    if lossy := [each for each in probed if each.loss >= _WARNING_LOSS]:
        worst = max(lossy, key=lambda each: each.loss)
        problem = (
            f"{len(lossy)} of {len(probed)} links lose frames. "
            f"The worst, from {worst.sender.name} to {worst.hearer.name}, loses {worst.loss:.0%}."
        )
        yield Finding(FAULT if worst.loss >= _FAULT_LOSS else WARNING, "links", problem, _LINK_CURES[link])
