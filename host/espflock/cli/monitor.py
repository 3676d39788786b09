"""`espflock monitor`."""

import contextlib
from typing import Any, TextIO

import click

from espflock.cli import options, output
from espflock.errors import UserError


@click.command()
@options.ports
@options.only
@click.option("--sim", metavar="BOARDS", help="Watch new virtual boards, as in 2xesp32-s3.")
@click.option("--seconds", type=float, help="Stop after this time.  [default: at Ctrl-C]")
@click.option("--heartbeats", is_flag=True, help="Also show each heartbeat as a line.")
@click.option("--log", metavar="FILE", help="Also append every line to this file.")
@options.as_json
def monitor(ports: tuple[str, ...], sim: str | None, log: str | None, as_json: bool, **settings: Any) -> None:
    """Watch what boards print, and their heartbeats. Changes nothing on them."""
    from espflock import api
    from espflock.cli.monitor_view import monitor_view

    where = api.Where(sim, ports, only=settings.pop("only"))
    with _open_log(log) as file, monitor_view(file, on_stderr=as_json) as view:
        result = api.monitor(where, observer=view, **settings)
    if as_json:
        output.print_json(result)


def _open_log(path: str | None) -> contextlib.AbstractContextManager[TextIO | None]:
    try:
        return open(path, "a", encoding="utf-8", buffering=1) if path else contextlib.nullcontext()
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Give --log another file.") from error
