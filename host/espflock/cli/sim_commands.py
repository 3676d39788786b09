"""The dialogue of `espflock sim`: commands come from stdin, and news goes to stderr.

Its stdout lists only the ports.
"""

import contextlib
import dataclasses
import os
import select
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from espflock.api import rehearsing
from espflock.cli import options
from espflock.cli.output import printable
from espflock.devices.names import given_name, mac_of
from espflock.errors import UserError, check_range

_REFRESH_S = 0.1
_LONGEST_WAIT_S = 10**6
_BURST = 4  # lines about one thing before they are spaced out
_SPACING_S = 2.0
_STATES = {"on": "is on", "off": "is off", "asleep": "is in deep sleep"}
_TOLD_RESETS = ("watchdog", "panic", "brownout")

commands = click.Group()

_Key = tuple[int, int | str]  # a board, and a pin or what else is told of


def tell(text: str) -> None:
    click.echo(printable(text), err=True)


def _pin_text(output: rehearsing.Output) -> str:
    if not output.pixels:
        return f"is {output.level}"
    pixels = [output.pixels[start : start + 3] for start in range(0, len(output.pixels) - 2, 3)]
    return "shows " + " ".join(f"#{red:02x}{green:02x}{blue:02x}" for green, red, blue in pixels)


class _View:
    """Tells what changes on the boards."""

    def __init__(self, boards: rehearsing.VirtualCluster, show_pins: bool) -> None:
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


@dataclasses.dataclass(frozen=True)
class _Target:
    boards: rehearsing.VirtualCluster
    indices: Sequence[int]
    reading: dict[str, Any]  # the `options.recording` that `sim` was started with
    view: _View

    def pins(self, name: str) -> list[tuple[int, int]]:
        """Each board's index, and its pin of that name."""
        if name.lower() == "boot":
            return [(index, self.boards.boot_button(index)) for index in self.indices]
        if not name.isdecimal():
            raise UserError(f"There is no pin {name!r}. Give its GPIO number, or `boot`.")
        return [(index, int(name)) for index in self.indices]

    def wait(self, seconds: float) -> None:
        check_range("SECONDS", seconds, 0, _LONGEST_WAIT_S)
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _REFRESH_S))
            self.view.refresh()


def read_motion(
    path: str, channels: str | None, units: str | None, rate: float | None
) -> rehearsing.Recording:
    names = ([name.strip() for name in text.split(",")] if text else [] for text in (channels, units))
    recording = rehearsing.read_motion(os.path.expanduser(path), next(names), next(names), rate)
    return _announced(path, recording)


def _announced(path: str, recording: rehearsing.Recording) -> rehearsing.Recording:
    for note in recording.notes:
        tell(note)
    tell(f"Playing {path}: {recording.samples:,} samples, {recording.rate:g} a second, over and over.")
    return recording


@commands.command()
@click.argument("path")
@options.recording
@click.pass_obj
def play(target: _Target, /, path: str, **given: Any) -> None:
    """Play a recording, or a folder of them, on an MPU-6050."""
    chosen = {name: value for name, value in given.items() if value is not None}
    recording = read_motion(path, **target.reading | chosen)
    for index in target.indices:
        target.boards.play(index, recording)


@commands.command()
@click.argument("pin")
@click.argument("seconds", default=0.3, required=False)
@click.pass_obj
def press(target: _Target, pin: str, seconds: float) -> None:
    """Hold a pin low for a moment, as a button does. `boot` is the BOOT button."""
    check_range("SECONDS", seconds, 0, _LONGEST_WAIT_S)
    with contextlib.ExitStack() as releases:
        for index, number in target.pins(pin):
            target.boards.drive(index, number, 0)
            releases.callback(target.boards.drive, index, number, None)
        target.wait(seconds)


@commands.command("pin")
@click.argument("pin")
@click.argument("level", type=click.Choice(["0", "1", "free"]), metavar="0|1|free")
@click.pass_obj
def hold(target: _Target, pin: str, level: str) -> None:
    """Hold an input at a level, or let go of it."""
    for index, number in target.pins(pin):
        target.boards.drive(index, number, None if level == "free" else int(level))


