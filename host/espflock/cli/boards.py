"""`espflock discover`, `name`, `blink` and `monitor`: which boards there are, and how they are."""

import contextlib
from typing import Any, TextIO

import click

from espflock.cli import api, options, output, root
from espflock.errors import UserError
from espflock.units import size_text


@root.command()
@options.where()
def discover(as_json: bool, **settings: Any) -> None:
    """List the boards on USB, and those that they hear."""
    output.show(api.discover, settings, as_json, _print_boards)


def _print_boards(result: dict[str, Any]) -> None:
    named = any(board["name"] for board in result["boards"])
    rows = (
        (
            *[b["name"] or ""] * named,
            b["mac"],
            b["chip"],
            b["profile"],
            size_text(b["capacity"]),
            b["reset"],
            "through " * b["relayed"] + b["port"],
        )
        for b in result["boards"]
    )
    headings = (*["Name"] * named, "Board", "Chip", "Profile", ">Capacity", "Last reset", "Port")
    output.print_table(headings, rows)
    output.say(f"Source: {result['source']}")
    output.say_all(output.deployment_lines(result["boards"]))
    for board in result["boards"]:
        if board["busy"]:
            output.say(f"Board {output.board_text(board)} is busy for another run, and is left alone.")
        if board["problem"]:
            output.say(f"Board {output.board_text(board)} cannot serve: {board['problem']}.")


@root.command()
@click.argument("board", required=False)
@click.argument("name", required=False)
@click.option("--remove", is_flag=True, help="Take BOARD's name away.")
def name(as_json: bool, **settings: Any) -> None:
    """Give BOARD a NAME, which tables show and --port accepts. With neither, list the names.

    BOARD is a port, a MAC or the board's present name. Names are kept on this PC.
    """
    output.show(api.name, settings, as_json, _print_names)


def _print_names(result: dict[str, Any]) -> None:
    if result["boards"]:
        rows = ((board["name"], board["mac"], board["port"] or "") for board in result["boards"])
        output.print_table(("Name", "MAC", "Port, if known"), rows)
    else:
        output.say("No board has a name. `espflock name PORT NAME` gives one.")


@root.command()
@click.argument("board")
@click.option("--pin", type=int, help="The LED's GPIO.  [default: the usual one for the chip]")
@click.option("--seconds", default=10.0, help="How long to blink.")
@click.option("--port", "ports", metavar="PORT", multiple=True, help="Reach BOARD through this board.")
def blink(as_json: bool, ports: tuple[str, ...], **settings: Any) -> None:
    """Make BOARD blink its LED, to show which it is. BOARD is a port, a name or a MAC."""
    output.show(api.blink, settings | {"where": api.Where(ports=ports)}, as_json, _print_blink)


def _print_blink(result: dict[str, Any]) -> None:
    pins = " and ".join(map(str, result["pins"]))
    output.say(f"Board {output.board_text(result)} blinked GPIO {pins} (source: {result['source']}).")
    output.say(
        "If nothing lit, look its LED's GPIO up in the board's pinout, and give --pin.\n"
        "If it has no LED, run `espflock monitor` and press each board's RESET button in turn."
    )
    if not result["name"]:
        output.say(f"To name it: espflock name {result['mac']} NAME")


@root.command()
@options.ports
@options.only
@click.option("--sim", metavar="BOARDS", help="Watch new virtual boards, as in 2xesp32-s3.")
@click.option("--seconds", type=float, help="Stop after this time.  [default: at Ctrl-C]")
@click.option("--heartbeats", is_flag=True, help="Also show each heartbeat as a line.")
@click.option("--log", metavar="FILE", help="Also append every line to this file.")
def monitor(ports: tuple[str, ...], sim: str | None, log: str | None, as_json: bool, **settings: Any) -> None:
    """Watch what boards print, and their heartbeats. Changes nothing on them."""
    from rich.console import Console

    from espflock.cli.monitor_view import MonitorView

    where = api.Where(sim, ports, only=settings.pop("only"))
    console = Console(stderr=True) if as_json else output.stdout()
    with _open_log(log) as file, MonitorView(console, file) as view:
        result = api.monitor(where, observer=view, **settings)
    if as_json:
        output.print_json(result)


def _open_log(path: str | None) -> contextlib.AbstractContextManager[TextIO | None]:
    try:
        return open(path, "a", encoding="utf-8", buffering=1) if path else contextlib.nullcontext()
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Give --log another file.") from error
