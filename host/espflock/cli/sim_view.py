"""What `espflock sim` says of its boards while they run. It goes to stderr, since stdout lists the ports."""

import time

import click

from espflock.api.rehearsing import Output, VirtualCluster
from espflock.cli.output import printable
from espflock.devices.names import given_name

_Key = tuple[int, int | str]  # a board, and a pin or what else is told of

_BURST = 4  # lines about one thing before they are spaced out
_SPACING_S = 2.0
_STATES = {"on": "is on", "off": "is off", "asleep": "is in deep sleep"}
_TOLD_RESETS = ("watchdog", "panic", "brownout")


def tell(text: str) -> None:
    click.echo(printable(text), err=True)


def _pin_text(output: Output) -> str:
    if not output.pixels:
        return f"is {output.level}"
    pixels = [output.pixels[start : start + 3] for start in range(0, len(output.pixels) - 2, 3)]
    return "shows " + " ".join(f"#{red:02x}{green:02x}{blue:02x}" for green, red, blue in pixels)


class View:
    def __init__(self, boards: VirtualCluster, show_pins: bool) -> None:
        self._boards, self._show_pins = boards, show_pins
        self._told: dict[_Key, tuple[str, int]] = {}  # a state, and a count of changes
        self._busy_until: dict[_Key, float] = {}

    def refresh(self) -> None:
        boards = self._boards
        for index, (state, statistics) in enumerate(zip(boards.states(), boards.statistics(), strict=True)):
            board = f"Board {given_name(boards.macs[index]) or index}"
            self._told.setdefault((index, "power"), (_STATES["on"], 0))
            self._update((index, "power"), board, _STATES[state], 0)
            for cause in _TOLD_RESETS:
                if count := statistics.resets.count(cause):
                    self._update((index, cause), board, f"was restarted by a {cause}", count)
            for pin, output in boards.outputs(index).items() if self._show_pins else ():
                self._update((index, pin), f"{board}: pin {pin}", _pin_text(output), output.changes)

    def _update(self, key: _Key, subject: str, state: str, changes: int) -> None:
        """What changes often gets a line now and then, which counts the changes since the last."""
        now = time.monotonic()
        told, busy_until = self._told.get(key, ("", 0)), max(self._busy_until.get(key, now), now)
        if told == (state, changes) or busy_until - now > (_BURST - 1) * _SPACING_S:
            return
        self._told[key], self._busy_until[key] = (state, changes), busy_until + _SPACING_S
        missed = changes - told[1]
        tell(f"{subject} {state}" + f" ({missed:,} times since the last line)" * (missed > 1))
