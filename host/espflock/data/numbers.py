"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

SEPARATOR = "\0"  # between the cells of a column, which is kept as one text; no table holds it
LARGEST = 1e30  # leaves a board's single precision room to scale it

_PLAIN = re.compile(r"[-+0-9eE \0.]*")
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_OTHER = {".": ",", ",": "."}
# Where the mark cannot be one that sets off thousands.
_DECIMAL = {
    mark: re.compile(
        rf"[{mark}](?:(?![0-9]{{3}}(?![0-9eE]))|(?<![1-9].)(?<![0-9]0.)"
        rf"|(?<=[0-9]{{4}}.)|(?<=[{other} '][0-9]{{3}}.))"
    )
    for mark, other in _OTHER.items()
}
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?([0-9]*|[1-9][0-9]{{0,2}}([{other} '][0-9]{{3}})+)([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}


def decimal_mark(columns: Iterable[str], delimiter: str | None) -> str | None:
    """The one that most cells prove. None if that matters and cells such as `1,234` are all there is."""
    text = SEPARATOR.join(columns)
    present = [mark for mark in _OTHER if mark in text]
    if len(present) > 1:
        proofs = {mark: len(_DECIMAL[mark].findall(text)) for mark in present}
        return max(present, key=proofs.__getitem__) if any(proofs.values()) else None
    usual = "," if delimiter == ";" else "."
    if present in ([], [usual]):
        return usual
    return present[0] if _DECIMAL[present[0]].search(text) else None


def parse(column: str, mark: str) -> NDArray[np.float64]:
    """NaN where a cell is no number."""
    if mark == "." or "." not in column:
        plain = column.replace(mark, ".")
        if _PLAIN.fullmatch(plain):
            with contextlib.suppress(ValueError):
                return np.array(plain.split(SEPARATOR), np.float64)
    return np.array([_number(cell.strip(), mark) for cell in column.translate(_SIGNS).split(SEPARATOR)])


def _number(cell: str, mark: str) -> float:
    if _WRITTEN[mark].fullmatch(cell):
        with contextlib.suppress(ValueError):
            return float(re.sub(f"[{_OTHER[mark]} ']", "", cell).replace(mark, "."))
    return np.nan
