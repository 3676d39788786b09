"""Where the work runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from espflock import defaults
from espflock.cluster import locating
from espflock.devices import names
from espflock.devices.profiles import Wire, parse_boards, wiring
from espflock.errors import UserError

SPLIT_FORM = "Write BOARD=FIRST..LAST for each board, with commas between. `espflock plan` shows an example."


@dataclass(frozen=True)
class Where:
    """One of: virtual boards such as `6xesp32-s3`, serial ports, or the reference on the PC.

    A board's name or MAC stands for its port. A name is replaced by the MAC, since runs store this.
    Virtual boards use the radio by default, and wires if one of them has none.
    """

    sim: str | None = None
    ports: Sequence[str] = ()
    reference: bool = False
    link: str | None = None  # "espnow" or "uart". Real boards keep the link that they were flashed for.
    baud: int | None = None
    topology: str | None = None  # "ring" or "line"
    radio_rate: str | None = None  # "24M", from which a board steps down on errors, or "1M"
    faults: str | None = None
    paced: bool = False  # virtual boards and their links take the time that real ones would
    retries: int = defaults.RETRIES  # failures in a row to recover from
    wait: float = defaults.WAIT_S  # for boards to return, when those alive cannot hold the model
    samples: bool = True  # of each board's load and memory, once a second
    split: str | None = None  # stages placed by hand, as in left=head..attention0,right=feed-forward0
    only: Sequence[str] = ()  # the boards that may be used: names, MACs, or the names of clusters

    def __post_init__(self) -> None:
        if not (self.retries >= 0 and self.wait >= 0):
            raise UserError("--retries and --wait cannot be negative.")
        if (self.sim is not None) + bool(self.ports) + self.reference > 1:
            raise UserError("--sim, --port and --reference exclude one another. Give one of them.")
        if (self.faults or self.paced) and not self.sim:
            option = "--paced" if self.paced else "--faults"
            raise UserError(f"{option} works only on virtual boards. Add --sim, such as --sim 6xesp32-s3.")
        if self.link not in (None, "espnow", "uart") or self.topology not in (None, "ring", "line"):
            raise UserError("--link is espnow or uart, and --topology is ring or line.")
        if self.sim and (radioless := [each for each in parse_boards(self.sim) if not each.radio]):
            if self.asks_for_radio:
                option = "--link espnow" if self.link else "--radio-rate"
                raise UserError(
                    f"An {radioless[0].name} has no radio, so its cluster works on wires. Leave {option} out."
                )
            object.__setattr__(self, "link", "uart")
        if self.radio_rate not in (None, "1M", "24M") or (self.radio_rate and self.wired):
            raise UserError("--radio-rate is 1M or 24M, and is for --link espnow.")
        if (self.baud or self.topology) and not self.wired:
            raise UserError("--baud and --topology are for wires. Add --link uart.")
        if self.hand_split and self.reference:
            raise UserError(
                "--split places stages on boards, and --reference uses none. Leave one of them out."
            )
        if self.hand_split is not None:
            object.__setattr__(self, "split", _with_macs(self.hand_split))
        if self.only and self.reference:
            raise UserError("--only names boards, and --reference uses none. Leave one of them out.")
        object.__setattr__(self, "only", tuple(locating.macs_meant(self.only or ())))
        if any(map(names.mac_of, self.ports)):
            object.__setattr__(self, "ports", [names.mac_of(word) or word for word in self.ports])

    @property
    def hand_split(self) -> str | None:
        return None if self.split == "auto" else self.split

    @property
    def asks_for_radio(self) -> bool:
        return self.link == "espnow" if self.link else bool(self.radio_rate)

    @property
    def fast_radio(self) -> bool:
        return self.radio_rate != "1M"

    @property
    def wired(self) -> bool:
        return self.link == "uart"

    def wires(self) -> list[Wire]:
        """Those between the boards of `sim`."""
        return wiring(parse_boards(self.sim or ""), self.topology or "ring") if self.wired else []


def _with_macs(text: str) -> str:
    """The same split, in words that no renaming changes."""
    return ",".join(f"{board}={','.join(runs)}" for board, runs in split_clauses(text).items())


def split_clauses(text: str) -> dict[str, list[str]]:
    """What follows each board, which is given as its MAC or its number."""
    clauses: dict[str, list[str]] = {}
    runs = None
    for part in text.split(","):
        board, equals, run = (each.strip() for each in part.rpartition("="))
        if equals and board:
            runs = clauses.setdefault(_board(board), [])
        if runs is None or not run or (equals and not board):
            raise UserError(f"--split cannot be read at '{part}'. {SPLIT_FORM}")
        runs.append(run)
    return clauses


def _board(word: str) -> str:
    if mac := names.mac_of(word):
        return mac
    if re.fullmatch("[0-9]{1,4}", word):
        return str(int(word))
    raise UserError(f"--split takes a board's name, its MAC or its number. {names.unknown_name(word)}")
