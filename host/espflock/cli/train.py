"""`espflock train` and `espflock demo`."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import click

from espflock import defaults
from espflock.cli import api, options, output, root, train_results
from espflock.cli.options import Decorator, option
from espflock.settings import Settings, flag


def _settings(*left_out: str) -> Decorator:
    fields = (each.name for each in dataclasses.fields(Settings) if each.metadata)
    return options.stack(
        *(options.setting(name) for name in fields if name not in left_out),
        option("--checkpoint-seconds", float, "Seconds between checkpoints.", "as often as costs under 5%"),
        options.context_of_data,
        options.tokenizer,
    )


@root.command()
@click.argument("model", required=False)
@click.argument("data", nargs=-1)
@option(
    "--resume",
    "RUN",
    "Go on from a run's folder, or from one of its checkpoints. MODEL and DATA may be left out.",
)
@option("--replay", "RUN", "Repeat a federated run exactly, as a new run.")
@options.where(splits=True)
@option(
    "--clients",
    int,
    "How many clients share data without groups.",
    f"one a board, and at least {defaults.EVEN_CLIENTS}",
)
@_settings()
def train(as_json: bool, resume: str | None, replay: str | None, data: tuple[str, ...], **given: Any) -> None:
    """Fine-tune MODEL on DATA: a text file, a JSONL file, a folder of them, or a classifier's table.

    MODEL is a llama2.c or GGUF file, a Hugging Face folder or name, a classifier from `pretrain`, or one of:
    fables, fables-mini, stories260K. A run or an adapter in its place is trained on.
    Without DATA, deployed boards train on the rows that they have learned.
    With --mode experts, each DATA is the text of one expert.
    """
    if resume is None and replay is None:
        given["model"], data = options.model_first(given["model"], data, given["adapter"])
    given, (first, *more_data) = _given(given), data or [None]
    if resume is not None and replay is not None:
        raise click.UsageError("Give either --resume or --replay.")
    if resume is not None:
        tune = functools.partial(api.resume, resume, data=first, more_data=more_data)
    elif replay is not None:
        tune = functools.partial(api.replay, replay, data=first, more_data=more_data)
    elif "model" not in given and "adapter" not in given:
        raise click.UsageError("Give MODEL and DATA, or --resume RUN.")
    else:
        tune = functools.partial(api.train, given.pop("model", None), *data)
    output.show(tune, given, as_json, train_results.print_run)


@root.command()
@click.argument("which", type=click.Choice(["commands", "text", "sensors"]), default="commands")
@click.option("--model", default=defaults.DEMO_MODEL, help="The language model to train.")
@options.where(default_sim=defaults.DEMO_BOARDS)
@_settings("mode", "val", "prompt_column", "answer_column", "group")
def demo(which: str, as_json: bool, **given: Any) -> None:
    """Teach a story model to turn requests into commands, on six virtual boards.

    With `text`: teach it to keep a ship's log.

    With `sensors`: teach a smartwatch classifier eight new people, on eight boards, alone and together.

    On a PC that cannot run virtual boards, the reference stands in for them, unless you give --sim.
    """
    given = _given(given)
    if (where := given["where"]).sim and not _is_given("sim"):
        sim = defaults.SENSOR_BOARDS if which == "sensors" else defaults.DEMO_BOARDS
        is_plain = where == api.Where(where.sim)  # --paced, --link and the like ask for boards
        given["where"] = None if is_plain else dataclasses.replace(where, sim=sim)
    if which != "sensors":
        _refuse(given.keys() & defaults.MODES["federated"].options, "{} is for `demo sensors`.")
        output.show(api.demo_text if which == "text" else api.demo, given, as_json, train_results.print_run)
    else:
        _refuse(given.keys() & {"model", "prompt", "checkpoint_seconds"}, "`demo sensors` takes no {}.")
        output.show(api.demo_sensors, given, as_json, train_results.print_demo)


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def _given(parameters: dict[str, Any]) -> dict[str, Any]:
    """The library has the defaults of the rest, and a resumed run its own."""
    return {name: value for name, value in parameters.items() if name == "where" or _is_given(name)}


def _refuse(names: Collection[str], reason: str) -> None:
    if names:
        raise click.UsageError(f"{reason.format(flag(min(names)))} Leave it out.")
