"""`espflock train` and `espflock demo`."""

import functools
from typing import Any

import click

from espflock import defaults
from espflock.cli import options
from espflock.cli.output import SOURCES, print_json, say
from espflock.units import command_text

_MAY_CHANGE_ON_RESUME = ("where", "checkpoint_seconds", "model", "data", "val", "tokenizer")

_training = options.stack(
    click.option("--tokens", default=defaults.TRAINING_TOKENS, help="How many tokens to train on."),
    click.option("--rank", default=defaults.RANK, help="The adapter's rank."),
    click.option("--rate", default=defaults.RATE, help="The learning rate at first; it falls to zero."),
    click.option("--prompt", default="", help="Begins the samples written before and after."),
    click.option(
        "--checkpoint-seconds", type=float, help="Between checkpoints.  [default: as often as costs under 5%]"
    ),
    options.context,
    options.seed,
    options.tokenizer,
    options.as_json,
)


@click.command()
@click.argument("model", required=False)
@click.argument("data", required=False)
@click.option(
    "--resume", metavar="RUN", help="Go on from this run's last checkpoint. MODEL and DATA may be left out."
)
@click.option("--val", metavar="FILE", help="Held-out text.  [default: a tenth of DATA's lines]")
@options.where()
@_training
def train(as_json: bool, resume: str | None, **settings: Any) -> None:
    """Fine-tune MODEL on the text file DATA.

    MODEL is a llama2.c .bin file, its folder, or one of: fables, fables-mini, stories260K.
    """
    from espflock import api
    from espflock.cli.display import display

    if resume is not None:
        source = click.get_current_context().get_parameter_source
        for name in settings.keys() - _MAY_CHANGE_ON_RESUME:
            del settings[name]
            if source(name) != click.core.ParameterSource.DEFAULT:
                raise click.UsageError(f"A resumed run keeps its own --{name}. Leave it out.")
    elif settings["data"] is None:
        raise click.UsageError("Give MODEL and DATA, or --resume RUN.")
    with display() as observer:
        tune = api.train if resume is None else functools.partial(api.resume, resume)
        result = tune(observer=observer, **settings)
    (print_json if as_json else _print_result)(result)


@click.command()
@click.option("--model", default=defaults.DEMO_MODEL, help="As for `train`.")
@options.where(default_sim=defaults.DEMO_BOARDS)
@_training
def demo(as_json: bool, **settings: Any) -> None:
    """Teach a story model to keep a ship's log, on six virtual boards."""
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.demo(observer=observer, **settings)
    (print_json if as_json else _print_result)(result)


def _print_result(result: dict[str, Any]) -> None:
    settings = result["settings"]
    say(f"\nBefore: {result['text_before']}\n\nAfter:  {result['text_after']}\n")
    say(f"Held-out loss: {result['loss_before']:.2f} before, {result['loss_after']:.2f} after (nats a token)")
    if result["loss_after"] >= result["loss_before"]:
        say("The adapter is no better than none. Try more text, fewer --tokens or a lower --rate.")
    rate = f"{settings['tokens']:,} tokens at {result['tokens_per_s']:.0f} a second"
    say(f"Trained on {rate}, {SOURCES[result['source']]}.")
    if result["recoveries"]:
        say(f"Recoveries: {result['recoveries']}. The adapter is that of a run without faults.")
    say(f"Adapter: {result['adapter']}")
    say(f"Try it: {command_text(*_generate_arguments(result))}")


def _generate_arguments(result: dict[str, Any]) -> list[str]:
    settings = result["settings"]
    where = settings["where"]
    arguments = ["generate", settings["model"], "--adapter", result["run"]]
    arguments += ["--tokenizer", settings["tokenizer"]] if settings["tokenizer"] else []
    arguments += ["--sim", where["sim"]] if where["sim"] else []
    arguments += [word for port in where["ports"] for word in ("--port", port)]
    for option in ("link", "baud", "topology"):
        arguments += [f"--{option}", str(where[option])] if where[option] else []
    return arguments + ["--reference"] * where["reference"]
