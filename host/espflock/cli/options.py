"""Options that several commands share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from espflock import defaults

Command = Callable[..., None]

as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document; progress goes to stderr."
)
adapter = click.option("--adapter", metavar="FILE", help="An adapter from `train`, or the folder of its run.")
seed = click.option("--seed", default=0, help="The same seed gives the same result everywhere.")
context = click.option("--context", type=int, help=f"Tokens in a window.  [default: {defaults.CONTEXT}]")
faults = click.option(
    "--faults", metavar="SPEC", help="Inject faults into virtual boards, as in loss=0.2,kill=2@500."
)

link = click.option(
    "--link",
    type=click.Choice(["espnow", "uart"]),
    help="The link between boards.  [default: espnow; uart with a P4]",
)
baud = click.option(
    "--baud",
    metavar="N",
    type=click.IntRange(*defaults.BAUDS),
    help=f"The speed of wires.  [default: the fastest that works, up to {defaults.BAUD}]",
)
topology = click.option(
    "--topology", type=click.Choice(["ring", "line"]), help="How wires join the boards.  [default: ring]"
)
radio_rate = click.option(
    "--radio-rate",
    type=click.Choice(["1M", "24M"]),
    help="The radio's bit rate; 1M reaches furthest.  [default: 24M]",
)
linking = (link, baud, topology, radio_rate)
split = click.option(
    "--split",
    metavar="BOARD=STAGES,...",
    help="Place the stages by hand, as in left=head..attention0,right=feed-forward0.  [default: auto]",
)

ports = click.option(
    "--port",
    "ports",
    metavar="PORT",
    multiple=True,
    help="Use this port, or this board by name or MAC; repeatable.",
)
only = click.option(
    "--only",
    metavar="BOARD,...",
    multiple=True,
    help="Use no other boards: names, MACs, or a cluster's name.",
)

_WHERE = (
    click.option("--sim", metavar="BOARDS", help="Use virtual boards, as in 2xesp32-s3,4xesp32-c3."),
    ports,
    only,
    click.option("--reference", is_flag=True, help="Use no boards: the same integers, computed on the PC."),
    click.option("--paced", is_flag=True, help="Give virtual boards and links the speed of real ones."),
    *linking,
    faults,
    click.option(
        "--retries", default=defaults.RETRIES, help="Failures in a row to recover from; 0 for none."
    ),
    click.option("--wait", default=defaults.WAIT_S, help="Seconds to wait when too few boards are left."),
    click.option(
        "--samples/--no-samples", default=True, help="Record each board's load and memory by the second."
    ),
)


def stack(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


tokenizer = stack(
    click.option("--tokenizer", metavar="FILE", help="The model's tokenizer, if none lies beside it."),
    click.option(
        "--trust-tokenizer", is_flag=True, help="Accept a tokenizer that seems to be another model's."
    ),
)


def where(default_sim: str | None = None, splits: bool = False) -> Callable[[Command], Command]:
    """Adds the options that say where the work runs, and hands the command one `where`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_where(**given: Any) -> None:
            from espflock.api import Where

            if given["sim"] is None and not given["ports"] and not given["reference"]:
                given["sim"] = default_sim
            chosen = {field.name: given.pop(field.name, None) for field in dataclasses.fields(Where)}
            command(where=Where(**chosen), **given)

        return stack(*_WHERE, *[split] * splits)(with_where)

    return decorate
