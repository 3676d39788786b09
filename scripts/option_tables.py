"""Writes the options' tables in docs/reference/commands.md, from the commands themselves.

Run it after any change to an option. It writes from each `<!-- options: COMMAND -->` to `<!-- end -->`.
"""

import re
from pathlib import Path

import click

from espflock.cli import espflock
from espflock.cli.help import SHARED, GroupedCommand, Row

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
_PLACE = re.compile(r"<!-- options: (.*?) -->\n.*?<!-- end -->", re.DOTALL)

Group = tuple[str, tuple[Row, ...]]  # a title and its options


def _context(path: str) -> click.Context:
    context = click.Context(espflock, info_name="espflock", **espflock.context_settings)
    for word in path.split():
        assert isinstance(context.command, click.Group)
        context = click.Context(context.command.commands[word], context, word)
    return context


def _groups(context: click.Context) -> list[Group]:
    assert isinstance(context.command, GroupedCommand)
    return [(title, tuple(rows)) for title, rows in context.command.groups(context)]


def _row(option: str, help_text: str) -> str:
    """click puts the default, the range and `required` in brackets after the meaning."""
    meaning, *brackets = help_text.split("  [")
    default = ""
    for note in (each.removesuffix("]") for each in brackets):
        if limits := re.fullmatch(r"(\d+)<=x<=(\d+)", note):
            meaning += f" It is from {limits[1]} to {limits[2]}."
        else:
            default = note.removeprefix("default: ")
    cells = [f"`{option}`", *(re.sub(r"--[a-z-]+", r"`\g<0>`", text) for text in (meaning, default))]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _table(groups: list[Group]) -> list[str]:
    lines = ["| Option | Meaning | Default |", "|---|---|---|"]
    for title, rows in groups:
        lines += [f"| **{title}** | | |"] * (len(groups) > 1) + [_row(*row) for row in rows]
    return [*lines, ""] if groups else []


def filled(page: str) -> str:
    """A group of options is listed once. Later commands that have the same group link to it."""
    listed: dict[str, list[Group]] = {}  # by the link to their table

    def fill(place: re.Match[str]) -> str:
        name = place[1]
        if name == "shared":
            lines, link = [], "[shared options](#shared-options)"
            groups = [group for group in _groups(_context("train")) if group[0] in SHARED]
        else:
            context = _context(name)
            usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
            lines, link = ["```text", usage, "```", ""], f"options of [`{name}`](#{name.replace(' ', '-')})"
            groups = _groups(context)
        sentences = [
            f"It takes these {elsewhere}: {', '.join(titles)}."
            for elsewhere, theirs in listed.items()
            if (titles := [group[0].lower() for group in groups if group in theirs])
        ]
        listed[link] = [group for group in groups if not any(group in theirs for theirs in listed.values())]
        return "\n".join(
            [f"<!-- options: {name} -->", *lines, *_table(listed[link]), *sentences, "<!-- end -->"]
        )

    return _PLACE.sub(fill, page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8", newline="\n")
