"""`espflock report`."""

import click

from espflock.cli import options, output


@click.command()
@click.argument("run", required=False, metavar="RUN")
@click.option("-o", "--output", "file", metavar="FILE", help="Where to write.  [default: RUN/report.html]")
@click.option(
    "--csv",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Also write accuracy by round and board as a table.  [default: RUN/rounds.csv]",
)
@options.as_json
def report(run: str | None, file: str | None, csv: str | None, as_json: bool) -> None:
    """Write one HTML page about RUN, which opens without a network."""
    from espflock import api

    if run is None:
        if not csv:
            raise click.UsageError("Missing argument 'RUN'.")
        run, csv = csv, ""  # as in `report --csv RUN`
    result = api.report(run, file, csv=csv or csv is not None)
    if as_json:
        output.print_json(result)
    else:
        output.say(f"Wrote {' and '.join(result[key] for key in ('report', 'csv') if key in result)}")
