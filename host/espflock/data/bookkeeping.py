"""Columns that say when and where a row was recorded: clocks, counters and ids.

They are no features, but they show where one recording ends and the next begins.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from espflock.data.grids import tidy
from espflock.data.labels import label_key
from espflock.data.sheet import SEPARATOR, Sheet, decimal_mark, parse_numbers
from espflock.errors import UserError

_TIME = re.compile(
    r"(unix_?|epoch_|elapsed_|date_?|start_|end_|host_|sensor_|sample_|local_)?"
    r"(t|ts|time|time_?stamp|date|epoch|ticks?|millis|micros|ms|seconds|elapsed)"
    r"(_(s|ms|us|ns|sec|seconds|utc|elapsed|start|end))?"
)
_COUNTER = r"(window|sample|row|frame|seq|sequence)(_(no|nr|num|number|index|idx|start|end))?|index|idx"
_CLOCK = re.compile(rf"{_TIME.pattern}|{_COUNTER}|unnamed_\d+")
_ID = re.compile(
    r"(.+_)?(id|uuid)|(subject|user|person|participant|client|session|recording|trial|take|run|segment|fold)"
    r"(_?(id|no|nr|num|number|index))?"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_OF_DAY = r"(\d\d?:\d\d:\d\d(?:[.,]\d+)?)"
_FEWEST_STEPS = 12  # to tell a counter from a sensor that happens to rise
_PAUSE = 5  # usual steps of a clock
_SAME_RATE = 1.2  # the most that two recordings' rates differ by


def suspicion_of_name(name: str) -> str | None:
    """Why a column's name is not that of a measurement."""
    if _CLOCK.fullmatch(_words(name)):
        return "is named like a time or a counter"
    return "is named like an id" if _ID.fullmatch(_words(name)) else None


def suspicion_of_values(values: NDArray[np.float64], keys: dict[str, NDArray[np.int64]]) -> str | None:
    """Why a column's values seem to be no measurement. `keys` holds the rows' labels and groups."""
    if _counts_up(values):
        return "counts up from row to row"
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > 1 and (distinct == distinct.round()).all():
        for kind, key in keys.items():
            if len(distinct) == len(np.unique(key)) == len(np.unique(key * len(distinct) + codes)):
                return f"is the {kind} as a number"
    return None


def is_unnamed_measurement(sheet: Sheet, place: int) -> bool:
    """False for remarks, for sums beside a table, and for the index that pandas writes first."""
    values = _values(sheet, place)
    if values is None or _is_time(sheet.columns[place]):
        return False
    is_whole = (values == values.round()).all() and len(np.unique(values)) == len(values)
    return not (place == 0 and (is_whole or _counts_up(values)))


def check_rates(sheets: Sequence[Sheet], channels: Sequence[str], spans: Sequence[NDArray[np.int64]]) -> None:
    """`spans` has, for each sheet, the first row and the end of every recording."""
    steps: list[tuple[float, float, float, Sheet, int]] = []  # usual, at least, at most
    for sheet, own in zip(sheets, spans, strict=True):
        if not (clocks := _clocks(sheet, channels, _TIME)):
            continue
        clock = max(clocks, key=lambda each: np.count_nonzero(np.diff(each)))
        for first, end in own:
            if (rises := np.diff(clock[first:end])).any():
                # A coarse clock, bursts and lost samples leave the true step in doubt.
                mean, median, doubt = rises.mean(), np.median(rises), rises.max() / len(rises)
                usual = median if median > mean / 2 else mean
                unit = 1000.0 ** round(math.log(usual / steps[0][0], 1000)) if steps else 1  # s, or ms
                least, most = min(usual, mean - doubt), max(usual, mean + doubt)
                steps.append((usual / unit, least / unit, most / unit, sheet, first))
    if not steps:
        return
    slow, quick = max(steps, key=lambda step: step[1]), min(steps, key=lambda step: step[2])
    if slow[1] > _SAME_RATE * quick[2]:
        slow_text, quick_text = (f"{step:.3g} from {at.row_text(row)}" for step, *_, at, row in (slow, quick))
        raise UserError(
            f"The recordings have different sample rates: the time goes in steps of {slow_text}, "
            f"and of {quick_text}.\nA window must span the same time in all of them, and on the board. "
            "Give only the recordings of one rate, or resample the others."
        )


