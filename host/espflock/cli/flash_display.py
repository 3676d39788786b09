"""A bar for each board on a terminal, and a line for each step when piped."""

import sys
import threading

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from espflock.cli.output import printable
from espflock.progress import Observer


class FlashDisplay(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._steps: dict[str, tuple[str, float | None]] = {}
        self._live: Live | None = None
        self._lock = threading.Lock()
        self.ask = self._ask if sys.stdin and sys.stdin.isatty() else None

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def step(self, port: str, text: str, share: float | None) -> None:
        with self._lock:
            is_new = port not in self._steps or self._steps[port][0] != text
            self._steps = self._steps | {port: (text, share)}  # a new one, as another thread draws it
            if not self._console.is_terminal:
                if is_new:
                    self.note(f"{port}: {text}")
            elif not self._live:
                self._live = Live(console=self._console, get_renderable=self._render, transient=True)
                self._live.start()

    def _ask(self, question: str) -> bool:
        self.close()
        return click.confirm(printable(question), err=True)

    def close(self) -> None:
        """Hides the bars, until the next step."""
        if self._live:
            self._live.stop()
            self._live = None

    def _render(self) -> Table:
        rows = Table.grid(padding=(0, 2))
        for port, (text, share) in sorted(self._steps.items()):
            bar = ProgressBar(None if share is None else 1, share or 0, width=20)
            style = "bold yellow" if "RESET" in text else ""
            rows.add_row(Text(printable(port)), bar, f"{share:4.0%}" if share else " " * 4, Text(text, style))
        return rows
