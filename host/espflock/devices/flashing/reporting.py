"""How the work on one board says where it is."""

from typing import Protocol


class Report(Protocol):
    """Every long loop calls it, because it raises once the user has pressed Ctrl-C."""

    def __call__(self, step: str, share: float | None = None) -> None: ...
