"""`espflock deploy`."""

import click


@click.command()
def deploy() -> None:
    raise NotImplementedError


@click.command()
def pull() -> None:
    raise NotImplementedError
