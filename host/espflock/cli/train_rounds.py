"""What `train` and `demo sensors` take and show in the modes `federated` and `local`."""

from collections.abc import Iterable
from typing import Any

import click

from espflock import defaults
from espflock.cli import options
from espflock.cli.output import SOURCES, print_table, say, table
from espflock.devices.names import shown
from espflock.runs import conclusions
from espflock.units import command_text

_MOST_LISTED = 40


def _default(name: str, for_text: int) -> str:
    return f"[default: {for_text}, and {defaults.CLASSIFIER_ANCHORS[name]} for a classifier]"


grouping = options.stack(
    click.option("--group", metavar="COLUMN", help="The column or key that names each example's client."),
    click.option(
        "--clients",
        type=int,
        help=f"How many clients share data without groups.  "
        f"[default: one a board, and at least {defaults.EVEN_CLIENTS}]",
    ),
)
rounds = options.stack(
    click.option(
        "--rounds",
        type=int,
        help=f"Rounds, in place of --tokens.  [default: {defaults.CLASSIFIER_ROUNDS} for a classifier]",
    ),
    click.option("--fraction", type=float, help="The share of clients in each round.  [default: 1]"),
    click.option(
        "--cadence",
        type=click.Choice(defaults.CADENCES),
        help="Faster boards do more batches, by their profiles or their timings; or all do as many.  "
        f"[default: {defaults.CADENCES[0]}]",
    ),
    click.option(
        "--anchor",
        type=int,
        help=f"The slowest board's batches in the first round.  {_default('anchor', defaults.ANCHOR)}",
    ),
    click.option(
        "--max-anchor",
        type=int,
        help=f"The most that --anchor grows to.  {_default('max_anchor', defaults.MAX_ANCHOR)}",
    ),
    click.option(
        "--meta-controller/--no-meta-controller",
        default=None,
        help="Shorten rounds when the rate drops or the clients drift apart.  [default: on]",
    ),
    click.option(
        "--aggregate", metavar="FILE:FUNCTION", help="Combine updates on the PC, with your own rule."
    ),
    click.option(
        "--checkpoint-board",
        metavar="BOARD",
        help="The board that sends the mean to the PC: a name, MAC or number.  [default: the fastest]",
    ),
    click.option(
        "--evaluation-board",
        metavar="BOARD",
        help="The board that scores held-out data: a name, MAC or number.  [default: the fastest]",
    ),
    click.option(
        "--boards", metavar="BOARDS", help="The boards that --reference stands for.  [default: all alike]"
    ),
)


def print_result(result: dict[str, Any]) -> None:
    settings, clients, unit = result["settings"], result["clients"], result["unit"]
    say()
    if len(clients) <= _MOST_LISTED:
        rows = [
            (shown(each["name"]), shown(each["board"] or ""), each["rows"], *_change(each, unit))
            for each in clients
        ]
        headings = ("Client", "Board", ">Rows" if unit == "rows" else ">Windows", ">Before", ">After")
        columns = len(headings) if any(row[-1] for row in rows) else 3
        print_table(table(headings[:columns], (row[:columns] for row in rows)))
        say()
    print_classes(result)
    if unit == "rows":
        say("Held-out accuracy: {} before, {} after".format(*_change(result, unit)))
    say("Held-out loss: {} before, {} after".format(*_change(result, "tokens")))
    say_all(conclusions.kept_step(result))
    say_all(conclusions.dropped_tuning(result, shown))
    length = f" in {result['rounds']} rounds" if "rounds" in result else ""
    rate = f"{result['tokens_trained']:,} {unit}{length}, at {result['tokens_per_s']:.0f} a second"
    say(f"Trained on {rate}, {SOURCES[result['source']]}.")
    if result["recoveries"]:
        say(f"Recoveries: {result['recoveries']}.")
    say_all(conclusions.hand_over(result, shown))
    say(f"Adapter{'s' * ('adapters' in result)}: {result['adapter']}")
    say(f"Report: {command_text('report', result['run'])}")
    mode = defaults.mode_named(settings["mode"])
    if mode.averages:
        say(f"Repeat it exactly: {command_text('train', '--replay', result['run'])}")
    if mode.routed:
        where = settings["where"]
        place = ["--sim", where["sim"]] if where["sim"] else ["--reference"] * where["reference"]
        command = command_text("generate", settings["model"], "PROMPT", "--adapter", result["run"], *place)
        say(f"Try it: {command}")


def print_classes(result: dict[str, Any]) -> None:
    if not (classes := result.get("classes")):
        return
    rows = [(each["label"], each["rows"], *_change(each, "rows")) for each in classes if each["rows"]]
    if any(row[2] for row in rows):
        print_table(table(("Class", ">Tested on", ">Before", ">After"), rows))
    else:
        print_table(table(("Class", ">Tested on", ">Right"), [(*row[:2], row[3]) for row in rows]))
    say_all(conclusions.unchecked(result, shown))
    say()


def say_all(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        say(sentence)


def print_demo(result: dict[str, Any]) -> None:
    alone, settings = result["local"], result["settings"]
    pairs = [*zip(result["clients"], alone["clients"], strict=True), (result | {"name": "All"}, alone)]
    rows = [(each["name"], *_change(own, "rows"), _change(each, "rows")[1]) for each, own in pairs]
    say("\nAccuracy on each person's later windows:")
    print_table(table(("Person", ">Pretrained", ">Alone", ">Together"), rows))
    say("\nBy exercise:")
    pairs = list(zip(result["classes"], alone["classes"], strict=True))
    rows = [(each["label"], *_change(own, "rows"), _change(each, "rows")[1]) for each, own in pairs]
    print_table(table(("Exercise", ">Pretrained", ">Alone", ">Together"), rows))
    say(f"\nSource: {result['source']}. Only adapters went from board to board.")
    say(f"Report: {result['report']}")
    data = (settings["model"], settings["data"], "--group", settings["group"], "--val", settings["val"])
    used = settings["where"]
    where = ("--reference",) if used["reference"] else ("--sim", used["sim"] or defaults.SENSOR_BOARDS)
    say(f"Try it: {command_text('train', *data, '--mode', 'federated', *where)}")


def _change(figures: dict[str, Any], unit: str) -> list[str]:
    name, form = ("accuracy", ".1%") if unit == "rows" else ("loss", ".2f")
    values = (figures[f"{name}_{when}"] for when in ("before", "after"))
    return ["" if value is None else format(value, form) for value in values]
