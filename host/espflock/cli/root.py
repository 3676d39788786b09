"""The command `espflock` itself, and what it does for each of those under it."""

from collections import Counter

import click

from espflock.cli import options
from espflock.cli.help import GroupedCommand, GroupedCommands


class _Commands(GroupedCommands):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx.info_name, None, args)
        return super().parse_args(ctx, args)


def _refuse_repeats(
    command: click.Command, name: str | None, parent: click.Context | None, arguments: list[str]
) -> None:
    """Of an option that takes one value, click would keep the last and drop the others without a word."""
    context = click.Context(command, parent, name, resilient_parsing=True, **command.context_settings)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if not isinstance(option, click.Option) or option.multiple or option.count or count == 1:
            continue
        if option.secondary_opts or not option.is_flag:
            names = "/".join([max(option.opts, key=len), *option.secondary_opts])
            raise click.UsageError(f"{names} is given {count} times, and takes one value. Keep one.", context)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
        _refuse_repeats(inner, rest[0], context, rest[1:])


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="espflock")
def espflock() -> None:
    """Run and fine-tune a model across ESP32 boards. Start with: espflock demo"""


def command(name: str | None = None, within: click.Group = espflock) -> options.Decorator:
    """Adds a command. Each takes --json."""
    meaning = "Print one JSON document; progress goes to stderr."
    as_json = click.option("--json", "as_json", is_flag=True, help=meaning)
    return options.stack(within.command(name, cls=GroupedCommand), as_json)
