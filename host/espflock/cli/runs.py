"""`espflock runs`."""

from pathlib import Path
from typing import Any

import click

from espflock.cli import options, output

_HEADINGS = ("Run", "Status", "Data", ">Tokens", ">Loss before", ">After", ">Tokens/s", "Source")


@click.command()
@options.as_json
def runs(as_json: bool) -> None:
    """List the runs under ./runs."""
    from espflock import api

    result = api.runs()
    if as_json:
        output.print_json(result)
    elif result["runs"]:
        output.print_table(output.table(_HEADINGS, map(_row, result["runs"])))
    else:
        output.say("There are no runs under ./runs. `espflock demo` makes one.")


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    settings = run.get("settings", {})

    def number(key: str, digits: int) -> str:
        return f"{run[key]:.{digits}f}" if key in run else ""

    figures = (number("loss_before", 2), number("loss_after", 2), number("tokens_per_s", 0))
    data = (Path(settings.get("data", "")).name or settings.get("command", ""), settings.get("tokens", ""))
    return (run["run"], run["status"], *data, *figures, run.get("source", ""))
