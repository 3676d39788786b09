"""The monitor's lines and table: live on a terminal, plain when piped."""

from typing import Self, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from espflock.cli import output
from espflock.cluster.monitor import Event, MonitorObserver, Row
from espflock.units import size_text

_MARKS = {"text": "|", "frame": ">", "heartbeat": ">", "note": "*"}  # a board cannot print a false note
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue", "red")
_HEADINGS = ("Board", "Port", "State", ">Beats", ">Load", ">Free", ">Resent", ">Refused")
_LABEL = 17  # a MAC
_BESIDE_PORT = 65  # columns


def _shortened(text: str, width: int) -> str:
    """Keeps both ends."""
    head = (width - 2) // 2
    return text if len(text) <= width else f"{text[:head]}..{text[head + 2 - width :]}"


class MonitorView(MonitorObserver):
    def __init__(self, console: Console, log: TextIO | None) -> None:
        self._console, self._log = console, log
        self._colours: dict[str, str] = {}
        self._lines: list[Text] = []
        self._rows: list[Row] = []
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._live.stop()
        self._print_lines()
        if self._rows and error is None:
            self._console.print("", self._table())

    def event(self, event: Event) -> None:
        colour = self._colours.setdefault(event.board, _COLOURS[len(self._colours) % len(_COLOURS)])
        label, mark = output.printable(event.name or event.board), _MARKS[event.kind]
        for line in output.printable(event.text.replace("\r\n", "\n")).split("\n"):
            if self._log:
                print(event.time.isoformat(timespec="milliseconds"), label, mark, line, file=self._log)
            self._lines.append(
                Text.assemble(
                    (f"{event.time:%H:%M:%S} ", "dim"),
                    (f"{_shortened(label, _LABEL):{_LABEL}} {mark} ", colour),
                    (line, "" if event.kind == "text" else "dim"),
                )
            )

    def table(self, rows: list[Row]) -> None:
        self._rows = rows
        self._print_lines()
        if self._live.is_started:
            self._live.update(Group("", self._table(), Text("Ctrl-C stops.", "dim")), refresh=True)

    def _print_lines(self) -> None:
        """In batches, since each print draws the table again."""
        lines, self._lines = self._lines, []
        if lines:
            self._console.print(Text("\n").join(lines), soft_wrap=True)

    def _table(self) -> Table:
        built = output.table(_HEADINGS, map(self._cells, self._rows))
        built.padding = (0, 1, 0, 0)
        return built

    def _cells(self, row: Row) -> tuple[object, ...]:
        via = "via " * row.relayed
        room = max(self._console.width - _BESIDE_PORT - len(via), 6)
        known = (
            row.name or row.mac or "?",
            via + _shortened(row.port.removeprefix("/dev/"), room),
            row.state,
        )
        if row.load is None or row.free is None:
            return known
        return (*known, row.heartbeats, f"{row.load:.0%}", size_text(row.free), row.resends, row.damaged)
