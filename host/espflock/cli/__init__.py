"""The command line. A command parses, calls `espflock.api` and prints."""

import click

from espflock.cli import (
    bench,
    blink,
    deploy,
    discover,
    doctor,
    evaluate,
    export,
    flash,
    generate,
    monitor,
    name,
    plan,
    pretrain,
    report,
    runs,
    sim,
    train,
)
from espflock.cli.output import printable
from espflock.errors import RunError, UserError

_INTERRUPTED = 130


@click.group(
    commands=[
        train.demo,
        flash.flash,
        doctor.doctor,
        sim.sim,
        discover.discover,
        blink.blink,
        name.name,
        monitor.monitor,
        plan.plan,
        generate.generate,
        train.train,
        evaluate.evaluate,
        pretrain.pretrain,
        deploy.deploy,
        deploy.pull,
        export.export,
        runs.runs,
        report.report,
        bench.bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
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
