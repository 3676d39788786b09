"""`espflock train` and `espflock demo`."""

import functools
from typing import Any

import click

from espflock import defaults
from espflock.cli import options
from espflock.cli.output import SOURCES, print_json, say
from espflock.units import command_text

_MAY_CHANGE_ON_RESUME = ("where", "checkpoint_seconds", "model", "data", "val", "tokenizer", "adapter")


def _setting(name: str, kind: Any, meaning: str, default: object = None) -> Any:
    """None stands for the preset's value, or else the default."""
    return click.option(
        name, type=kind, help=meaning if default is None else f"{meaning}  [default: {default}]"
    )


_training = options.stack(
    _setting("--preset", click.Choice(list(defaults.PRESETS)), "Sets several of the options below."),
    _setting("--tokens", int, "How many tokens to train on.", defaults.TRAINING_TOKENS),
    _setting("--epochs", float, "Passes over the text, in place of --tokens."),
    _setting("--rank", int, "The adapter's rank.", defaults.RANK),
    _setting("--targets", str, "The projections to adapt.", ",".join(defaults.TARGETS)),
    _setting("--rate", float, "The highest learning rate.", defaults.RATE),
    _setting("--schedule", click.Choice(defaults.SCHEDULES), "How it changes.", defaults.SCHEDULES[0]),
    _setting("--batch", int, "Windows behind one update.", 1),
    _setting("--weight-decay", float, "Each update shrinks the adapter by this times the rate.", 0),
    _setting("--clip", int, "The largest gradient, as a multiple of its tensor's mean.", 16),
    _setting("--val-every", int, "Tokens between validations, each of which keeps a checkpoint."),
    _setting(
        "--patience", int, "Stop after so many validations without gain; 0 for never.", defaults.PATIENCE
    ),
    click.option("--adapter", metavar="FILE", help="Train on from this adapter, or from that of this run."),
    _setting("--ewc", float, "How firmly to hold on to what that adapter has learned.", 0),
    click.option("--prompt", default="", help="Begins the samples written before and after."),
    _setting("--checkpoint-seconds", float, "Between checkpoints.", "as often as costs under 5%"),
    options.context,
    options.seed,
    options.tokenizer,
    options.as_json,
)


@click.command()
@click.argument("model", required=False)
@click.argument("data", required=False)
@click.option(
    "--resume",
    metavar="RUN",
    help="Go on from a run's folder, or from one of its checkpoints. MODEL and DATA may be left out.",
)
@click.option("--val", metavar="FILE", help="Held-out text.  [default: a tenth of DATA]")
@options.where()
@_training
def train(as_json: bool, resume: str | None, **settings: Any) -> None:
    """Fine-tune MODEL on DATA: a text file, a JSONL file, or a folder of them.

    MODEL is a llama2.c or GGUF file, a Hugging Face folder or name, or one of:
    fables, fables-mini, stories260K.
    """
    from espflock import api
    from espflock.cli.display import display

    if resume is not None:
        source = click.get_current_context().get_parameter_source
        for name in settings.keys() - _MAY_CHANGE_ON_RESUME:
            del settings[name]
            if source(name) != click.core.ParameterSource.DEFAULT:
                raise click.UsageError(
                    f"A resumed run keeps its own --{name.replace('_', '-')}. Leave it out."
                )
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
    say(f"\nBefore: {result['text_before']}\n\nAfter:  {result['text_after']}\n")
    say(f"Held-out loss: {result['loss_before']:.2f} before, {result['loss_after']:.2f} after (nats a token)")
    best = next(each for each in result["validations"] if each["step"] == result["best_step"])
    if not best["step"]:
        say("Training only did harm, so the adapter is as it began. Try more text or a lower --rate.")
    elif best["tokens"] < result["tokens_trained"]:
        stopped = ", so training stopped early" * result["stopped_early"]
        say(f"The adapter is that after {best['tokens']:,} tokens. Later ones did no better{stopped}.")
    rate = f"{result['tokens_trained']:,} tokens at {result['tokens_per_s']:.0f} a second"
    say(f"Trained on {rate}, {SOURCES[result['source']]}.")
    if result["recoveries"]:
        say(f"Recoveries: {result['recoveries']}. The adapter is that of a run without faults.")
    say(f"Adapter: {result['adapter']}")
    say(f"Report: {command_text('report', result['run'])}")
    say(f"Try it: {command_text(*_generate_arguments(result))}")


def _generate_arguments(result: dict[str, Any]) -> list[str]:
    settings = result["settings"]
    where = settings["where"]
    arguments = ["generate", settings["model"], "--adapter", result["run"]]
    arguments += ["--tokenizer", settings["tokenizer"]] if settings["tokenizer"] else []
    arguments += ["--trust-tokenizer"] * settings["trust_tokenizer"]
    arguments += ["--sim", where["sim"]] if where["sim"] else []
    arguments += [word for port in where["ports"] for word in ("--port", port)]
    for option in ("link", "baud", "topology"):
        arguments += [f"--{option}", str(where[option])] if where[option] else []
    return arguments + ["--reference"] * where["reference"]
