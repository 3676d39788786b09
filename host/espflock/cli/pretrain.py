"""`espflock pretrain`."""

from typing import Any

import click

from espflock.cli import api, output, root
from espflock.cli.options import option

_WIDEST_MATRIX = 16  # labels
_LISTED_FEATURES = 40


def _sizes(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    return [click.INT(size, option, context) for size in text.split(",")]


@root.command()
@click.argument("table")
@click.option("-o", "--output", required=True, metavar="MODEL", help="The file to write.")
@click.option("--label", default="label", metavar="COL", help="The column with each row's class.")
@option("--group", "COL", "Who or what recorded a row. Accuracy is that on unseen groups.")
@option("--ignore", "COLS", "Columns that are not features, as in side,time.", multiple=True)
@option("--keep", "COLS", "Features that only look like a time or an id.", multiple=True)
@option("--window", int, "TABLE holds raw samples: summarise N of them at a time.", metavar="N")
@option("--hop", int, "Samples from one window to the next.", "half a window", metavar="N")
@click.option("--hidden", default="32", metavar="SIZES", callback=_sizes, help="Hidden layers, as in 64,32.")
@click.option("--folds", default=5, help="Parts to split the groups into for validation; 0 for none.")
@click.option("--seed", default=0, help="The same seed gives the same model on this PC.")
@click.option("--force", is_flag=True, help="Replace a model of the same name.")
def pretrain(as_json: bool, ignore: tuple[str, ...], keep: tuple[str, ...], **settings: Any) -> None:
    """Train a base classifier on the PC from TABLE: a .csv or .xlsx file, or a folder of them.

    For --label and --group, `file`, `folder` and `sheet` stand for the names of a row's file, folder and
    sheet. `prefix` stands for the start of the file's name: `wave` in wave.3f2a.csv or wave_03.csv.
    """
    settings |= {"ignore": ",".join(ignore), "keep": ",".join(keep)}
    output.show(api.pretrain, settings, as_json, _print_result)


def _print_result(result: dict[str, Any]) -> None:
    _print_inputs(result)
    if result["folds"]:
        _print_confusion(result["labels"], result["confusion"])
        _print_accuracy(result)
    output.say_all(result["notes"])
    output.say(
        f"Wrote {result['model']}, a {'-'.join(map(str, result['sizes']))} network trained on all rows."
    )


def _print_inputs(result: dict[str, Any]) -> None:
    window, groups = result["window"], f" in {result['groups']:,} groups" * (result["groups"] > 1)
    if window:
        output.say(f"{result['rows']:,} windows of {window['length']} samples, hop {window['hop']}{groups}.")
    else:
        output.say(f"{result['rows']:,} rows{groups}.")
    names = window["channels"] if window else result["features"]
    more = f" and {len(names) - _LISTED_FEATURES} more" * (len(names) > _LISTED_FEATURES)
    output.say(f"{'Channels' if window else 'Features'}: {', '.join(names[:_LISTED_FEATURES])}{more}\n")


def _print_confusion(labels: list[str], confusion: list[list[int]]) -> None:
    """Columns are numbered, so that long labels fit. Too many for that leave each one's commonest mistake."""
    is_whole = len(labels) <= _WIDEST_MATRIX
    rows = []
    for index, (label, counts) in enumerate(zip(labels, confusion, strict=True)):
        most, other = max((count, labels[at]) for at, count in enumerate(counts) if at != index)
        answers = [count or "." for count in counts] if is_whole else [f"{other} ({most})" if most else ""]
        rows.append([index + 1, label, *answers, f"{counts[index] / sum(counts):.1%}" if any(counts) else ""])
    headings = (
        [f">{number}" for number in range(1, len(labels) + 1)] if is_whole else ["Most often taken for"]
    )
    output.say("Confusion matrix: a row for each true label" + ", a column for each answer" * is_whole)
    output.print_table((">", "Label", *headings, ">Right"), rows)


def _print_accuracy(result: dict[str, Any]) -> None:
    by_group = result["by_group"]
    tested = f"unseen groups, in {result['folds']} folds" if len(by_group) > 1 else "held-out rows"
    output.say(
        f"\nAccuracy on {tested}: {result['accuracy']:.1%} in float, "
        f"{result['integer_accuracy']:.1%} in a board's integers (computed on the PC)."
    )
    if len(by_group) > 1:
        worst, best = min(by_group, key=by_group.get), max(by_group, key=by_group.get)
        output.say(f"By group, from {by_group[worst]:.1%} ({worst}) to {by_group[best]:.1%} ({best}).")
