"""A first look at a table, when no model says yet which columns are features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from espflock.data.bookkeeping import suspicion_of_name, suspicion_of_values
from espflock.data.grids import name_key
from espflock.data.numbers import SEPARATOR
from espflock.data.sheet import Sheet, quoted, read_sheets
from espflock.data.tables import Samples
from espflock.errors import UserError
from espflock.units import command_text


def survey(
    path: str | Path, label: str, group: str | None, ignore: Sequence[str], keep: Sequence[str]
) -> Samples:
    """Every other named column is measured. One that seems to be bookkeeping must be in `keep`."""
    keys = [label, *([group] if group else [])]
    if group and name_key(group) == name_key(label):
        raise UserError(
            f"--label and --group are both {quoted(label)}.\nGive --group who or what recorded a row."
        )
    sheets = read_sheets(Path(path), [*keys, *ignore, *keep])
    for sheet in sheets:
        sheet.require(keys)
    for name in (*ignore, *keep):
        if not any(sheet.has(name) for sheet in sheets):
            sheets[0].require([name])
    columns = _measured(sheets, set(map(name_key, (*keys, *ignore))))
    if not columns:
        raise UserError(f"{path} has no column left to learn from.\nGive --ignore fewer.")
    kept = set(map(name_key, keep))
    doubted = {name: place for place, name in enumerate(columns) if name_key(name) not in kept}
    reasons = {name: reason for name in doubted if (reason := suspicion_of_name(name))}
    reasons |= {name: "holds no numbers" for name in doubted if sheets[0].is_text(name)}
    _refuse(path, reasons, ignore)
    samples = Samples(path, sheets, columns, label, group)
    rows = samples.rows
    codes = {"label": rows.labels, "group": np.unique(rows.groups, return_inverse=True)[1]}
    reasons = {
        name: reason
        for name, at in doubted.items()
        if (reason := suspicion_of_values(rows.values[:, at], codes))
    }
    _refuse(path, reasons, ignore)
    return samples


def _measured(sheets: list[Sheet], left_out: set[str]) -> tuple[str, ...]:
    """A column without a name, such as the index that pandas writes, is none, and nor is an empty one."""
    spellings: dict[str, list[str]] = {}
    for sheet in sheets:
        own: dict[str, list[str]] = {}
        for place, name in enumerate(sheet.names):
            if name and name_key(name) not in left_out and sheet.column(place).strip(SEPARATOR + " "):
                own.setdefault(name_key(name), []).append(name)
        spellings |= {key: names for key, names in own.items() if key not in spellings}
    return tuple(name for names in spellings.values() for name in names)


def _refuse(path: str | Path, reasons: dict[str, str], ignore: Sequence[str]) -> None:
    if reasons:
        causes = "".join(f"\n  {quoted(name)} {reason}" for name, reason in reasons.items())
        option = command_text("--ignore", ",".join([*ignore, *reasons])).removeprefix("espflock ")
        raise UserError(
            f"Some columns of {path} seem to be no measurements:{causes}\n"
            "A model that learns from a time or an id looks good here and fails on a board.\n"
            f"Leave them out with {option}, or name a real measurement in --keep."
        )
