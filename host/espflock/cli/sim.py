"""`espflock sim`."""

import contextlib
import threading
from typing import Any

import click

from espflock.cli import options, output


@click.command()
@click.argument("boards")
@options.stack(*options.linking, options.faults, options.as_json)
def sim(boards: str, as_json: bool, **settings: Any) -> None:
    """Keep virtual BOARDS, such as 6xesp32-s3, running until Ctrl-C. Prints one port a line."""
    from espflock import api

    with api.virtual_boards(api.Where(boards, **settings)) as running, contextlib.suppress(KeyboardInterrupt):
        if as_json:
            output.print_json({"ports": running.ports})
        else:
            output.say("\n".join(running.ports))
        click.echo("Give these to other commands with --port. Ctrl-C stops the boards.", err=True)
        threading.Event().wait()
