"""Progress on stderr: live on a terminal, plain lines when piped."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from espflock.cli import output
from espflock.defaults import MODES
from espflock.progress import BoardStatus, Observer
from espflock.runs.conclusions import answer_texts, right_text
from espflock.units import duration_text, size_text
from flockcore.membership import ALIVE

_PLAIN_LINE_S = 5
_HEADINGS = ("Board", "Name or MAC", "Stages", "State", ">Load", ">Free", ">Tokens")
_BESIDE_STAGES = 63  # columns


def _fitted(stages: str, width: int) -> str:
    """The plan above has them all."""
    return stages if len(stages) <= width else re.sub("(, | to ).*", " ..", stages)


class _Phases(Observer):
    """Notes, and how far the present phase has come."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._spinner = Spinner("line")
        self._seconds: Callable[[], float] = time.monotonic
        self._begin("", None, "")

    def note(self, text: str) -> None:
        self._console.print(Text(output.printable(text)), soft_wrap=True)

    def _begin(self, name: str, total: int | None, unit: str) -> None:
        self._name, self._total, self._unit = name, total, unit
        self._done = 0
        self._loss: float | None = None
        self._started = self._printed_at = time.monotonic()
        self._started_on_boards = self._seconds()

    def phase(self, name: str, total: int | None = None, unit: str = "tokens") -> None:
        self._begin(name, total, unit)
        if not self._console.is_terminal:
            self.note(name)

    def advance(self, count: int, loss: float | None = None) -> None:
        self._done += count
        self._loss = loss
        if not self._console.is_terminal and time.monotonic() - self._printed_at > _PLAIN_LINE_S:
            self._printed_at = time.monotonic()
            self.note(f"  {self._figures()}")

    def _figures(self) -> str:
        done, total = self._done, self._total or 0
        rate = done / max(self._seconds() - self._started_on_boards, 1e-3)
        if self._unit == "bytes":
            parts = [f"{size_text(done)} of {size_text(total)}", f"{size_text(rate)}/s"]
        else:
            parts = [f"{done:,}/{total:,}", f"{rate:.0f} {self._unit}/s"]
        if self._loss is not None:
            parts.insert(1, f"loss {self._loss:.2f}")
        if done:
            parts.append(f"{duration_text((total - done) / done * (time.monotonic() - self._started))} left")
        return "  ".join(parts)

    def _line(self) -> Table:
        line = Table.grid(padding=(0, 1))
        if self._total:
            line.add_row(
                Text(self._name), ProgressBar(self._total, self._done, width=16), Text(self._figures())
            )
        else:
            line.add_row(self._spinner, Text(self._name))
        return line


