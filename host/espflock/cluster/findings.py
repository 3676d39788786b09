"""What is wrong with boards and their links, each with its cure. No I/O."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from espflock.cluster import discovery
from espflock.cluster.board import RESET_CURES, SUPPLY_CURE, Board
from espflock.cluster.checkup import Probed, Timings
from espflock.cluster.recovery import Failure, Kind
from espflock.cluster.supervisor import BROWN_OUT_TEXT
from espflock.devices.deployment import TEXT
from espflock.devices.names import shown
from espflock.units import size_text

FAULT = "fault"  # work fails or crawls
WARNING = "warning"
WATCH_IT = "`espflock monitor` shows what the board prints."
REPORT_IT = "Please report this, with the file that this command wrote."

_LOW_CAPACITY = 0.8  # of the profile's
_SLOW = 1.25  # times the usual time of its kind
_WARNING_LOSS = 0.03
FAULT_LOSS = 0.1
LINK_CURES = {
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
_FLASH = "Run `espflock flash`."
_MEND_IT = f"{WATCH_IT} Mend its boot.py, or run `espflock flash`."
# A board may print anything, such as a password, and findings are for sending on. So none quotes a console.
_SILENCES = (  # a sign in the console's text, a code, what it means, and the cure
    (BROWN_OUT_TEXT, "brown-out", "The board browns out as it starts.", SUPPLY_CURE),
    (
        "waiting for download",
        "bootloader",
        "The board is in its bootloader.",
        "Let go of BOOT, and press RESET.",
    ),
    ("invalid header", "no-image", "The board has no image that it can start.", _FLASH),
    ("Guru Meditation", "panic", "The board crashes as it starts.", _MEND_IT),
    ("MemoryError", "start-memory", "The board runs out of memory as it starts.", _MEND_IT),
    ('File "boot.py"', "boot-py-fails", "The board's boot.py fails.", _MEND_IT),
    ("Traceback", "start-fails", "The board's program fails as it starts.", f"{_FLASH} {WATCH_IT}"),
    ("", "silent", "No espflock firmware answers.", f"Press RESET, or run `espflock flash`. {WATCH_IT}"),
)
_AGAIN = "Run this command again. If it stops again, send us its output."
_FAILURES = {
    Kind.TIMEOUT: (
        "made no progress",
        "They may not hear one another: move them closer, or check the wires.",
    ),
    Kind.LINK: ("lost a link or a port", f"Check the cables. {SUPPLY_CURE}"),
    Kind.RESTART: ("restarted", f"{SUPPLY_CURE} {WATCH_IT}"),
    Kind.MEMORY: ("ran out of memory", f"Remove what boot.py imports. {_AGAIN}"),
    Kind.DEVICE: ("stopped sending heartbeats", f"Check the power and the cables. {WATCH_IT}"),
    Kind.COMPUTATION: ("failed with an error", f"{WATCH_IT} {_AGAIN}"),
}


@dataclass(frozen=True)
class Finding:
    level: str
    code: str  # names the kind of problem, with no text from a board or the PC
    subject: str  # a MAC, a port, "boards", "links" or "PC"
    problem: str
    cure: str


_MEND_THE_REST = "Mend what else was found, and plug in a board that runs no deployed model."
NOT_RUN = Finding(FAULT, "not-run", "boards", "No board could be tested in full.", _MEND_THE_REST)


def of_silence(port: str, last_words: str) -> Finding:
    code, problem, cure = next(rest for sign, *rest in _SILENCES if sign in last_words)
    return Finding(FAULT, code, port, problem, cure)


def of_error(error: Exception, boards: Sequence[Board]) -> Finding:
    """A failure's own text may quote a console or a traceback, so only its kind and its boards are used."""
    failure = error if isinstance(error, Failure) else error.__cause__
    if not isinstance(failure, Failure):
        return Finding(FAULT, "stopped", "boards", f"The checks stopped. {error}", _AGAIN)
    what, cure = _FAILURES[failure.kind]
    at_fault = [board for board in boards if board.mac in failure.macs]
    if failure.kind == Kind.RESTART and at_fault and (reset := at_fault[0].about["reset"]) in RESET_CURES:
        what, cure = f"{what} ({reset})", RESET_CURES[reset]
    who = " and ".join(f"board {shown(mac)}" for mac in failure.macs) or "the boards"
    return Finding(FAULT, f"stopped-{failure.kind}", "boards", f"The checks stopped: {who} {what}.", cure)


