"""`espflock sim`."""

import contextlib
import re
from typing import Any

import click

from espflock.cli import options, output, root
from espflock.errors import UserError


def _for_boards(text: str, count: int) -> tuple[range | list[int], str]:
    """`1:rest` is for board 1, and `rest` for every board."""
    numbered = re.fullmatch(r"([0-9]{1,9}):(.*)", text, re.DOTALL)
    return ([int(numbered[1])], numbered[2]) if numbered else (range(count), text)


def _levels(pins: tuple[str, ...], count: int) -> dict[int, dict[int, int]]:
    levels: dict[int, dict[int, int]] = {}
    for text in pins:
        indices, rest = _for_boards(text, count)
        if not (held := re.fullmatch(r"([0-9]{1,9})=([01])", rest)):
            raise UserError(f"--pin {text} names no pin and level. Write it as 4=1, or as 2:4=1 for board 2.")
        for index in indices:
            levels.setdefault(index, {})[int(held[1])] = int(held[2])
    return levels


@root.command()
@click.argument("boards", required=False)
@click.option("--keep", metavar="FOLDER", help="Keep the boards' flash there, and start the boards it holds.")
@click.option(
    "--sensor", "sensors", metavar="[BOARD:]PATH", multiple=True, help="Play recordings on an MPU-6050."
)
@options.recording
@click.option("--pin", "pins", metavar="[BOARD:]PIN=LEVEL", multiple=True, help="Hold an input at 0 or 1.")
@click.option("--show-pins/--no-show-pins", default=True, help="Print what output pins do.")
@options.stack(*options.linking, options.faults)
def sim(
    boards: str | None,
    keep: str | None,
    sensors: tuple[str, ...],
    pins: tuple[str, ...],
    show_pins: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Keep virtual BOARDS, such as 6xesp32-s3, running until Ctrl-C. Prints one port a line.

    While they run, type commands to press their buttons, play recordings and cut their power.
    """
    from espflock.api import rehearsing
    from espflock.cli import sim_commands
    from espflock.devices.profiles import parse_boards

    reading = {name: settings.pop(name) for name in ("channels", "units", "rate")}
    where = rehearsing.as_kept(keep, sim=boards, **settings)
    count = len(parse_boards(where.sim or ""))
    played: dict[int, rehearsing.Recording] = {}
    for text in sensors:
        indices, path = _for_boards(text, count)
        played |= dict.fromkeys(indices, sim_commands.read_motion(path, **reading))
    with (
        rehearsing.own_boards(where, keep, sensors=played, inputs=_levels(pins, count)) as running,
        contextlib.suppress(KeyboardInterrupt),
    ):
        if as_json:
            output.print_json({"ports": running.ports})
        else:
            output.say("\n".join(running.ports))
        click.echo(
            "Give these to other commands with --port. Type `help` for commands. Ctrl-C stops the boards.",
            err=True,
        )
        sim_commands.serve(running, reading, show_pins)
