"""How long work tells its caller what is going on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class BoardStatus:
    name: str  # the one that its owner gave it, or else its MAC
    stages: str
    state: str
    load: float  # share of the time spent computing
    free: int
    tokens: int
    mac: str = ""


class Report(Protocol):
    """Every long loop on one board calls it, because it raises once the user has pressed Ctrl-C."""

    def __call__(self, step: str, share: float | None = None) -> None: ...


def unreported(step: str, share: float | None = None) -> None:
    """A `Report` for work that nobody watches."""


class Observer:
    """Ignores everything. Override what you want to see."""

    def note(self, text: str) -> None:
        """Something that the user should read."""

    def clock(self, seconds: Callable[[], float]) -> None:
        """What to work out rates with from now on. Paced boards have a time of their own."""

    def planned(self, plan: dict[str, Any], source: str) -> None:
        """The split, before anything is uploaded."""

    def replanned(self, plan: dict[str, Any]) -> None:
        """The split after a failure, or after a board has joined."""

    def interlude(self) -> AbstractContextManager[None]:
        """Phases inside it are those of a recovery or a validation. The phase before it then goes on."""
        return nullcontext()

    def phase(self, name: str, total: int | None = None, unit: str = "tokens") -> None:
        """A new part of the work begins."""

    def advance(self, count: int, loss: float | None = None) -> None:
        """`count` more units of this phase are done."""

    def step(self, port: str, text: str, share: float | None) -> None:
        """Where flashing or deploying is, for the board that was on `port`. Any thread may call it."""

    def validated(self, validation: dict[str, Any]) -> None:
        """The held-out `loss` after a `step`, with its `epoch` and `tokens`."""

    def boards(self, statuses: list[BoardStatus]) -> None:
        """The boards' latest heartbeats, a few times a second."""

    def statistics(self, tally: dict[str, Any]) -> None:
        """After `boards`: the `recovery` and `links` of a run record, so far."""

    def text(self, piece: str) -> None:
        """The next piece of generated text."""
