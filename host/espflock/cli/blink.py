"""`espflock blink`."""

from typing import Any

import click

from espflock.cli import options, output


@click.command()
@click.argument("board")
@click.option("--pin", type=int, help="The LED's GPIO.  [default: the usual one for the chip]")
@click.option("--seconds", default=10.0, help="How long to blink.")
@click.option("--port", "ports", metavar="PORT", multiple=True, help="Reach BOARD through this board.")
@options.as_json
def blink(as_json: bool, ports: tuple[str, ...], **settings: Any) -> None:
    """Make BOARD blink its LED, to show which it is. BOARD is a port, a name or a MAC."""
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.blink(where=api.Where(ports=ports), observer=observer, **settings)
    if as_json:
        output.print_json(result)
        return
    pins = " and ".join(map(str, result["pins"]))
    output.say(f"Board {output.board_text(result)} blinked GPIO {pins} (source: {result['source']}).")
    output.say(
        "If nothing lit, look its LED's GPIO up in the board's pinout, and give --pin.\n"
        "If it has no LED, run `espflock monitor` and press each board's RESET button in turn."
    )
    if not result["name"]:
        output.say(f"To name it: espflock name {result['mac']} NAME")
