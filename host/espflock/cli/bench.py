import click


@click.group()
def bench() -> None:
    """Measure the kernels, and what more boards gain."""
