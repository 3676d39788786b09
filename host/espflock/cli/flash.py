"""`espflock flash`."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from espflock.cli import api, options, output, root
from espflock.units import size_text


@root.command()
@options.ports
@options.only
@click.option("--yes", "-y", is_flag=True, help="Agree to erase boards and replace files. Copies are saved.")
@click.option("--restore", is_flag=True, help="Take espflock off the boards, and put back what they held.")
@options.option("--cluster", "NAME", "Join this cluster, which has a key of its own.", "as before")
@click.option("--channel", type=int, help="The radio's channel, 1 to 11.  [default: 6]")
@options.link
@options.baud
@options.option(
    "--image image_files", "FILE", "A MicroPython .bin to write; one for each chip.", multiple=True
)
@click.option("--profile", metavar="NAME", help="Write this profile's image, as in esp32-psram.")
@click.option("--erase", is_flag=True, help="Write MicroPython even where a suitable one runs.")
@click.option("--no-backup", is_flag=True, help="Erase without saving a copy first.")
@click.option(
    "--transport",
    type=click.Choice(["mpremote", "ampy"]),
    default="mpremote",
    help="The tool that copies files.",
)
def flash(as_json: bool, no_backup: bool, only: tuple[str, ...], **settings: Any) -> None:
    """Put MicroPython and the firmware on the boards on USB.

    What a board held is saved first. --channel, --link and --baud are remembered for later boards.
    An ESP32-P4 has no radio, so a cluster with one works on wires.
    """
    from espflock.cluster.locating import macs_meant, ports_among

    if only:
        settings["ports"] = ports_among(macs_meant(only), settings["ports"])
    show_each_board(api.flash, settings | {"backup": not no_backup}, as_json, _print)


def show_each_board(
    work: Callable[..., dict[str, Any]],
    settings: dict[str, Any],
    as_json: bool,
    in_words: Callable[[dict[str, Any]], None],
) -> None:
    """As `output.show`, with a bar for each board. The worst status gives the exit code."""
    from espflock.cli.display import FlashDisplay

    with contextlib.closing(FlashDisplay()) as display:
        asking = {"ask": display.ask} if "yes" in settings else {}  # `pull` has no question
        result = work(observer=display, **settings, **asking)
    (output.print_json if as_json else in_words)(result)
    for board in result["boards"]:
        if board["error"]:
            click.echo(output.printable(f"Error: {board['port']}: {board['error']}"), err=True)
    statuses = {board["status"] for board in result["boards"]}
    click.get_current_context().exit(1 if "failed" in statuses else 2 if "refused" in statuses else 0)


def _print(result: dict[str, Any]) -> None:
    boards = [board for board in result["boards"] if board["mac"]]
    rows = [
        (
            board["port"],
            output.board_text(board),
            board["profile"] or board["chip"],
            size_text(board["capacity"]) if board["capacity"] else "",
            board["status"],
        )
        for board in boards
    ]
    if rows:
        output.print_table(("Port", "Board", "Profile", ">Capacity", "Status"), rows)
    if copies := [path for board in boards for path in board["copies"]]:
        output.say("\n  ".join(["Saved:", *copies]))
    ready = Counter(board["profile"] for board in boards if board["status"] == "ready")
    if named := {board["cluster"] for board in boards} - {None, "default"}:
        output.say(f"To use one cluster, give {' or '.join(f'--only {name}' for name in sorted(named))}.")
    if ready and copies:
        output.say("`espflock flash --restore` puts back what a board held.")
    if ready and result["link"] == "uart":
        spec = ",".join(f"{count}x{profile}" for profile, count in ready.items())
        output.say(f"Linked by UART at {result['baud']} baud.")
        output.say(f"For the wiring: espflock plan fables-mini --boards {spec} --link uart")
    elif ready:
        output.say(f"Linked by radio on channel {result['channel']}. Next: espflock discover")
