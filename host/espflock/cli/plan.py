"""`espflock plan`."""

from typing import Any

import click

from espflock import defaults
from espflock.cli import options, output
from espflock.units import duration_text


@click.command()
@click.argument("model")
@click.option(
    "--boards", metavar="BOARDS", help="As in 2xesp32-s3,4xesp32-c3.  [default: the fewest that hold it]"
)
@click.option("--train/--generate", "training", default=True, help="The work to plan for.")
@click.option("--rank", type=int, help=f"The adapter's rank.  [default: {defaults.RANK}; none to generate]")
@click.option("--targets", default=",".join(defaults.TARGETS), help="The matrices that have an adapter.")
@click.option("--streams", default=1, help="Prompts to generate from at once; implies --generate.")
@options.stack(options.context, *options.linking, options.as_json)
def plan(as_json: bool, **settings: Any) -> None:
    """Show what boards MODEL takes, its split, and its estimated speed. Needs no boards and no weights."""
    from espflock import api

    result = api.plan(**settings)
    if as_json:
        output.print_json(result)
        return
    workload = result["workload"]
    work = f"Training at rank {workload['rank']}" if workload["training"] else "Generating"
    work += f", with a context of {workload['context']}"
    if "options" in result:
        output.say(
            f"{result['model']} has {result['parameters']:,} parameters. {work}, it takes by estimate:"
        )
        headings = ("Profile", ">Boards", ">Tokens/s", ">Upload", ">By one port", "Obstacle")
        output.print_table(output.table(headings, map(_option_row, result["options"])))
        if not result["fits"]:
            output.say(f"\n{result['verdict']}")
            return
        output.say(f"\nWith --boards {result['boards']}:")
    output.say(f"{work} and {workload['in_flight']} in flight:")
    output.print_table(output.plan_table(result))
    output.say(output.estimate_text(result))
    if len(result["shards"]) > 1:
        slower = duration_text(result["estimate"]["upload_one_port_s"])
        output.say(f"That upload is with every board on USB; through one port it takes {slower}.")
    if result["measured"]:
        output.say(f"It uses what `doctor` measured on: {', '.join(result['measured'])}.")
    if result["wiring"]:
        output.say("\nJoin all boards' GND pins, and wire:")
        rows = ((w["source"], f"GPIO {w['tx']}", w["target"], f"GPIO {w['rx']}") for w in result["wiring"])
        output.print_table(output.table(("From board", "Pin (TX)", "To board", "Pin (RX)"), rows))


def _option_row(option: dict[str, Any]) -> tuple[object, ...]:
    rate = "" if option["tokens_per_s"] is None else f"{option['tokens_per_s']:.1f}"
    uploads = (duration_text(option[key]) for key in ("upload_s", "upload_one_port_s"))
    boards = f"{'about ' * bool(option['oversized'])}{option['boards']:,}"
    return option["profile"], boards, rate, *uploads, option["obstacle"] or ""
