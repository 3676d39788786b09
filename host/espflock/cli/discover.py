"""`espflock discover`."""

from typing import Any

import click

from espflock.cli import options, output
from espflock.units import size_text


@click.command()
@options.where()
@options.as_json
def discover(as_json: bool, **settings: Any) -> None:
    """List the boards on USB, and those that they hear."""
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.discover(observer=observer, **settings)
    if as_json:
        output.print_json(result)
        return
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
    output.print_table(output.table(headings, rows))
    output.say(f"Source: {result['source']}")
    for line in output.deployment_lines(result["boards"]):
        output.say(line)
    for board in result["boards"]:
        if board["busy"]:
            output.say(f"Board {output.board_text(board)} is busy for another run, and is left alone.")
        if board["problem"]:
            output.say(f"Board {output.board_text(board)} cannot serve: {board['problem']}.")
