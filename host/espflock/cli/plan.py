"""`espflock plan`."""

from collections.abc import Collection
from typing import Any

import click

from espflock import defaults
from espflock.cli import api, options, output, root
from espflock.units import duration_text, rate_text, size_text


@root.command()
@click.argument("model")
@options.option("--boards", "BOARDS", "The boards, as in 2xesp32-s3,4xesp32-c3.", "the fewest that fit")
@click.option("--train/--generate", "training", default=True, help="The work to plan for.")
@options.option("--rank", int, "The adapter's rank.", f"{defaults.RANK}; none to generate")
@click.option("--targets", default=",".join(defaults.TARGETS), help="The matrices that have an adapter.")
@options.planned_batch
@click.option("--streams", default=1, help="Prompts to generate from at once; implies --generate.")
@options.option("--mode", defaults.GENERATING_CHOICES, "Any mode but pipeline implies --generate.", "auto")
@click.option(
    "--temperature", default=defaults.TEMPERATURE, help="The temperature to plan speculative mode for."
)
@options.stack(options.split, options.context, options.bits, *options.linking)
def plan(as_json: bool, **settings: Any) -> None:
    """Show what boards MODEL takes, its split, and its estimated speed. Needs no boards and no weights."""
    result = api.plan(**settings)
    if as_json:
        output.print_json(result)
        return
    if result["bits"] < defaults.INT8:
        output.say(defaults.width_cost(result["bits"]))
        output.say(f"To measure this one: espflock eval MODEL TEXT --bits {result['bits']} --reference\n")
    workload = result["workload"]
    work = "Generating"
    if workload["training"]:
        work = f"Training at rank {workload['rank']} in batches of {result['batch']}"
    work += f", with a context of {workload['context']}"
    if "options" in result:
        output.say(
            f"{result['model']} has {result['parameters']:,} parameters. {work}, it takes by estimate:"
        )
        headings = ("Profile", ">Boards", ">Tokens/s", ">Upload", ">By one port", "Obstacle")
        output.print_table(headings, map(_option_row, result["options"]))
        wired = [option["profile"] for option in result["options"] if option["link"] == "uart"]
        if wired and not (settings["link"] or settings["radio_rate"]):
            output.say(f"These figures are by radio. An {' or '.join(wired)} has none, and works on wires.")
        if not result["fits"]:
            output.say(f"\n{result['verdict']}")
            return
        output.say(f"\nWith --boards {result['boards']}:")
    if not workload["training"]:
        _print_modes(result["modes"].values())
        work = f"\nGenerating in {result['mode']} mode, with a context of {workload['context']}"
    tokens = f"chunks of {workload['chunk']} tokens" if workload["chunk"] > 1 else "tokens"
    output.say(f"{work}, and {tokens} in flight: {workload['in_flight']}.")
    output.stdout().print(output.plan_table(result))
    output.say(output.estimate_text(result))
    if len(result["shards"]) > 1:
        slower = duration_text(result["estimate"]["upload_one_port_s"])
        output.say(f"That upload is with every board on USB; through one port it takes {slower}.")
    if result["split"] and not result["by_hand"]:
        output.say(f"To place the stages by hand, start from: --split {result['split']}")
    if result["measured"]:
        output.say(f"It uses what `doctor` measured on: {', '.join(result['measured'])}.")
    if result["wiring"]:
        output.say("\nJoin all boards' GND pins, and wire:")
        rows = ((w["source"], f"GPIO {w['tx']}", w["target"], f"GPIO {w['rx']}") for w in result["wiring"])
        output.print_table(("From board", "Pin (TX)", "To board", "Pin (RX)"), rows)


def _print_modes(plans: Collection[dict[str, Any]]) -> None:
    fitting = [plan for plan in plans if "refusal" not in plan]
    headings = ("Mode", "Topology", ">Boards", ">Memory", ">Tokens/s", ">Speedup", "Limit")
    output.print_table(headings, map(_mode_row, fitting))
    for plan in plans:
        if "refusal" in plan:
            output.say(f"Not in {plan['mode']} mode: {plan['refusal'].splitlines()[0]}")
        elif plan["estimate"]["speedup"] < 1 < len(plan["shards"]) and not output.is_beyond_any_board(plan):
            several = f"{len(plan['shards'])} in {plan['mode']} mode"
            output.say(f"One board with room for the model is faster than {several}.")
    if any(defaults.MODES[plan["mode"]].guesses for plan in fitting):
        output.say("The speculative rate assumes that guesses are right as often as for story models.")


def _mode_row(plan: dict[str, Any]) -> tuple[object, ...]:
    estimate, shards = plan["estimate"], plan["shards"]
    rates = (rate_text(estimate["tokens_per_s"]), f"{estimate['speedup']:.2f}")
    memory = size_text(sum(shard["bytes"] for shard in shards))
    return plan["mode"], plan["topology"], len(shards), memory, *rates, estimate["bottleneck"]


def _option_row(option: dict[str, Any]) -> tuple[object, ...]:
    rate = "" if option["tokens_per_s"] is None else rate_text(option["tokens_per_s"])
    uploads = (duration_text(option[key]) for key in ("upload_s", "upload_one_port_s"))
    boards = f"{'about ' * bool(option['oversized'])}{option['boards']:,}"
    return option["profile"], boards, rate, *uploads, option["obstacle"] or ""
