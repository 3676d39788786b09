"""A first look at a table, when no model says yet which columns are features."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from espflock.data.bookkeeping import is_unnamed_measurement, suspicion_of_name, suspicion_of_values
from espflock.data.grids import name_key
from espflock.data.labels import label_key, prefix
from espflock.data.notes import Notes, listed, quoted
from espflock.data.sheet import Sheet, read_sheets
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
    notes = Notes()
    sheets = read_sheets(Path(path), [*keys, *ignore, *keep], notes)
    for sheet in sheets:
        sheet.require(keys)
    for name in (*ignore, *keep):
        if not any(sheet.has(name) for sheet in sheets):
            sheets[0].require([name])
    columns = _measured(sheets, set(map(name_key, (*keys, *ignore))), notes)
    if not columns:
        raise UserError(f"{path} has no column left to learn from.\nGive --ignore fewer.")
    kept = set(map(name_key, keep))
    doubted = {name: place for place, name in enumerate(columns) if name_key(name) not in kept}
    reasons = {name: reason for name in doubted if (reason := suspicion_of_name(name))}
    texts = {name: cell for name in columns if (cell := sheets[0].first_text(name))}
    _refuse(path, reasons, texts, ignore)
    samples = Samples(path, sheets, columns, label, group, notes)
    if name_key(label) == "file" and sheets[0].place(label) is None:
        _check_file_labels(samples.labels)
    rows = samples.rows
    codes = {"label": rows.labels, "group": np.unique(rows.groups, return_inverse=True)[1]}
    reasons = {
        name: reason
        for name, at in doubted.items()
        if (reason := suspicion_of_values(rows.values[:, at], codes))
    }
    _refuse(path, reasons, {}, ignore)
    return samples


def _measured(sheets: list[Sheet], left_out: set[str], notes: Notes) -> tuple[str, ...]:
    spellings: dict[str, list[str]] = {}
    for sheet in sheets:
        own: dict[str, list[str]] = {}
        for place, name in enumerate(sheet.names):
            if name_key(name) in left_out:
                continue
            if sheet.is_empty(place):
                notes.add("Columns with no values are left out", *[quoted(name)] * bool(name))
            elif name:
                own.setdefault(name_key(name), []).append(name)
            elif is_unnamed_measurement(sheet, place):
                before = next((f", after {quoted(each)}," for each in sheet.names[place::-1] if each), "")
                raise UserError(
                    f"{sheet.source}: column {place + 1}{before} holds numbers and has no name.\n"
                    "Give it a name of its own, also under a merged cell, or remove it."
                )
            else:
                notes.add("Columns with no name are left out", sheet.column_text(place))
        spellings |= {key: names for key, names in own.items() if key not in spellings}
    return tuple(name for names in spellings.values() for name in names)


def _check_file_labels(labels: Sequence[str]) -> None:
    files = Counter(label_key(prefix(label)) for label in labels)
    if len(files) > 1 and min(files.values()) > 1:
        prefixes = list({label_key(prefix(label)): prefix(label) for label in labels}.values())
        raise UserError(
            f"--label file makes {len(labels):,} classes, such as {listed(labels[:2])}.\n"
            f"Give --label prefix for the {len(files):,} that their names begin with: {listed(prefixes)}. "
            "If each file is a class, put it in a folder of its own and give --label folder."
        )


def _refuse(path: str | Path, reasons: dict[str, str], texts: dict[str, str], ignore: Sequence[str]) -> None:
    """`texts` has a cell of each column that holds no numbers."""
    reasons = reasons | {name: f"holds no numbers, but {quoted(cell)}" for name, cell in texts.items()}
    if reasons:
        causes = "".join(f"\n  {quoted(name)} {reason}" for name, reason in reasons.items())
        option = command_text("--ignore", ",".join([*ignore, *reasons])).removeprefix("espflock ")
        cures = ["name it in --keep"] * (len(reasons) > len(texts))
        cures += ["write its cells as plain numbers, with no unit"] * bool(texts)
        raise UserError(
            f"Some columns of {path} seem to be no measurements:{causes}\n"
            "A model that learns from a time or an id looks good here and fails on a board.\n"
            f"Leave them out with {option}. If one is a measurement, {', or '.join(cures)}."
        )
