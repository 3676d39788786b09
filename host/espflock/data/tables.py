"""A table of features, or raw recordings, into rows."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock.data.bookkeeping import check_rates, recording_starts, table_moments
from espflock.data.labels import known_spellings, spellings
from espflock.data.notes import Notes, listed, quoted
from espflock.data.rows import TABLE_OVERLAP, Rows, natural
from espflock.data.sheet import Sheet, read_sheets
from espflock.errors import UserError

ALL = "all"  # the one group of rows without a group column
MAX_VALUES = 25_000_000  # of the windows' features; 200 MB
LONGEST_NAME = 100  # characters of a label or a group

_MOST_SPELLINGS = 10_000  # of labels; far more than any model has


class Window(Protocol):
    @property
    def length(self) -> int: ...
    @property
    def hop(self) -> int: ...
    def rows(self, samples: ArrayLike) -> NDArray[np.int64]: ...


def read_samples(
    path: str | Path, columns: Sequence[str], label: str, group: str | None, labels: Sequence[str]
) -> "Samples":
    """Of a file or a folder, for a model that has these `columns` and `labels`."""
    needed, notes = [label, *([group] if group else []), *columns], Notes()
    sheets = read_sheets(Path(path), needed, notes)
    for sheet in sheets:
        sheet.require(needed)
        unused = (sheet.column_text(place) for place in sheet.others(needed) if not sheet.is_empty(place))
        notes.add("Columns that are no inputs of the model", *unused)
    return Samples(path, sheets, columns, label, group, notes, labels)


class Samples:
    """The rows as the files have them. Without `labels`, the classes are those in the column `label`."""

    def __init__(
        self,
        path: str | Path,
        sheets: list[Sheet],
        columns: Sequence[str],
        label: str,
        group: str | None,
        notes: Notes,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.path, self.sheets, self.columns, self.notes = path, sheets, columns, notes
        self.keys = [label, *([group] if group else [])]
        self.edges = np.cumsum([0, *map(len, sheets)])  # each sheet's first row, and the end
        written = self._names(label, "label")
        if (count := len(set(written))) > _MOST_SPELLINGS:
            raise UserError(
                f"Column {quoted(label)} of {path} has {count:,} values, too many for labels.\n"
                "Check that it is the column that names each row's class."
            )
        usual = spellings(written) if labels is None else known_spellings(written, labels)
        self.labels = tuple(sorted(set(usual.values()), key=natural) if labels is None else labels)
        if unknown := next((name for name in written if name not in usual), None):
            cure = f"Its labels are {listed(self.labels)}. Use one of them, or pretrain with the new one."
            sheet, row = self.locate(written.index(unknown))
            raise sheet.fault(row, label, f"the model has no label {quoted(unknown)}.\n{cure}")
        index = {name: place for place, name in enumerate(self.labels)}
        indices = np.array([index[name] for name in self._respelled(written, usual)], np.int64)
        groups = self._names(group, "group") if group else [ALL] * len(written)
        values = np.concatenate([sheet.numbers(columns) for sheet in sheets])
        self.rows = Rows(values, indices, np.array(self._respelled(groups, spellings(groups))))

    def locate(self, row: int) -> tuple[Sheet, int]:
        place = int(np.searchsorted(self.edges, row, "right")) - 1
        return self.sheets[place], row - int(self.edges[place])

    def row_text(self, row: int) -> str:
        sheet, own = self.locate(row)
        return sheet.row_text(own)

    def note_cells(self, change: str, chosen: NDArray[np.bool_]) -> None:
        """`chosen` has the shape of the values."""

        def text(row: int, place: int) -> str:
            cell = f"{self.rows.values[row, place]:g} in {self.row_text(row)}"
            return f"{cell}, column {quoted(self.columns[place])}"

        self.notes.add_first(change, itertools.starmap(text, np.argwhere(chosen)), int(chosen.sum()))

    def _names(self, column: str, kind: str) -> list[str]:
        names = list(itertools.chain(*(sheet.texts(column, kind) for sheet in self.sheets)))
        if len(longest := max(names, key=len)) > LONGEST_NAME:
            sheet, row = self.locate(names.index(longest))
            cure = "Shorten it, or look for a stray double quote."
            raise sheet.fault(row, column, f"the {kind} has over {LONGEST_NAME} characters.\n{cure}")
        return names

    def _respelled(self, names: list[str], usual: dict[str, str]) -> list[str]:
        changed = [
            f"{quoted(name)} as {quoted(usual[name])}" for name in sorted(usual) if usual[name] != name
        ]
        self.notes.add("Names that differ only in case, spacing or punctuation are read as one", *changed)
        kept = set(usual.values())
        pairs = sorted(name for name in kept if name.isupper() and name.lower() in kept)
        self.notes.add("Read as two names, as in handwriting", *(listed([n, n.lower()]) for n in pairs))
        return [usual[name] for name in names]


def rows_of(samples: Samples, window: Window | None) -> Rows:
    if window:
        return _windows(samples, window)
    rows, moments, first = samples.rows, [], 0
    groups = np.split(rows.groups, samples.edges[1:-1])
    for sheet, own in zip(samples.sheets, groups, strict=True):
        moments.append(first + table_moments(sheet, samples.columns, own, TABLE_OVERLAP))
        first = int(moments[-1].max()) + 1
    return Rows(rows.values, rows.labels, rows.groups, np.concatenate(moments))


def _windows(samples: Samples, window: Window) -> Rows:
    rows = samples.rows
    starts = np.concatenate(
        [recording_starts(each, [*samples.columns, *samples.keys], window.length) for each in samples.sheets]
    )
    starts[1:] |= (rows.labels[1:] != rows.labels[:-1]) | (rows.groups[1:] != rows.groups[:-1])
    firsts = np.flatnonzero(starts)
    lengths = np.diff(firsts, append=len(rows))
    counts = np.maximum((lengths - window.length) // window.hop + 1, 0)
    if not counts.any():
        raise UserError(
            f"No recording in {samples.path} fills a window of {window.length:,} samples: the longest has "
            f"{lengths.max():,}.\nA recording ends where the label, the group or an id changes, and where "
            "the time jumps. Record for longer, or pretrain with a shorter --window."
        )
    if counts.sum() * window.rows(rows.values[:0]).shape[1] > MAX_VALUES:
        raise UserError(
            f"The {counts.sum():,} windows of {samples.path} are over the limit of {MAX_VALUES:,} values.\n"
            "Give a part of it, or pretrain with a longer --hop."
        )
    short = counts == 0
    change = f"Recordings shorter than a window are left out, with {lengths[short].sum():,} samples in all"
    samples.notes.add_first(change, map(samples.row_text, firsts[short]), int(short.sum()))
    firsts, lengths, counts = (each[counts > 0] for each in (firsts, lengths, counts))
    spans = np.split(np.column_stack([firsts, firsts + lengths]), firsts.searchsorted(samples.edges[1:-1]))
    own_spans = [each - edge for each, edge in zip(spans, samples.edges[:-1], strict=True)]
    check_rates(samples.sheets, samples.columns, own_spans)
    values = [
        window.rows(rows.values[first:end]) for first, end in zip(firsts, firsts + lengths, strict=True)
    ]
    overlap = (window.length - 1) // window.hop
    moments = np.arange(counts.sum()) + overlap * np.repeat(np.arange(len(counts)), counts)
    labels, groups = np.repeat(rows.labels[firsts], counts), np.repeat(rows.groups[firsts], counts)
    return Rows(np.concatenate(values).astype(np.float64), labels, groups, moments, overlap)
