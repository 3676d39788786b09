"""The command line. A command parses, calls `espflock.api` and prints."""

import atexit
import gc

import click

from espflock.cli import (
    bench,
    boards,
    chat,
    deploy,
    doctor,
    flash,
    inference,
    plan,
    pretrain,
    runs,
    sim,
    train,
)
from espflock.cli.output import printable
from espflock.cli.root import espflock as espflock
from espflock.errors import RunError, UserError

_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or collecting the modules at exit would take a fifth of a short command
    try:
        return espflock.main(arguments, "espflock", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return _INTERRUPTED
    except (UserError, RunError, OSError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        return 2 if isinstance(error, UserError) else 1
