"""What a page is made of. Each block is drawn by the macro of its name in templates/blocks.html."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Point = tuple[float, float]
Values = Sequence[float | None] | NDArray[np.float64]

_MOST_POINTS = 500
_MOST_DOTS = 40
_TICKS = 5


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Figures:
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Passages:
    texts: dict[str, str]  # by heading


@dataclass(frozen=True)
class Bar:
    """A cell of a table."""

    share: float
    text: str


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]  # one that starts with `>` gives a column of numbers
    rows: Sequence[Sequence[str | Bar]]
    title: str = ""


@dataclass(frozen=True)
class Facts:
    facts: dict[str, str]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    colour: int = 0  # of the style sheet's series
    # A dotted line has a dot at each point, and a scattered one only the dots.
    style: Literal["solid", "faint", "dashed", "dotted", "scattered"] = "solid"

    @property
    def dots(self) -> Sequence[Point]:
        few = self.style == "dotted" and len(self.points) <= _MOST_DOTS
        return self.points if few or self.style == "scattered" or len(self.points) == 1 else ()


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def spanning(cls, values: Sequence[float], whole: bool = False, widen: bool = True) -> "Axis":
        """With ticks at round numbers. `widen` moves both ends out to a tick."""
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-6):
            high = low + (abs(low) or 1)
        rough = (high - low) / _TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(power * times for times in (1, 2, 5, 10) if power * times >= rough), whole)
        if widen:
            low, high = step * math.floor(round(low / step, 9)), step * math.ceil(round(high / step, 9))
        counts = range(math.ceil(round(low / step, 9)), math.floor(round(high / step, 9)) + 1)
        return cls(low, high, {count * step: _tick_text(count * step, step) for count in counts})

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Chart:
    """Of lines. Places are percentages, so that it fits any width and its labels keep their size."""

    title: str
    across: str  # what x counts, in whole numbers
    lines: Sequence[Line]
    marks: Sequence[tuple[float, str]] = ()  # moments on x, with their names
    includes: Sequence[float] = ()  # values that y reaches whatever the lines do
    begins: float = 0  # on x
    small: bool = False

    def axes(self) -> tuple[Axis, Axis]:
        """A faint line's outliers leave the chart, so that they do not flatten the other lines."""
        xs = [x for line in self.lines for x, _ in line.points]
        ys: list[float] = []
        for line in self.lines:
            values = [y for _, y in line.points]
            ys += np.percentile(values, (10, 90)).tolist() if line.style == "faint" else values
        across = Axis.spanning([self.begins, *xs, *(x for x, _ in self.marks)], whole=True, widen=False)
        return across, Axis.spanning([*ys, *self.includes])


Block = Note | Figures | Passages | Table | Facts | Chart


def points(xs: Values, ys: Values) -> list[Point]:
    """Those that can be drawn. A long series becomes the means of equal stretches."""
    known = np.array([xs, ys], float).T
    known = known[np.isfinite(known).all(axis=1)]
    if len(known) > _MOST_POINTS:
        known = np.array([part.mean(axis=0) for part in np.array_split(known, _MOST_POINTS)])
    return [(x, y) for x, y in known.tolist()]


def _tick_text(value: float, step: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if value and step >= size:
            return f"{value / size:g}{letter}"
    return f"{value:,.{max(0, -math.floor(math.log10(step)))}f}"
