"""`espflock plan`."""

from typing import Any

import click

from espflock import defaults
from espflock.cli import options, output


@click.command()
@click.argument("model")
@click.option("--boards", required=True, metavar="BOARDS", help="As in 2xesp32-s3,4xesp32-c3.")
@click.option("--train/--generate", "training", default=True, help="The work to plan for.")
@click.option("--rank", type=int, help=f"The adapter's rank.  [default: {defaults.RANK}; none to generate]")
@click.option("--streams", default=1, help="Prompts to generate from at once; implies --generate.")
@options.stack(options.context, *options.linking, options.as_json)
def plan(as_json: bool, **settings: Any) -> None:
    """Show how MODEL would be split, and its estimated speed. Needs no boards."""
    from espflock import api

    result = api.plan(**settings)
    if as_json:
        output.print_json(result)
        return
    workload = result["workload"]
    work = f"Training at rank {workload['rank']}" if workload["training"] else "Generating"
    output.say(f"{work}, with a context of {workload['context']} and {workload['in_flight']} in flight:")
    output.print_table(output.plan_table(result))
    output.say(output.estimate_text(result))
    if result["measured"]:
        output.say(f"It uses what `doctor` measured on: {', '.join(result['measured'])}.")
    if result["wiring"]:
        output.say("\nJoin all boards' GND pins, and wire:")
        rows = ((w["source"], f"GPIO {w['tx']}", w["target"], f"GPIO {w['rx']}") for w in result["wiring"])
        output.print_table(output.table(("From board", "Pin (TX)", "To board", "Pin (RX)"), rows))
