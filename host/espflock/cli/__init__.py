"""The command line. A command parses, calls `espflock.api` and prints."""

from collections import Counter

import click

from espflock.cli import bench, boards, deploy, doctor, flash, inference, plan, pretrain, runs, sim, train
from espflock.cli.help import GroupedCommands, grouped
from espflock.cli.output import printable
from espflock.errors import RunError, UserError

_INTERRUPTED = 130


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


_COMMANDS = (
    train.demo,
    train.train,
    inference.generate,
    inference.answer,
    inference.evaluate,
    plan.plan,
    flash.flash,
    boards.discover,
    doctor.doctor,
    boards.monitor,
    boards.name,
    boards.blink,
    sim.sim,
    pretrain.pretrain,
    deploy.deploy,
    deploy.pull,
    runs.runs,
    runs.report,
    runs.export,
    bench.bench,
)


@click.group(
    cls=_Commands,
    commands=[grouped(command) for command in _COMMANDS],
    context_settings={"show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="espflock")
def espflock() -> None:
    """Run and fine-tune a model across ESP32 boards. Start with: espflock demo"""


def main(arguments: list[str] | None = None) -> int:
    try:
        return espflock.main(arguments, "espflock", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return _INTERRUPTED
    except (UserError, RunError, OSError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        return 2 if isinstance(error, UserError) else 1
