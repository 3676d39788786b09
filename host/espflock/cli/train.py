"""`espflock train` and `espflock demo`."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import click

from espflock import defaults
from espflock.cli import options, output, train_results
from espflock.cli.options import option
from espflock.progress import Observer

_MOVABLE_FILES = ("model", "data", "val", "tokenizer", "adapter", "aggregate")
_MAY_CHANGE_ON_RESUME = ("where", "checkpoint_seconds", *_MOVABLE_FILES)


_training = options.stack(
    option("--preset", defaults.PRESETS, "A ready-made set of training options."),
    option("--tokens", int, "How many tokens to train on.", defaults.TRAINING_TOKENS),
    option("--epochs", float, "Passes over the text, in place of --tokens."),
    option("--rank", int, "The adapter's rank.", defaults.RANK),
    option("--targets", str, "The projections to adapt.", ",".join(defaults.TARGETS)),
    option("--rate", float, "The highest learning rate.", defaults.RATE),
    option("--schedule", defaults.SCHEDULES, "How the rate changes.", defaults.SCHEDULES[0]),
    option("--batch", int, "Windows in one update.", 1),
    option("--weight-decay", float, "Each update shrinks the adapter by this times the rate.", 0),
    option("--clip", int, "The largest gradient, as a multiple of its tensor's mean.", 16),
    option("--val-every", int, "Tokens between validations, each of which keeps a checkpoint."),
    option("--patience", int, "Stop after so many validations without gain; 0 for never.", defaults.PATIENCE),
    option("--adapter", "FILE", "Start from this adapter, checkpoint or run."),
    option("--ewc", float, "How firmly to keep what --adapter has learned.", 0),
    click.option("--prompt", default="", help="The prompt of the samples before and after training."),
    option("--checkpoint-seconds", float, "Seconds between checkpoints.", "as often as costs under 5%"),
    options.context,
    options.seed,
    options.tokenizer,
    options.as_json,
)
_ANCHORS = {
    name: f"{usual}, and {defaults.CLASSIFIER_ANCHORS[name]} for a classifier"
    for name, usual in (("anchor", defaults.ANCHOR), ("max_anchor", defaults.MAX_ANCHOR))
}
_rounds = options.stack(
    option(
        "--rounds", int, "Rounds, in place of --tokens.", f"{defaults.CLASSIFIER_ROUNDS} for a classifier"
    ),
    option("--fraction", float, "The share of clients in each round.", 1),
    option(
        "--cadence",
        defaults.CADENCES,
        "Faster boards do more batches, by their profiles or their timings; or all do as many.",
        defaults.CADENCES[0],
    ),
    option("--anchor", int, "The slowest board's batches in the first round.", _ANCHORS["anchor"]),
    option("--max-anchor", int, "The most that --anchor grows to.", _ANCHORS["max_anchor"]),
    click.option(
        "--meta-controller/--no-meta-controller",
        default=None,
        help="Shorten rounds when the rate drops or the clients drift apart.  [default: on]",
    ),
    option("--aggregate", "FILE:FUNCTION", "Combine updates on the PC, with your own rule."),
    option(
        "--checkpoint-board",
        "BOARD",
        "The board that sends the mean to the PC: a name, MAC or number.",
        "the fastest",
    ),
    option(
        "--evaluation-board",
        "BOARD",
        "The board that scores held-out data: a name, MAC or number.",
        "the fastest",
    ),
    option("--boards", "BOARDS", "The boards that --reference stands for.", "all alike"),
)


@click.command()
@click.argument("model", required=False)
@click.argument("data", nargs=-1)
@option(
    "--resume",
    "RUN",
    "Go on from a run's folder, or from one of its checkpoints. MODEL and DATA may be left out.",
)
@option("--replay", "RUN", "Repeat a federated run exactly, as a new run.")
@option(
    "--mode",
    defaults.TRAINING_MODES,
    "pipeline splits the model. The others train on each client's data: federated averages the "
    "adapters, local keeps them apart, and experts adds a router.",
    "pipeline, and local for a classifier",
)
@option("--val", "FILE", "Held-out data.", "a part of DATA")
@options.where(splits=True)
@_training
@option("--group", "COLUMN", "The column or key that names each example's client.")
@option(
    "--clients",
    int,
    "How many clients share data without groups.",
    f"one a board, and at least {defaults.EVEN_CLIENTS}",
)
@_rounds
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
    output.show(tune, settings, as_json, train_results.print_run)


@click.command()
@click.argument("which", type=click.Choice(["text", "sensors"]), default="text")
@click.option("--model", default=defaults.DEMO_MODEL, help="The language model to train.")
@options.where(default_sim=defaults.DEMO_BOARDS)
@_training
@_rounds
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
    output.show(
        on_demo_boards,
        settings,
        as_json,
        train_results.print_run if which == "text" else train_results.print_demo,
    )


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def _refuse(settings: dict[str, Any], names: Iterable[str], reason: str) -> None:
    for name in sorted(names):
        del settings[name]
        if _is_given(name):
            raise click.UsageError(f"{reason.format('--' + name.replace('_', '-'))} Leave it out.")
