"""Options that several commands share."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Collection
from typing import Any

import click

from espflock import defaults
from espflock.cli import api
from espflock.settings import Settings, flag

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def option(name: str, kind: Any, meaning: str, default: object = None, **details: Any) -> Decorator:
    """Left out, it is None, and the library takes the `default` that the help names.

    `kind` is a type, the choices, or the word that stands for a text.
    """
    if isinstance(kind, str):
        details["metavar"] = kind
    else:
        details["type"] = click.Choice(list(kind)) if isinstance(kind, Collection) else kind
    return click.option(
        *name.split(), help=meaning if default is None else f"{meaning}  [default: {default}]", **details
    )


def setting(name: str) -> Decorator:
    field = Settings.__dataclass_fields__[name]
    about, name = field.metadata, flag(name)
    kind = next(iter(typing.get_args(field.type)), field.type)  # of `int | None`, or of a tuple's items
    if kind is bool:
        name += f"/--no-{name.removeprefix('--')}"
    kind = about.get("choices") or about.get("word") or kind
    return option(name, kind, about["meaning"], about.get("shown", field.default), show_default=False)


adapter = option("--adapter", "FILE", "An adapter from `train`, or the folder of its run.")
seed = click.option("--seed", default=0, help="The same seed gives the same result everywhere.")
context = option("--context", int, "Tokens in a window.", defaults.CONTEXT)
context_of_data = option(
    "--context", int, "Tokens in a window.", f"{defaults.CONTEXT}, or the longest pair's"
)
planned_batch = click.option(
    "--batch", default=defaults.TEXT_IN_BATCHES["batch"], help="Windows in one update of training."
)
faults = option("--faults", "SPEC", "Inject faults into virtual boards, as in loss=0.2,kill=2@500.")

_FASTEST = f"the fastest that works, up to {defaults.BAUD}"
link = option("--link", ("espnow", "uart"), "The link between boards.", "espnow; uart with a P4")
baud = option("--baud", click.IntRange(*defaults.BAUDS), "The speed of wires.", _FASTEST, metavar="N")
topology = option("--topology", ("ring", "line"), "How wires join the boards.", "ring")
radio_rate = option("--radio-rate", ("1M", "24M"), "The radio's bit rate; 1M reaches furthest.", "24M")
linking = (link, baud, topology, radio_rate)
split = option(
    "--split",
    "BOARD=STAGES,...",
    "Place the stages by hand, as in left=head..attention0,right=feed-forward0.",
    "auto",
)
ports = option(
    "--port ports", "PORT", "Use this port, or this board by name or MAC; repeatable.", multiple=True
)
only = option("--only", "BOARD,...", "Use no other boards: names, MACs, or a cluster's name.", multiple=True)

_WHERE = (
    option("--sim", "BOARDS", "Use virtual boards, as in 2xesp32-s3,4xesp32-c3."),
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


def stack(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


sample_rate = option("--rate", float, "Samples a second.", "by a column of times, or else 25")
recording = stack(
    option("--channels", "NAMES", "A recording's columns.", "ax,ay,az,wx,wy,wz"),
    option("--units", "UNITS", "g, m/s2 or mg, and rad/s or deg/s.", "g,rad/s"),
    sample_rate,
)
tokenizer = stack(
    option("--tokenizer", "FILE", "The model's tokenizer, if none lies beside it."),
    click.option(
        "--trust-tokenizer", is_flag=True, help="Accept a tokenizer that seems to be another model's."
    ),
)
bits = setting("bits")
columns = stack(setting("prompt_column"), setting("answer_column"))


def mode(default: str) -> Decorator:
    choices = click.Choice(defaults.GENERATING_CHOICES)
    return click.option("--mode", type=choices, default=default, help="How boards share the work.")


def model_first(
    model: str | None, rest: tuple[str, ...], adapter: str | None
) -> tuple[str | None, tuple[str, ...]]:
    """With --adapter, MODEL may be left out. The first word then belongs to the `rest`."""
    from espflock.tasks.bases import names_model

    return (model, rest) if model is None or adapter is None or names_model(model) else (None, (model, *rest))


def where(default_sim: str | None = None, splits: bool = False) -> Decorator:
    """Adds the options that say where the work runs, and hands the command one `where`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_where(**given: Any) -> None:
            if given["sim"] is None and not given["ports"] and not given["reference"]:
                given["sim"] = default_sim
            chosen = {field.name: given.pop(field.name, None) for field in dataclasses.fields(api.Where)}
            command(where=api.Where(**chosen), **given)

        return stack(*_WHERE, *[split] * splits)(with_where)

    return decorate
