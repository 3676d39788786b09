"""How the work on one board says where it is, and how it ended."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

from espflock.errors import RunError, UserError
from espflock.progress import Observer


class Report(Protocol):
    """Every long loop calls it, because it raises once the user has pressed Ctrl-C."""

    def __call__(self, step: str, share: float | None = None) -> None: ...


def unreported(step: str, share: float | None = None) -> None:
    """A `Report` for work that nobody watches."""


class _InterruptedError(BaseException):
    pass


class BoardWork:
    """Flashing, deploying or pulling, on the board that was on `port`. With a `status`, it has ended."""

    status: str | None = None
    error: str | None = None
    began = False  # to change the board, so that a refusal now counts as a failure

    def __init__(self, port: str, observer: Observer) -> None:
        self.port, self.observer = port, observer
        self.interrupted = threading.Event()

    def report(self, step: str, share: float | None = None) -> None:
        if self.interrupted.is_set():
            raise _InterruptedError
        self.observer.step(self.port, step, share)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An error ends the work on this board alone."""
        try:
            yield
        except (UserError, RunError, OSError) as error:
            self.error = str(error)
            self.end("refused" if isinstance(error, UserError) and not self.began else "failed")

    def end(self, status: str) -> None:
        if not self.status:
            self.status = status
            self.report(status.capitalize(), float(not self.error and status != "skipped"))
