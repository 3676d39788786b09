"""`espflock pretrain`."""

import click


@click.command()
def pretrain() -> None:
    raise NotImplementedError
