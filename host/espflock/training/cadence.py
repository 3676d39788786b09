"""How many batches each client does in a round. It decides, with no I/O and no clock.

The slowest board does `anchor` batches, and the others more. All state follows from the recorded rounds.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from espflock.data.shuffling import shuffled
from espflock.devices import speeds
from espflock.modes.federated.reference import pieces
from espflock.settings import Settings

_TIMINGS = 5  # the latest of a board, whose mean is its speed
_TIMING_BATCHES = 2  # in the first round, which only tells how fast each board is
_LONGEST_LEAD = 4  # times the anchor; a board slower than that does less, so that it does not stretch a round
_COSTLY, _CHEAP = 0.10, 0.05  # shares of a round that go to syncing
_GROWTH = 1.25
_DRIFTING = 0.01
_WARNINGS = 2  # in a row, after which the meta-controller shortens rounds
_RATE_CLIFF = 0.7
_CALL_CHARACTERS = 200  # a call and its answer
_FRAMES_A_PIECE = 3
_FRAME_S = 1.1e-3  # not the cost model's, since a seed's adapter follows from it


def chosen(settings: Settings, clients: Sequence[str], number: int) -> list[str]:
    """Those that take part in that round."""
    count = max(round(settings.fraction * len(clients)), 1)
    return [clients[at] for at in sorted(shuffled(len(clients), "clients", settings.seed, number)[:count])]


def estimated_sync_seconds(parts: Sequence[int], clients: int) -> float:
    """With a board for each client: three calls, the average along the chain and back, and the checkpoint."""
    frames = _FRAMES_A_PIECE * (len(list(pieces(parts))) + clients - 1)
    console = speeds.console_seconds(3 * _CALL_CHARACTERS) + 2 * sum(parts) / speeds.CONSOLE_BYTES_PER_S
    return console + 2 * frames * _FRAME_S


class Cadence:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.measures = settings.cadence == "measured"  # also once a board has belied its profile
        self._anchor = settings.anchor
        self._longest = max(settings.anchor, settings.max_anchor)
        self._is_timing = self.measures
        self._rate = 0.0
        self._drifts: deque[float] = deque(maxlen=3)
        self._warnings = 0
        self._timings: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))

    def anchor(self, rate: float) -> int:
        """For the next round, if it has this rate."""
        if self._is_timing:
            return min(self._anchor, _TIMING_BATCHES)
        cliff = self._settings.meta_controller and rate < _RATE_CLIFF * self._rate
        return max(self._anchor // 2, 1) if cliff else self._anchor

    def batches(self, anchor: int, unit_s: Mapping[str, float]) -> dict[str, int]:
        """For each client of a board. `unit_s` is that board's time for a token or a row, by its profile."""
        if self._settings.cadence == "equal":
            return dict.fromkeys(unit_s, anchor)
        times = self._times(unit_s)
        pace = min(max(times.values()), _LONGEST_LEAD * min(times.values()))
        return {board: max(round(anchor * pace / time), 1) for board, time in times.items()}

    def _times(self, by_profile: Mapping[str, float]) -> Mapping[str, float]:
        """A board that has no timing yet is taken to differ from its profile as the others do."""
        timed = {board: statistics.fmean(own) for board in by_profile if (own := self._timings.get(board))}
        if not (self.measures and timed):
            return by_profile
        factor = statistics.median(time / by_profile[board] for board, time in timed.items())
        return {board: timed.get(board, factor * time) for board, time in by_profile.items()}

    def observe(self, line: Mapping[str, Any]) -> None:
        """Takes a line of rounds.jsonl."""
        for board, milliseconds in line["batch_ms"].items():
            self._timings[board].append(milliseconds)
        for board in line["late"]:
            self.measures = self._settings.cadence != "equal"
            self._timings[board] = deque(list(self._timings[board])[-1:], _TIMINGS)
        if self._is_timing:
            self._is_timing = False
            return
        drifts = self._drifts
        drifts.append(line["drift"])
        drifting = len(drifts) == 3 and drifts[0] < drifts[1] < drifts[2] and drifts[2] > _DRIFTING
        self._warnings = self._warnings + 1 if drifting else 0
        anchor = line["anchor"]
        if self._settings.meta_controller and self._warnings >= _WARNINGS:
            anchor = math.floor(anchor / _GROWTH)
        elif line["sync_share"] > _COSTLY and not drifting:
            anchor = math.ceil(anchor * _GROWTH)
        elif line["sync_share"] < _CHEAP:
            anchor -= 1
        self._anchor, self._rate = min(max(anchor, 1), self._longest), line["rate"]
