"""`espflock report`."""

import click

from espflock.cli import options, output


@click.command()
@click.argument("run")
@click.option("-o", "--output", "file", metavar="FILE", help="Where to write.  [default: RUN/report.html]")
@options.as_json
def report(run: str, file: str | None, as_json: bool) -> None:
    """Write one HTML page about RUN, which opens without a network."""
    from espflock import api

    result = api.report(run, file)
    if as_json:
        output.print_json(result)
    else:
        output.say(f"Wrote {result['report']}")