class Display(_Phases):
    def __init__(self, stream_text: bool) -> None:
        super().__init__()
        self._stream_text = stream_text
        self._statuses: list[BoardStatus] = []
        self._numbers: list[int] = []  # the plan's, in the order of the statuses
        self._speedup, self._has_chip_speed, self._planned = 1.0, False, False
        self._footer = ""
        self.live = self._new_live()

    def _new_live(self) -> Live:
        return Live(console=self._console, get_renderable=self._render, transient=True, redirect_stdout=False)

    @contextlib.contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Brings the live view back on a terminal, until text comes."""
        self._begin(name, None, "")
        self.live = self._new_live()  # the last one would first erase as many lines as it had
        with self.live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def clock(self, seconds: Callable[[], float]) -> None:
        self._seconds = seconds

    def planned(self, plan: dict[str, Any], source: str) -> None:
        self.note(f"Found {len(plan['shards']) + len(plan['left_out'])} {source} board(s).")
        self._has_chip_speed = source != "virtual"
        self.replanned(plan)

    @contextlib.contextmanager
    def interlude(self) -> Iterator[None]:
        before = (self._name, self._total, self._unit, self._done, self._started, self._started_on_boards)
        try:
            yield
        finally:
            self._name, self._total, self._unit, self._done, self._started, self._started_on_boards = before

    def replanned(self, plan: dict[str, Any]) -> None:
        self._numbers = [shard["board"] for shard in plan["shards"]]
        self._statuses, self._planned = [], True
        self._speedup = plan["estimate"]["speedup"]
        if not MODES[plan["mode"]].splits:
            self.note(f"Mode: {plan['mode']}.")
        self._console.print(output.plan_table(plan))
        self.note(output.estimate_text(plan))

    def validated(self, validation: dict[str, Any]) -> None:
        if validation.get("exact_match") is not None:
            when = f"after {validation['tokens']:,} tokens" if validation["step"] else "before training"
            right = right_text(validation["exact_match"], validation["questions"])
            self.note(f"Held-out answers {when}: {right} right, at a loss of {validation['loss']:.3f}.")
            for wrong in validation.get("wrong_answers", ()):
                question, answer, expected = map(output.brief, answer_texts(wrong))
                self.note(f'  Wrong: "{question}" gets "{answer}", and not "{expected}".')
        elif validation.get("accuracy") is None:
            self.note(f"Held-out loss {validation['loss']:.3f} after {validation['tokens']:,} tokens.")
        else:
            self.note(f"Held-out accuracy {validation['accuracy']:.1%} after {validation['step']} round(s).")

    def boards(self, statuses: list[BoardStatus]) -> None:
        if not self._planned:  # in rounds, every board serves
            self._numbers = list(range(len(statuses)))
        if not self._statuses and not self._console.is_terminal:
            for number, status in zip(self._numbers, statuses, strict=False):
                self.note(f"Board {number} is {status.name}.")
        self._statuses = statuses

    def statistics(self, tally: dict[str, Any]) -> None:
        alive = [status for status in self._statuses if status.state == ALIVE]
        speedup = f"; speedup {self._speedup:.2f} estimated" if self._planned else ""
        if self._has_chip_speed:  # boards that compute side by side, on average
            speedup += f", {sum(status.load for status in alive):.2f} now"
        self._footer = f"{len(alive)} of {len(self._statuses)} alive{speedup}\n{output.tally_text(tally)}"

    def text(self, piece: str) -> None:
        if self._stream_text:
            self.live.stop()
            output.say(piece, nl=False)

    def _render(self) -> RenderableType:
        line = self._line()
        if not self._statuses:
            return line
        rows = (
            (
                number,
                status.name,
                _fitted(status.stages, self._console.width - _BESIDE_STAGES),
                status.state,
                f"{status.load:.0%}",
                size_text(status.free),
                status.tokens,
            )
            for number, status in zip(self._numbers, self._statuses, strict=False)
        )
        return Group(line, output.table(_HEADINGS, rows), *[Text(self._footer)] * bool(self._footer))


@contextlib.contextmanager
def display(stream_text: bool = False) -> Iterator[Display]:
    shown = Display(stream_text)
    with shown.live if shown.live.console.is_terminal else contextlib.nullcontext():
        yield shown


class FlashDisplay(_Phases):
    """A bar for each board on a terminal, and a line for each step when piped."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[str, tuple[str, float | None]] = {}
        self._live: Live | None = None
        self._lock = threading.Lock()
        self.ask = self._ask if sys.stdin and sys.stdin.isatty() else None

    def step(self, port: str, text: str, share: float | None) -> None:
        with self._lock:
            self._begin("", None, "")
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
        return click.confirm(output.printable(question), err=True)

    def close(self) -> None:
        """Hides the bars, until the next step."""
        if self._live:
            self._live.stop()
            self._live = None

    def _render(self) -> RenderableType:
        rows = Table.grid(padding=(0, 2))
        for port, (text, share) in sorted(self._steps.items()):
            bar = ProgressBar(None if share is None else 1, share or 0, width=20)
            style = "bold yellow" if "RESET" in text else ""
            rows.add_row(
                Text(output.printable(port)), bar, f"{share:4.0%}" if share else " " * 4, Text(text, style)
            )
        return Group(rows, self._line()) if self._name else rows
