"""`espflock bench scaling`."""

from typing import Any

import click

from espflock import defaults
from espflock.cli import options, output

_HEADINGS = ("Work", "Mode", ">Boards", ">Speedup", ">Estimate", ">Tokens/s", ">Estimate", "Limit")


def _counts(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    try:
        return [int(part) for part in text.split(",")] if text is not None else []
    except ValueError:
        raise click.BadParameter("give numbers of boards with commas between, as in 1,2,6.") from None


@click.command()
@click.argument("model")
@click.option("--profile", default="esp32-s3-psram", help="The kind of board.")
@click.option("--counts", callback=_counts, help="Numbers of boards.  [default: 1,2,4,6]")
@click.option(
    "--mode",
    type=click.Choice([*defaults.GENERATING_MODES, "experts", "auto"]),
    default="pipeline",
    help="How boards share the work.",
)
@click.option("--tokens", default=defaults.BENCH_TOKENS, help="Tokens to train on, and the most in a stream.")
@click.option("--prompts", default=20, help="Prompts to continue, in modes other than pipeline.")
@click.option("--temperature", default=0.0, help="The temperature in those modes.")
@options.stack(options.context, options.tokenizer, *options.linking, options.as_json)
def scaling(as_json: bool, **settings: Any) -> None:
    """Measure what more boards gain for MODEL, on paced virtual boards."""
    from espflock.bench.scaling import scaling as measure
    from espflock.cli.display import display

    with display() as observer:
        result = measure(**settings, observer=observer)
    if as_json:
        output.print_json(result)
        return
    output.print_table(output.table(_HEADINGS, map(_row, result["rows"])))
    for row in result["rows"]:
        rates = [
            f"{mode} on {each['used']}, {each['tokens_per_s']:.1f} ({each['estimated_tokens_per_s']:.1f})"
            for mode, each in row.get("modes", {}).items()
        ]
        if rates:
            output.say(f"Tokens/s (and estimates) with {row['boards']} boards: {'; '.join(rates)}.")
    output.say(f"Measured {output.SOURCES[result['source']]}.")
    if any(row["baseline_source"] == "estimate" for row in result["rows"]):
        output.say("* One board cannot hold the model, so this is against its estimated rate.")
    output.say(f"Record: {result['run']}" + (f"\nPlot: {result['plot']}" if result["plot"] else ""))


def _row(row: dict[str, Any]) -> tuple[object, ...]:
    mark = "*" * (row["baseline_source"] == "estimate")
    speedups = (f"{mark}{row['measured']:.2f}", f"{row['estimated']:.2f}")
    rates = (f"{row['tokens_per_s']:.1f}", f"{row['estimated_tokens_per_s']:.1f}")
    return (row["workload"], row["mode"], row["boards"], *speedups, *rates, row["bottleneck"])
