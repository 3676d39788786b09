"""`espflock bench`."""

import click

from espflock.cli import bench_kernels, bench_scaling


@click.group(commands=[bench_kernels.kernels, bench_scaling.scaling])
def bench() -> None:
    """Measure the kernels, and what more boards gain."""
