"""A table of features, or raw recordings, into rows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock.data.bookkeeping import recording_starts, table_moments
from espflock.data.rows import TABLE_OVERLAP, Rows, natural
from espflock.data.sheet import Sheet, listed, quoted, read_sheets
from espflock.errors import UserError

__all__ = ["ALL", "Rows", "read_rows"]

ALL = "all"  # the one group of rows without a group column
MAX_VALUES = 25_000_000  # of the windows' features; 200 MB
LONGEST_NAME = 100  # characters of a label or a group


class Window(Protocol):
    @property
    def channels(self) -> tuple[str, ...]: ...
    @property
    def length(self) -> int: ...
    @property
    def hop(self) -> int: ...
    def rows(self, samples: ArrayLike) -> NDArray[np.int64]: ...


def read_rows(
    path: str | Path,
    *,
    features: Sequence[str],
    labels: Sequence[str],
    label_column: str,
    group_column: str | None,
    window: Window | None = None,
) -> Rows:
    """Of a file or a folder. With `window` it holds raw recordings. Other columns are passed over."""
    measured = window.channels if window else features
    needed = [label_column, *([group_column] if group_column else []), *measured]
    sheets = read_sheets(Path(path), needed)
    for sheet in sheets:
        sheet.require(needed)
    return rows_of(Samples(path, sheets, measured, label_column, group_column, labels), window)


class Samples:
    """The rows as the files have them. Without `labels`, they are those that occur."""

    def __init__(
        self,
        path: str | Path,
        sheets: list[Sheet],
        columns: Sequence[str],
        label_column: str,
        group_column: str | None,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.path, self.sheets, self.columns = path, sheets, columns
        written = [_names(sheet, label_column, "label") for sheet in sheets]
        if labels is None:
            labels = sorted(set(_spellings(itertools.chain(*written)).values()), key=natural)
        self.labels = tuple(labels)
        indices = [
            self._indices(sheet, label_column, each) for sheet, each in zip(sheets, written, strict=True)
        ]
        if group_column:
            groups = [name for sheet in sheets for name in _names(sheet, group_column, "group")]
            spellings = _spellings(groups)
            groups = [spellings[name] for name in groups]
        else:
            groups = [ALL] * sum(map(len, sheets))
        values = np.concatenate([sheet.numbers(columns) for sheet in sheets])
        self.rows = Rows(values, np.concatenate(indices), np.array(groups))

    def _indices(self, sheet: Sheet, column: str, written: list[str]) -> NDArray[np.int64]:
        folded = Counter(label.casefold() for label in self.labels)
        loose = {each.casefold(): n for n, each in enumerate(self.labels) if folded[each.casefold()] == 1}
        exact = {label: index for index, label in enumerate(self.labels)}
        index = {text: exact.get(text, loose.get(text.casefold(), -1)) for text in set(written)}
        indices = np.array([index[text] for text in written], np.int64)
        if indices.min() < 0:
            row = int(indices.argmin())
            raise sheet.fault(
                row,
                column,
                f"the model has no label {quoted(written[row])}.\n"
                f"Its labels are {listed(self.labels)}. Use one of them, or pretrain with the new one.",
            )
        return indices


def rows_of(samples: Samples, window: Window | None) -> Rows:
    if window:
        return _windows(samples, window)
    rows, moments, first = samples.rows, [], 0
    groups = np.split(rows.groups, np.cumsum([len(sheet) for sheet in samples.sheets[:-1]], dtype=int))
    for sheet, own in zip(samples.sheets, groups, strict=True):
        moments.append(first + table_moments(sheet, samples.columns, own, TABLE_OVERLAP))
        first = int(moments[-1].max()) + 1
    return Rows(rows.values, rows.labels, rows.groups, np.concatenate(moments))


def _windows(samples: Samples, window: Window) -> Rows:
    rows = samples.rows
    starts = np.concatenate(
        [recording_starts(each, samples.columns, window.length) for each in samples.sheets]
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
    firsts, lengths, counts = (each[counts > 0] for each in (firsts, lengths, counts))
    values = [
        window.rows(rows.values[first:end]) for first, end in zip(firsts, firsts + lengths, strict=True)
    ]
    overlap = (window.length - 1) // window.hop
    moments = np.arange(counts.sum()) + overlap * np.repeat(np.arange(len(counts)), counts)
    labels, groups = np.repeat(rows.labels[firsts], counts), np.repeat(rows.groups[firsts], counts)
    return Rows(np.concatenate(values).astype(np.float64), labels, groups, moments, overlap)


def _names(sheet: Sheet, column: str, kind: str) -> list[str]:
    names = sheet.texts(column, kind)
    if len(longest := max(names, key=len)) > LONGEST_NAME:
        cause = (
            f"the {kind} has over {LONGEST_NAME} characters.\nShorten it, or look for a stray double quote."
        )
        raise sheet.fault(names.index(longest), column, cause)
    return names


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """`Walk` and `walk` both become the commoner one. Single letters keep their case, as in handwriting."""
    usual: dict[str, str] = {}
    counts = Counter(names)
    return {
        name: usual.setdefault(name.casefold() if len(name) > 1 else name, name)
        for name in sorted(counts, key=lambda name: (-counts[name], name))
    }