def recording_starts(sheet: Sheet, named: Sequence[str], length: int) -> NDArray[np.bool_]:
    """True of each row at which a column not in `named` shows a new recording. `length` is a window's."""
    starts = _joins(sheet)
    for place in sheet.others(named):
        name, column = _words(sheet.names[place]), sheet.columns[place]
        values = _values(sheet, place)
        cells = np.array(column.split(SEPARATOR), object)
        changes = cells[1:] != cells[:-1] if values is None else np.diff(values) != 0
        if values is not None and (_CLOCK.fullmatch(name) or _counts_up(values)):
            starts[1:] |= _breaks(values, length)
        # A sensor that was left out changes far more often than a recording's name does.
        elif changes.sum() <= len(sheet) / (
            2 if values is None or _ID.fullmatch(name) else max(length / 2, 2)
        ):
            for row in np.flatnonzero(changes) if values is None else ():
                changes[row] = label_key(tidy(cells[row])) != label_key(tidy(cells[row + 1]))
            starts[1:] |= changes
    return starts


def table_moments(
    sheet: Sheet, features: Sequence[str], groups: NDArray[np.str_], overlap: int
) -> NDArray[np.int64]:
    """For `Rows`: the order of each group's rows, with a gap where a clock restarts.

    Rows that were shuffled, or sorted by something else, go by the clock instead.
    """
    group_numbers = np.unique(groups, return_inverse=True)[1]
    order = group_numbers.argsort(kind="stable")
    starts = _joins(sheet)[order]
    for clock in _clocks(sheet, features, _CLOCK):
        steps = np.diff(clock[order])
        rises = steps[steps > 0]
        if len(rises) > 0.6 * len(steps) and np.median(rises) <= 2 * np.quantile(rises, 0.1):
            starts[1:] |= steps < 0
        elif len(np.unique(clock)) > 2 * overlap + 1:
            ranks = np.unique(np.column_stack([group_numbers, clock]), axis=0, return_inverse=True)[1]
            return ranks.ravel().astype(np.int64)
    return np.cumsum(1 + overlap * starts, dtype=np.int64)[order.argsort()]


def _clocks(sheet: Sheet, measured: Sequence[str], named: re.Pattern[str]) -> list[NDArray[np.float64]]:
    places = [place for place in sheet.others(measured) if named.fullmatch(_words(sheet.names[place]))]
    return [clock for place in places if (clock := _values(sheet, place)) is not None]


def _joins(sheet: Sheet) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(sheet)), [0, *sheet.restarts])


def _words(name: str) -> str:
    """`sampleTime (ms)` is `sample_time`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.split(r"[(\[]", name)[0])
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


def _counts_up(values: NDArray[np.float64]) -> bool:
    steps = np.diff(values)
    rises = steps[steps > 0]
    if len(steps) < _FEWEST_STEPS:
        return False
    return bool(len(rises) >= 0.98 * len(steps) or np.mean(steps == 1) >= 0.75)


def _breaks(clock: NDArray[np.float64], length: int) -> NDArray[np.bool_]:
    steps = np.diff(clock)
    pause = _PAUSE * np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
    if np.sum(steps > pause) * length > len(clock):  # stamped in bursts, as a sensor's queue is emptied
        spans = clock[length - 1 :] - clock[: 1 - length]
        pause = max(pause, np.min(spans[spans > 0], initial=np.inf) if len(spans) else pause)
    breaks: NDArray[np.bool_] = (steps < 0) | (steps > pause)
    return breaks


def _first(column: str) -> str:
    return column.lstrip(SEPARATOR + " ").partition(SEPARATOR)[0]


def _is_time(column: str) -> bool:
    return bool(_ISO_DATE.match(first := _first(column)) or re.search(_TIME_OF_DAY, first))


def _values(sheet: Sheet, place: int) -> NDArray[np.float64] | None:
    """Numbers, or dates and times in seconds. None for other text, and for a column that is mostly empty."""
    first = _first(column := sheet.columns[place])
    if _is_time(column):
        values = _seconds(column.split(SEPARATOR), bool(_ISO_DATE.match(first)))
    elif re.fullmatch(r"[-+\d.,eE '\xa0\u202f\u2212]+", first):
        values = parse_numbers(
            column, decimal_mark([column], ";" if sheet.mark == "," else ",") or sheet.mark
        )
    else:
        return None
    known = np.isfinite(values)
    if 2 * known.sum() < len(values):
        return None
    return values[np.maximum.accumulate(np.where(known, np.arange(len(values)), known.argmax()))]


def _seconds(cells: list[str], is_iso: bool) -> NDArray[np.float64]:
    import pandas as pd

    texts = pd.Series(cells).str.strip().str.replace(",", ".")
    if is_iso:
        times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        since = times - times.min()
    else:
        since = pd.to_timedelta(texts.str.extract(_TIME_OF_DAY)[0], errors="coerce")
    return np.asarray(since.dt.total_seconds(), np.float64)