def of_board(board: Board, expected_capacity: int) -> Iterator[Finding]:
    about, mac = board.about, board.key
    if age := discovery.too_old(board):
        yield Finding(FAULT, "old-micropython", mac, f"Its {age}.", _FLASH)
    if board.deployed and not (about["failed_kernels"] or about["link_error"]):
        cure = "Nothing is needed."
        if not board.runs_our_firmware:
            cure = "Its firmware is from another version of espflock. `espflock deploy` updates it."
        yield Finding(WARNING, "deployed", mac, "It runs a deployed model, so it was not measured.", cure)
        return
    if board.defect:
        code, cause, cure = board.defect
        yield Finding(FAULT, code, mac, f"It cannot serve: {cause}.", cure)
        return
    if about["tier_note"]:
        problem = f"It runs the slower {about['tier']} kernels, since {about['tier_note']}."
        code = "viper-only" if about["tier"] == "viper" else "no-vector"
        yield Finding(WARNING, code, mac, problem, "Run `espflock flash` to try the faster ones again.")
    if about["reset"] in ("brown-out", "watchdog"):
        level = FAULT if about["reset"] == "brown-out" else WARNING
        yield Finding(
            level, "last-reset", mac, f"Its last reset was a {about['reset']}.", RESET_CURES[about["reset"]]
        )
    if about.get("cause"):
        reason, cure = _LOWERED[about["cause"]]
        yield Finding(WARNING, "lowered-power", mac, f"It sends at {about['power']:g} dBm, {reason}.", cure)
    if board.capacity < _LOW_CAPACITY * expected_capacity:
        problem = (
            f"Its capacity is {size_text(board.capacity)}, "
            f"and an {board.profile.name} should have about {size_text(expected_capacity)}."
        )
        cure = "Remove what its boot.py imports."
        if board.profile.psram:
            cure = "Its PSRAM may not have started: run `espflock flash`. Or remove what its boot.py imports."
        yield Finding(WARNING, "low-capacity", mac, problem, cure)


def of_deployments(records: Mapping[str, Mapping[str, Any] | None]) -> Iterator[Finding]:
    """By MAC, for each board that was seen: its record, if it has one."""
    for lead, record in records.items():
        first, *others = (record or {}).get("boards") or [None]
        for mac in others if first == lead else ():
            if mac in records and (records[mac] or {}).get("kind") != TEXT:
                problem = f"Its language model needs board {shown(mac)}, which has been given other work."
                yield Finding(FAULT, "model-broken", lead, problem, "Run `espflock deploy MODEL` again.")


def of_speeds(timings: Mapping[Board, Timings]) -> Iterator[Finding]:
    slowness = {board: each.product.slowness for board, each in timings.items()}
    for board, own in slowness.items():
        usual = statistics.median_low(slowness[other] for other in slowness if other.profile is board.profile)
        if own > _SLOW * usual:
            problem = f"Its kernels take {own / usual:.1f} times as long as on the other boards of its kind."
            cure = "Remove timers and threads that its boot.py starts."
            yield Finding(WARNING, "slow-kernels", board.key, problem, cure)


def of_networks(networks: Sequence[Sequence[Board]]) -> Iterator[Finding]:
    if len(networks) > 1:
        groups = "; ".join(", ".join(board.name for board in group) for group in networks)
        problem = f"These groups differ in key, channel or link, so they cannot hear one another: {groups}."
        cure = "If they are to be one cluster, run `espflock flash --cluster default` once for all of them."
        yield Finding(WARNING, "networks", "boards", problem, cure)


def of_links(link: str, apart: Sequence[tuple[Board, Board]], probed: Sequence[Probed]) -> Iterator[Finding]:
    """One finding for each sort of trouble, since a single cause touches many links."""
    if apart:
        problem = f"Board {apart[0][1].name} does not hear board {apart[0][0].name}."
        if len(apart) > 1:
            problem += f" In all, {len(apart)} directions are cut."
        yield Finding(FAULT, "cut-links", "links", problem, LINK_CURES[link])
    if lossy := [each for each in probed if each.loss >= _WARNING_LOSS]:
        worst = max(lossy, key=lambda each: each.loss)
        problem = (
            f"{len(lossy)} of {len(probed)} links lose frames. "
            f"The worst, from {worst.sender.name} to {worst.hearer.name}, loses {worst.loss:.0%}."
        )
        yield Finding(
            FAULT if worst.loss >= FAULT_LOSS else WARNING, "lossy-links", "links", problem, LINK_CURES[link]
        )
