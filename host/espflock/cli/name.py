"""`espflock name`."""

from typing import Any

import click

from espflock.cli import options, output


@click.command()
@click.argument("board", required=False)
@click.argument("name", required=False)
@click.option("--remove", is_flag=True, help="Take BOARD's name away.")
@options.as_json
def name(as_json: bool, **settings: Any) -> None:
    """Give BOARD a NAME, which tables show and --port accepts. With neither, list the names.

    BOARD is a port, a MAC or the board's present name. Names are kept on this PC.
    """
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.name(observer=observer, **settings)
    if as_json:
        output.print_json(result)
    elif result["boards"]:
        rows = ((board["name"], board["mac"], board["port"] or "") for board in result["boards"])
        output.print_table(output.table(("Name", "MAC", "Port, if known"), rows))
    else:
        output.say("No board has a name. `espflock name PORT NAME` gives one.")
