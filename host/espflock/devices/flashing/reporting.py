"""How the work on one board says where it is."""

from typing import Protocol

from espflock.progress import Observer


class Report(Protocol):
    """Every long loop calls it, because it raises once the user has pressed Ctrl-C."""

    def __call__(self, step: str, share: float | None = None) -> None: ...


class FlashObserver(Observer):
    def step(self, port: str, text: str, share: float | None) -> None:
        """Where the board that was on `port` is now. Called from that board's own thread."""


def unreported(step: str, share: float | None = None) -> None:
    """A `Report` for work that nobody watches."""
