"""`espflock train` and `espflock demo`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from espflock import defaults
from espflock.cli import options, train_rounds
from espflock.cli.output import SOURCES, print_json, say
from espflock.devices.names import shown
from espflock.progress import Observer
from espflock.runs import conclusions
from espflock.units import command_text

_MOVABLE_FILES = ("model", "data", "val", "tokenizer", "adapter", "aggregate")
_MAY_CHANGE_ON_RESUME = ("where", "checkpoint_seconds", *_MOVABLE_FILES)


def _setting(name: str, kind: Any, meaning: str, default: object = None) -> Any:
    """None stands for the preset's value, or else the default."""
    return click.option(
        name, type=kind, help=meaning if default is None else f"{meaning}  [default: {default}]"
    )


_training = options.stack(
    _setting("--preset", click.Choice(list(defaults.PRESETS)), "A ready-made set of training options."),
    _setting("--tokens", int, "How many tokens to train on.", defaults.TRAINING_TOKENS),
    _setting("--epochs", float, "Passes over the text, in place of --tokens."),
    _setting("--rank", int, "The adapter's rank.", defaults.RANK),
    _setting("--targets", str, "The projections to adapt.", ",".join(defaults.TARGETS)),
    _setting("--rate", float, "The highest learning rate.", defaults.RATE),
    _setting("--schedule", click.Choice(defaults.SCHEDULES), "How the rate changes.", defaults.SCHEDULES[0]),
    _setting("--batch", int, "Windows in one update.", 1),
    _setting("--weight-decay", float, "Each update shrinks the adapter by this times the rate.", 0),
    _setting("--clip", int, "The largest gradient, as a multiple of its tensor's mean.", 16),
    _setting("--val-every", int, "Tokens between validations, each of which keeps a checkpoint."),
    _setting(
        "--patience", int, "Stop after so many validations without gain; 0 for never.", defaults.PATIENCE
    ),
    click.option("--adapter", metavar="FILE", help="Start from this adapter, checkpoint or run."),
    _setting("--ewc", float, "How firmly to keep what --adapter has learned.", 0),
    click.option("--prompt", default="", help="The prompt of the samples before and after training."),
    _setting("--checkpoint-seconds", float, "Seconds between checkpoints.", "as often as costs under 5%"),
    options.context,
    options.seed,
    options.tokenizer,
    options.as_json,
)


@click.command()
@click.argument("model", required=False)
@click.argument("data", nargs=-1)
@click.option(
    "--resume",
    metavar="RUN",
    help="Go on from a run's folder, or from one of its checkpoints. MODEL and DATA may be left out.",
)
@click.option("--replay", metavar="RUN", help="Repeat a federated run exactly, as a new run.")
@click.option(
    "--mode",
    type=click.Choice(defaults.TRAINING_MODES),
    help="pipeline splits the model. The others train on each client's data: federated averages the "
    "adapters, local keeps them apart, and experts adds a router.  "
    "[default: pipeline, and local for a classifier]",
)
@click.option("--val", metavar="FILE", help="Held-out data.  [default: a part of DATA]")
@options.where(splits=True)
@_training
@train_rounds.grouping
@train_rounds.rounds
def train(as_json: bool, resume: str | None, replay: str | None, **settings: Any) -> None:
    """Fine-tune MODEL on DATA: a text file, a JSONL file, a folder of them, or a classifier's table.

    MODEL is a llama2.c or GGUF file, a Hugging Face folder or name, a classifier from `pretrain`, or one of:
    fables, fables-mini, stories260K. Without DATA, deployed boards train on the rows that they have learned.
    With --mode experts, each DATA is the text of one expert.
    """
    from espflock import api

    settings["data"], *more_data = settings["data"] or [None]
    if resume is not None and replay is not None:
        raise click.UsageError("Give either --resume or --replay.")
    if resume is not None:
        _refuse(settings, settings.keys() - _MAY_CHANGE_ON_RESUME, "A resumed run keeps its own {}.")
        tune = functools.partial(api.resume, resume, more_data=more_data)
    elif replay is not None:
        _refuse(settings, settings.keys() - _MAY_CHANGE_ON_RESUME, "A replay keeps the run's own {}.")
        tune = functools.partial(api.replay, replay, more_data=more_data)
    elif settings["model"] is None:
        raise click.UsageError("Give MODEL and DATA, or --resume RUN.")
    else:
        tune = functools.partial(api.train, settings.pop("model"), settings.pop("data"), *more_data)
    _show(tune, settings, as_json)


@click.command()
@click.argument("which", type=click.Choice(["text", "sensors"]), default="text")
@click.option("--model", default=defaults.DEMO_MODEL, help="The language model to train.")
@options.where(default_sim=defaults.DEMO_BOARDS)
@_training
@train_rounds.rounds
def demo(which: str, as_json: bool, **settings: Any) -> None:
    """Teach a story model to keep a ship's log, on six virtual boards.

    With `sensors`: teach a smartwatch classifier eight new people, on eight boards, alone and together.

    On a PC that cannot run virtual boards, the reference stands in for them, unless you give --sim.
    """
    from espflock import api
    from espflock.cluster.connection import demo_boards

    def on_demo_boards(observer: Observer, where: api.Where, **settings: Any) -> dict[str, Any]:
        if where.sim and not _is_given("sim"):
            sim = defaults.DEMO_BOARDS if which == "text" else defaults.SENSOR_BOARDS
            is_plain = where == api.Where(where.sim)  # --paced, --link and the like ask for boards
            where = demo_boards(sim, observer) if is_plain else dataclasses.replace(where, sim=sim)
        tune = api.demo if which == "text" else api.demo_sensors
        return tune(observer=observer, where=where, **settings)

    if which == "text":
        _refuse(settings, settings.keys() & defaults.MODES["federated"].options, "{} is for `demo sensors`.")
    else:
        _refuse(settings, ("model", "prompt", "checkpoint_seconds"), "`demo sensors` takes no {}.")
    _show(on_demo_boards, settings, as_json)


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def _refuse(settings: dict[str, Any], names: Iterable[str], reason: str) -> None:
    for name in sorted(names):
        del settings[name]
        if _is_given(name):
            raise click.UsageError(f"{reason.format('--' + name.replace('_', '-'))} Leave it out.")


def _show(tune: Callable[..., dict[str, Any]], settings: dict[str, Any], as_json: bool) -> None:
    from espflock.cli.display import display
    from espflock.runs.history import History

    with display() as observer:
        result = tune(observer=observer, **settings)
    if as_json:
        print_json(result)
    elif "local" in result:
        train_rounds.print_demo(result)
    else:
        with History(Path(result["run"]), result).reading():  # that of a finished run comes from its file
            (train_rounds.print_result if "clients" in result else _print_result)(result)


def _print_result(result: dict[str, Any]) -> None:
    say(f"\nBefore: {result['text_before']}\n\nAfter:  {result['text_after']}\n")
    say(f"Held-out loss: {result['loss_before']:.2f} before, {result['loss_after']:.2f} after (nats a token)")
    train_rounds.say_all(conclusions.kept_step(result))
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
    arguments += [word for port in where["ports"] for word in ("--port", shown(port))]
    arguments += ["--only", ",".join(map(shown, where["only"]))] if where.get("only") else []
    for option in ("link", "baud", "topology"):
        arguments += [f"--{option}", str(where[option])] if where[option] else []
    return arguments + ["--reference"] * where["reference"]
