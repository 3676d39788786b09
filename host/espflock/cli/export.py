"""`espflock export`."""

import click


@click.command()
def export() -> None:
    raise NotImplementedError
