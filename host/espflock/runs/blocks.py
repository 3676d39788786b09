"""What a page is made of. Each block is drawn by the macro of its name in templates/blocks.html."""

from collections.abc import Sequence
from dataclasses import dataclass

from espflock.runs.chart import Chart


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


Block = Note | Figures | Passages | Table | Facts | Chart
