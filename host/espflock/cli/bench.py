"""`espflock bench`."""

from collections.abc import Iterator
from typing import Any

import click

from espflock import defaults
from espflock.cli import options, output, root
from espflock.cli.help import GroupedCommands

_CHIPS = {"xtensawin": "Xtensa", "rv32imc": "RV32"}
_HEADINGS = ("Work", "Mode", ">Boards", ">Speedup", ">Estimate", ">Tokens/s", ">Estimate", "Limit")


@root.espflock.group(cls=GroupedCommands)
def bench() -> None:
    """Time every feature, the kernels, and what more boards gain."""


@root.command(within=bench)
@click.argument("model", default=defaults.DEMO_MODEL)
@click.option("--every-position", is_flag=True, help="Replay all tokens, not a sample. Takes minutes.")
@options.tokenizer
def kernels(as_json: bool, **settings: Any) -> None:
    """Run MODEL's kernel calls as ESP32 machine code under QEMU, check them, and count instructions."""
    from espflock.bench.kernels import measure_kernels

    output.show(measure_kernels, settings, as_json, _print_kernels)


def _print_kernels(result: dict[str, Any]) -> None:
    output.say(f"{result['model']}, at a context of {result['context']}. Every result was right.\n")
    _print_counts(result)
    output.say()
    _print_profile(result["profile"])
    for line in ("", *_estimates(result), *result["notes"]):
        output.say(line)


def _print_counts(result: dict[str, Any]) -> None:
    figures = (
        ("per_mac", "A multiply-accumulate, forward", ".2f"),
        ("per_mac_backward", "A multiply-accumulate, backward", ".2f"),
        ("per_token", "A generated token", ","),
        ("per_token_adapted", f"The same, with an adapter of rank {result['rank']}", ","),
        ("per_token_training", "A training token", ","),
        ("sequencer_per_call", "The sequencer, for each kernel call", ","),
        ("per_token_charged", "A generated token, weighted by time", ","),
        ("per_token_training_charged", "A training token, weighted by time", ","),
    )
    columns = [(chip, tier) for chip, tiers in result["per_token"].items() for tier in tiers]
    rows = [
        [
            name,
            *(format(result[key][c][tier], style) if tier in result[key][c] else "" for c, tier in columns),
        ]
        for key, name, style in figures
    ]
    output.print_table(["Instructions (emulated)", *_headings(columns)], rows)
    for chip, count in (result["per_mac_c"] or {}).items():
        output.say(f"C at -O2 takes {count:.2f} a multiply-accumulate on {_CHIPS[chip]}.")


def _print_profile(profile: dict[str, dict[str, Any]]) -> None:
    columns = [(chip, tier) for chip, tiers in profile.items() for tier in tiers]
    counts = [profile[chip][tier] for chip, tier in columns]
    rows = [
        [kernel, f"{first['calls']:g}", *(f"{count[kernel]['instructions']:,}" for count in counts)]
        for kernel, first in counts[0].items()
    ]
    output.print_table(["A generated token, by kernel", ">Calls", *_headings(columns)], rows)


def _headings(columns: list[tuple[str, str]]) -> list[str]:
    return [f">{_CHIPS[chip]}\n{tier}" for chip, tier in columns]


def _estimates(result: dict[str, Any]) -> Iterator[str]:
    def rates(by_tier: dict[str, float]) -> str:
        return ", ".join(f"{tier} {rate:.1f}" for tier, rate in by_tier.items())

    estimate, interpreter = result["estimate"], result["interpreter"]
    ms = {part: f"{seconds * 1000:.1f} ms" for part, seconds in estimate["seconds"].items()}
    yield f"Estimate for one {estimate['profile']}, in tokens/s: {rates(estimate['tokens_per_s'])}."
    yield (
        f"A {estimate['tier']} token spends {ms['kernels']} in kernels, {ms['calls']} in the interpreter "
        f"and {ms['psram']} reading PSRAM."
    )
    if interpreter:
        yield (
            f"Callgrind counts {interpreter['per_token']['generating']:,} {interpreter['architecture']} "
            f"instructions of the interpreter a token."
        )
        yield f"With those in place of a fixed time a call: {rates(estimate['tokens_per_s_callgrind'])}."