@commands.command()
@click.argument("pin")
@click.argument("source", metavar="VOLTS|PATH")
@click.argument("column", required=False)
@options.sample_rate
@click.pass_obj
def analog(target: _Target, pin: str, source: str, column: str | None, rate: float | None) -> None:
    """Give a pin's ADC a voltage, or play a recording's column of volts."""
    if column:
        recording = _announced(source, rehearsing.read_voltages(os.path.expanduser(source), column, rate))
    else:
        try:
            recording = rehearsing.voltages(float(source))
        except ValueError:
            raise UserError(f"{source!r} is no voltage. After a recording, name its column.") from None
    for index, number in target.pins(pin):
        target.boards.play(index, recording, number)


@commands.command()
@click.argument("write", default=0, required=False)
@click.pass_obj
def off(target: _Target, write: int) -> None:
    """Cut the power now, or halfway through that write to flash from now."""
    for index in target.indices:
        target.boards.power_off(index, write)


@commands.command()
@click.pass_obj
def on(target: _Target) -> None:
    """Restore the power."""
    for index in target.indices:
        target.boards.power_on(index)


@commands.command()
@click.pass_obj
def reset(target: _Target) -> None:
    """Restart, which runs main.py again."""
    states = target.boards.states()
    for index in target.indices:
        if states[index] == "off":
            tell(f"Board {index} has no power. Type `on`.")
        else:
            target.boards.reset(index)


@commands.command()
@click.argument("seconds", type=float)
@click.pass_obj
def wait(target: _Target, seconds: float) -> None:
    """Let time pass before the next command."""
    target.wait(seconds)


@commands.command("quit")
def stop() -> None:
    """Stop the boards, as Ctrl-C does."""
    raise KeyboardInterrupt


@commands.command("help")
@click.pass_context
def explain(context: click.Context) -> None:
    """Show this list."""
    for name, command in commands.commands.items():
        arguments = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        tell(f"  {' '.join([name, *arguments]):<32}{command.help}")
    tell("A command is for every board, unless a board's number or name comes first, as in `1 off`.")


def _obey(line: str, target: _Target) -> None:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UserError(f"{error}. Put a path with spaces or an apostrophe in double quotes.") from None
    if not words:
        return
    if words[0].isdecimal():
        if (index := int(words.pop(0))) not in target.indices:
            raise UserError(f"There is no board {index}. The boards are 0 to {target.indices[-1]}.")
        target = dataclasses.replace(target, indices=[index])
    elif len(words) > 1 and words[1] in commands.commands and (mac := mac_of(words[0])):
        macs = [each.hex(":") for each in target.boards.macs]
        if mac in macs:
            target, words = dataclasses.replace(target, indices=[macs.index(mac)]), words[1:]
    if not words or words[0] not in commands.commands:
        raise UserError(f"{line.strip()!r} is no command. Type `help` for the list.")
    command = commands.commands[words[0]]
    with command.make_context(words[0], words[1:], obj=target, help_option_names=[]) as context:
        command.invoke(context)


def _typed_lines() -> Iterator[str]:
    """Never ends, and gives an empty line whenever nothing has been typed for a moment."""
    if sys.platform != "win32":
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # or a read would stop a job in the background
    unfinished, is_open = b"", sys.stdin is not None
    while is_open:
        data = b""
        try:
            if select.select([0], [], [], _REFRESH_S)[0]:
                data = os.read(0, 4096)
                is_open = bool(data)
        except OSError:  # the terminal is another job's for now
            time.sleep(_REFRESH_S)
        *lines, unfinished = (unfinished + (data if is_open else b"\n")).split(b"\n")
        yield from map(os.fsdecode, lines or [b""])
    while True:
        time.sleep(_REFRESH_S)
        yield ""


def serve(boards: rehearsing.VirtualCluster, reading: dict[str, Any], show_pins: bool) -> None:
    """Until KeyboardInterrupt. A mistake in a command leaves the boards running."""
    target = _Target(boards, range(len(boards.macs)), reading, _View(boards, show_pins))
    for line in _typed_lines():
        try:
            _obey(line, target)
        except click.ClickException as error:
            tell(f"Error: {error.format_message()} Type `help` for the commands.")
        except (UserError, OSError) as error:
            tell(f"Error: {error}")
        target.view.refresh()
