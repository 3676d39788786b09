"""Tables of samples, turned into what a virtual board's sensor and ADC give."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock.data.bookkeeping import suspicion_of_name
from espflock.data.notes import Notes, listed
from espflock.data.sheet import MissingColumnError, Sheet, read_sheets
from espflock.errors import UserError, check_range
from espflock.sim.peripherals import Recording

USUAL_RATE = 25.0  # that of examples/accelerometer/record.py
_FASTEST_RATE = 1000
_ACCELERATIONS = ("a", "acc_", "acc", "accel_", "accel", "")  # before x, y and z
_ROTATIONS = ("w", "g", "gyro_", "gyro", "gyr_", "gyr")
_IN_G = {"g": 1, "m/s2": 1 / 9.80665, "mg": 0.001}
_IN_DEGREES = {"rad/s": 180 / math.pi, "deg/s": 1}
# From the MPU-6050's register map, for each of its four ranges.
_COUNTS_A_G = (16384, 8192, 4096, 2048)
_COUNTS_A_DEGREE = (131, 65.5, 32.8, 16.4)
_MOST_USUAL_G = 4  # nothing that is carried or worn stays above it
_MOST_DEGREES = 2001  # a second
_MOST_VOLTS = 3.6


def read_motion(
    path: str | Path, channels: Sequence[str] = (), units: Sequence[str] = (), rate: float | None = None
) -> Recording:
    """Of a file, or of a folder's files end to end. `channels` names three accelerations, or six columns."""
    if len(channels) not in (0, 3, 6):
        raise UserError(
            "--channels names the x, y and z of acceleration, and then, if any, those of rotation."
        )
    if unknown := [unit for unit in units if unit not in _IN_G | _IN_DEGREES]:
        raise UserError(f"There is no unit {listed(unknown)}. Choose from {listed([*_IN_G, *_IN_DEGREES])}.")
    notes = Notes()
    try:
        sheets = read_sheets(Path(path), channels or [name + "x" for name in _ACCELERATIONS], notes)
        values = np.concatenate([_motion(sheet, channels) for sheet in sheets])
    except MissingColumnError as error:
        raise UserError(f"{error}\nName the columns of acceleration and rotation with --channels.") from None
    for unit in dict.fromkeys(units):
        values[:, :3] *= _IN_G.get(unit, 1)
    values[:, 3:] *= _IN_DEGREES["deg/s" if "deg/s" in units else "rad/s"]
    if (usual := np.median(np.linalg.norm(values[:, :3], axis=1))) > _MOST_USUAL_G:
        raise UserError(f"{path} would hold the sensor at {usual:,.1f} g. Give --units m/s2 or --units mg.")
    if (fastest := np.abs(values[:, 3:]).max()) > _MOST_DEGREES and "deg/s" not in units:
        raise UserError(
            f"{path} would turn the sensor by {fastest:,.0f} degrees a second, and it measures 2,000. "
            "Give --units deg/s."
        )
    scales = np.repeat(np.column_stack([_COUNTS_A_G, _COUNTS_A_DEGREE]), 3, axis=1)  # (ranges, 6)
    counts = np.clip(np.rint(values[:, None] * scales), -32768, 32767)
    return Recording(
        counts.astype(">i2").tobytes(), len(values), _rate(sheets[0], rate), (*notes.sentences(),)
    )


def read_voltages(path: str | Path, column: str, rate: float | None = None) -> Recording:
    sheets = read_sheets(Path(path), [column], notes := Notes())
    played = voltages(np.concatenate([sheet.numbers([column]) for sheet in sheets]), _rate(sheets[0], rate))
    return dataclasses.replace(played, notes=(*notes.sentences(),))


def voltages(volts: ArrayLike, rate: float = USUAL_RATE) -> Recording:
    values = np.ravel(np.asarray(volts, np.float64))
    for extreme in (values.min(), values.max()):
        check_range("A pin's voltage", float(extreme), 0, _MOST_VOLTS)
    return Recording(np.rint(values * 1e6).astype("=i4").tobytes(), len(values), rate)


def _motion(sheet: Sheet, channels: Sequence[str]) -> NDArray[np.float64]:
    """(rows, 6). Without a gyroscope, nothing turns."""
    channels = channels or _axes(sheet, _ACCELERATIONS) + _axes(sheet, _ROTATIONS)
    return np.pad(sheet.numbers(channels), ((0, 0), (0, 6 - len(channels))))


def _axes(sheet: Sheet, prefixes: Sequence[str]) -> list[str]:
    triples = ([prefix + axis for axis in "xyz"] for prefix in prefixes)
    return next((names for names in triples if any(map(sheet.has, names))), [])


def _rate(sheet: Sheet, given: float | None) -> float:
    """Between 1 and 1,000 samples a second, a clock's step shows whether it counts s, ms, us or ns."""
    if given is not None:
        check_range("--rate", given, 0.01, _FASTEST_RATE)
        return given
    for name in sheet.names:
        if len(sheet) > 1 and "time" in (suspicion_of_name(name) or ""):
            try:
                step = float(np.median(np.diff(sheet.numbers([name])[:, 0])))
            except UserError as error:
                raise UserError(f"{error}\nOr give the samples a second with --rate.") from None
            if step > 0 and step != 1:  # which is a counter's
                return float(f"{1000 ** (1 - (math.log(step, 1000) + 1e-6) % 1):.4g}")
    return USUAL_RATE