@root.command(within=bench)
def hops(as_json: bool) -> None:
    """Count the interpreter's instructions for passing a message between boards."""
    from espflock.bench.hops import count_hops

    output.show(count_hops, {}, as_json, _print_hops)


def _print_hops(result: dict[str, Any]) -> None:
    rows = [
        (case.replace("_", " "), f"{count:,}", f"{result['radio'][case]:,}")
        for case, count in result["wires"].items()
    ]
    output.print_table(("One end of a hop, for a", ">Wires", ">Radio"), rows)
    output.say(f"These are {result['architecture']} instructions of MicroPython, counted on this PC.")


def _counts(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    try:
        return [int(part) for part in text.split(",")] if text is not None else []
    except ValueError:
        raise click.BadParameter("give numbers of boards with commas between, as in 1,2,6.") from None


@root.command(within=bench)
@click.argument("model")
@click.option("--profile", default="esp32-s3-psram", help="The kind of board.")
@click.option("--counts", callback=_counts, help="Numbers of boards.  [default: 1,2,4,6]")
@options.mode("pipeline")
@click.option("--tokens", default=defaults.BENCH_TOKENS, help="Tokens to train on, and the most in a stream.")
@options.planned_batch
@click.option("--prompts", default=20, help="Prompts to continue, in modes other than pipeline.")
@click.option("--temperature", default=0.0, help="The temperature in those modes.")
@options.stack(options.context, options.bits, options.tokenizer, *options.linking)
def scaling(as_json: bool, **settings: Any) -> None:
    """Measure what more boards gain for MODEL, on paced virtual boards."""
    from espflock.bench.scaling import scaling as measure

    output.show(measure, settings, as_json, _print_scaling)


def _print_scaling(result: dict[str, Any]) -> None:
    output.print_table(_HEADINGS, map(_row, result["rows"]))
    for row in result["rows"]:
        boards = f"{row['boards']} board{'s' * (row['boards'] > 1)}"
        rates = [
            f"{mode} on {each['used']}, {each['tokens_per_s']:.1f} ({each['estimated_tokens_per_s']:.1f})"
            for mode, each in row.get("modes", {}).items()
        ]
        if rates:
            output.say(f"Tokens/s (and estimates) with {boards}: {'; '.join(rates)}.")
        if "new_tokens_per_s" in row:
            output.say(f"Not counting the prompts' own tokens, with {boards}: {row['new_tokens_per_s']:.1f}.")
    output.say(f"Measured {output.SOURCES[result['source']]}.")
    if any(row["baseline_source"] == "estimate" for row in result["rows"]):
        output.say("* One board cannot hold the model, so this is against its estimated rate.")
    output.say(f"Record: {result['run']}" + (f"\nPlot: {result['plot']}" if result["plot"] else ""))


def _row(row: dict[str, Any]) -> tuple[object, ...]:
    mark = "*" * (row["baseline_source"] == "estimate")
    speedups = (f"{mark}{row['measured']:.2f}", f"{row['estimated']:.2f}")
    rates = (f"{row['tokens_per_s']:.1f}", f"{row['estimated_tokens_per_s']:.1f}")
    return (row["workload"], row["mode"], row["boards"], *speedups, *rates, row["bottleneck"])


@root.command(within=bench)
@click.argument("model", default=defaults.DEMO_MODEL)
@click.option("--only", multiple=True, metavar="FEATURE", help="Time only this, such as eval. Repeatable.")
def features(as_json: bool, **settings: Any) -> None:
    """Time each feature from the command line, from Python and on a board."""
    from espflock.bench.features import measure_features

    output.show(measure_features, settings, as_json, _print_features)


def _print_features(result: dict[str, Any]) -> None:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        rate = f"{row['rate']:,.{int(row['rate'] < 100)}f} {row['unit']}" if row["unit"] else ""
        return row["feature"], row["interface"], row["input"], f"{row['seconds']:.3f}", rate, row["source"]

    headings = ("Feature", "Interface", "Input", ">Seconds", ">Rate", "Source")
    output.print_table(headings, map(cells, result["rows"]))
    output.say(f"The model is {result['model']}, and a board is an {result['profile']} unless it is named.")
    output.say("pc and virtual: this PC's processor time, with that of any virtual boards.")
    output.say("virtual-paced: the time that a chip is modelled to take, without most of its Python.")
