"""Results on stdout. Whatever came from a user, a model or a board is shown as text."""

import io
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from espflock.units import duration_text, rate_text, size_text

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_LARGEST_PSRAM = 8 << 20  # of an S3
SOURCES = {
    "hardware": "measured on hardware",
    "virtual-paced": "on paced virtual boards, in the time that chips are modelled to take",
    "virtual": "on unpaced virtual boards, so it is this PC's speed",
    "reference": "in the reference on the PC",
}
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPED_WIDTH = 200


def printable(text: str) -> str:
    """Control characters become their escapes, so that none reaches the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def brief(text: str, most: int = 60) -> str:
    """On one short line."""
    line = text.replace("\n", "\\n")
    return line if len(line) <= most else f"{line[: most - 3]}..."


def _accept_any_text() -> None:
    """A pipe on Windows is seldom UTF-8. What it cannot hold is escaped, as on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str = "", *, nl: bool = True) -> None:
    _accept_any_text()
    click.echo(printable(text), nl=nl)


def say_all(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        say(sentence)


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2))


def show(
    work: Callable[..., dict[str, Any]],
    settings: dict[str, Any],
    as_json: bool,
    in_words: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """Does the work with its progress on display. Prints the result, and returns it."""
    from espflock.cli.display import display

    with display() as observer:
        result = work(observer=observer, **settings)
    (print_json if as_json else in_words)(result)
    return result


def deployment_lines(boards: Iterable[dict[str, Any]]) -> list[str]:
    """What the deployed ones among them run. A language model's boards share a sentence."""
    from espflock.devices.deployment import Deployment

    lines = []
    for board in boards:
        if not (about := board["deployed"]):
            continue
        record, rows = Deployment.of(about), about.get("rows")
        if len(record.boards) > 1:
            lines.append(f"The boards run {record}.")
        else:
            learned = "" if rows is None else f", and has learned {sum(rows)} rows"
            lines.append(f"Board {board_text(board)} runs {record}{learned}.")
    return list(dict.fromkeys(lines))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A heading that starts with `>` gives a column aligned to the right."""
    from rich.table import Table
    from rich.text import Text

    built = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        built.add_column(
            heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        built.add_row(*(Text(printable(str(cell))) for cell in row))
    return built


def stdout() -> "Console":
    from rich.console import Console

    _accept_any_text()
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    stdout().print(table(headings, rows))


def board_text(board: dict[str, Any]) -> str:
    return str(board["name"] or board["mac"])


def plan_table(plan: dict[str, Any]) -> "Table":
    named = any(shard.get("name") for shard in plan["shards"])
    return table(
        ("Board", *["Name"] * named, "Profile", "Stages", ">Needs", ">Capacity"),
        (
            (
                shard["board"],
                *[shard.get("name") or ""] * named,
                shard["profile"],
                shard["holds"],
                size_text(shard["bytes"]),
                size_text(shard["capacity"]),
            )
            for shard in plan["shards"]
        ),
    )


def is_beyond_any_board(plan: dict[str, Any]) -> bool:
    """Its speedup is then against a board that does not exist."""
    return bool(sum(shard.get("file_bytes", 0) for shard in plan["shards"]) > _LARGEST_PSRAM)


def estimate_text(plan: dict[str, Any]) -> str:
    estimate, count = plan["estimate"], len(plan["shards"])
    text = f"Estimate for real boards: {rate_text(estimate['tokens_per_s'])} tokens/s"
    if estimate["tokens_per_s"] < 1:
        text += f", or {1 / estimate['tokens_per_s']:.1f} s a token"
    if count > 1 and not is_beyond_any_board(plan):
        text += f", {estimate['speedup']:.2f} times one board alone"
    text += f".\nThe limit is {estimate['bottleneck']}. "
    text += f"A first upload takes {duration_text(estimate['upload_s'])}."
    if on_flash := max(shard.get("weights_on_flash", 0) for shard in plan["shards"]):
        text += (
            f"\nA board reads up to {size_text(on_flash)} of weights from flash, for lack of memory. "
            "More memory or more boards would be quicker."
        )
    if left_out := plan["left_out"]:
        names = ", ".join(plan["names"][board] or str(board) for board in left_out)
        subject = f"Boards {names} are" if len(left_out) > 1 else f"Board {names} is"
        reason = "--split gives no stage" if plan["by_hand"] else "too small for a stage, or no gain in speed"
        text += f"\n{subject} left out: {reason}."
    everyone = plan["with_all_boards"] or estimate
    offered = count + len(left_out) if plan["with_all_boards"] else count
    if everyone["speedup"] < 1 < offered and not is_beyond_any_board(plan):
        text += (
            f"\nOne board with room for the model is faster than {offered}, which would give "
            f"{everyone['speedup']:.2f} times its speed because of {everyone['bottleneck']}."
        )
    return text


def tally_text(tally: dict[str, Any]) -> str:
    lines = []
    for link, name in (("boards", "Between boards"), ("console", "USB")):
        total = Counter[str]()
        for row in tally["links"]:
            total.update(
                {key: value for key, value in row.items() if row["link"] == link and isinstance(value, int)}
            )
        ways = [
            f"{total[f'frames_{way}']:,} ({size_text(total[f'bytes_{way}'])})" for way in ("sent", "received")
        ]
        lines.append(
            f"{name}: {ways[0]} out, {ways[1]} in, {total['resends']:,} resent, {total['damaged']:,} bad"
        )
    recovery = tally["recovery"]
    if errors := [f"{count} {kind}" for kind, count in recovery["errors"].items() if count]:
        lines.append(
            f"Errors: {', '.join(errors)} in {recovery['operations']:,} operations; "
            f"{recovery['worked']} of {recovery['attempted']} recoveries worked, "
            f"in {recovery['seconds']:.1f} s"
        )
    return "\n".join(lines)
