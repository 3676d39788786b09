"""`espflock runs`, `report` and `export`: what runs have left."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from espflock.cli import api, options, output, root
from espflock.units import command_text

_LISTED = ("Run", "Status", "Mode", "Data", ">Trained on", ">Loss or accuracy", ">A second", "Source")
_RESULTS = {
    "exact_match_before": ("Right answers before", ".1%"),
    "exact_match_after": ("Right answers after", ".1%"),
    "exact_match_last": ("Right answers at the end", ".1%"),
    "accuracy_before": ("Held-out accuracy before", ".1%"),
    "accuracy_after": ("Held-out accuracy after", ".1%"),
    "accuracy_last": ("Held-out accuracy at the end", ".1%"),
    "loss_before": ("Held-out loss before", ".3f"),
    "loss_after": ("Held-out loss after", ".3f"),
    "loss_last": ("Held-out loss at the end", ".3f"),
    "tokens_trained": ("{unit} trained", ","),
    "rounds": ("Rounds", ","),
    "best_step": ("{step} kept", ","),
    "tokens_per_s": ("{unit}/s", ",.1f"),
    "recoveries": ("Recoveries", ","),
}
_HASH_DIGITS = 12


@root.command()
@click.argument("chosen", metavar="[RUN]...", nargs=-1)
def runs(chosen: tuple[str, ...], as_json: bool) -> None:
    """List the runs under ./runs, or compare those named."""
    result = api.runs(*chosen)
    if as_json:
        output.print_json(result)
    elif chosen:
        _compare(result["runs"], result["differing"])
    elif result["runs"]:
        _print(_LISTED, map(_listed, result["runs"]))
    else:
        output.say("There are no runs under ./runs. `espflock demo` makes one.")


@root.command()
@click.argument("run", required=False, metavar="RUN")
@click.option("-o", "--output", "file", metavar="FILE", help="Where to write.  [default: RUN/report.html]")
@click.option(
    "--csv",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Also write accuracy by round and board as a table.  [default: RUN/rounds.csv]",
)
def report(run: str | None, file: str | None, csv: str | None, as_json: bool) -> None:
    """Write one HTML page about RUN, which opens without a network."""
    if run is None:
        if not csv:
            raise click.UsageError("Missing argument 'RUN'.")
        run, csv = csv, ""  # as in `report --csv RUN`
    result = api.report(run, file, csv=csv or csv is not None)
    if as_json:
        output.print_json(result)
    else:
        output.say(f"Wrote {' and '.join(result[key] for key in ('report', 'csv') if key in result)}")


def _listed(run: dict[str, Any]) -> tuple[object, ...]:
    settings = run["settings"] if isinstance(run.get("settings"), dict) else {}
    data = Path(str(settings.get("data") or "")).name or settings.get("command")
    key = next((key for key in ("exact_match", "accuracy") if run.get(f"{key}_before") is not None), "loss")
    form = ".2f" if key == "loss" else ".1%"
    change = " to ".join(filter(None, (_figure(run, f"{key}_{when}", form) for when in ("before", "after"))))
    count = _figure({"tokens_trained": settings.get("tokens")} | run, "tokens_trained", ",")
    trained = count and f"{count} {_unit(run)}"
    speed = _figure(run, "tokens_per_s", ",.0f")
    return (
        run["run"],
        run.get("status"),
        settings.get("mode"),
        data,
        trained,
        change,
        speed,
        run.get("source"),
    )


def _unit(run: dict[str, Any]) -> str:
    return "rows" if run.get("unit") == "rows" else "tokens"


def _compare(compared: list[dict[str, Any]], differing: dict[str, list[Any]]) -> None:
    numbers = [str(number) for number in range(1, len(compared) + 1)]
    for number, run in zip(numbers, compared, strict=True):
        output.say(f"{number}: {_one_line(run['run'])}")
    rows: list[list[object]] = [["Status", *(run.get("status") for run in compared)]]
    words = {
        "unit": " or ".join(sorted(set(map(_unit, compared)))).capitalize(),
        "step": " or ".join(
            sorted({"round" if "clients" in run else "step" for run in compared})
        ).capitalize(),
    }
    rows += [
        [name.format(**words), *(_figure(run, key, form) for run in compared)]
        for key, (name, form) in _RESULTS.items()
    ]
    rows += [["Source", *(run.get("source") for run in compared)]]
    rows += [["Adapter", *(_shortened("sha256", run.get("adapter_sha256")) for run in compared)]]
    rows = [row for row in rows if any(row[1:])]
    if differing:
        rows += [[], ["Settings that differ"]]
        rows += [[key, *(_shortened(key, value) for value in values)] for key, values in differing.items()]
    output.say()
    _print(("Result", *numbers), rows)
    if len(compared) > 1 and not differing:
        output.say("\nThe settings are the same.")
    if len({run["loss_before"] for run in compared if isinstance(run.get("loss_before"), float)}) > 1:
        output.say(
            "\nThe losses before differ, so these runs did not start alike or held out different data."
        )
    if len({str(run["source"]) for run in compared if run.get("tokens_per_s") and "source" in run}) > 1:
        output.say(
            "\nThe rates have different sources. Those of `virtual` and `reference` are the PC's speed."
        )


def _figure(run: dict[str, Any], key: str, form: str) -> str:
    return format(run[key], form) if isinstance(run.get(key), int | float) else ""


def _shortened(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_shortened(key, each) for each in value]
    return value[:_HASH_DIGITS] if key.endswith("sha256") and isinstance(value, str) else value


def _one_line(value: object) -> str:
    from espflock.runs.history import setting_text

    return setting_text(value).replace("\n", "\\n")


def _print(headings: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
    output.print_table(headings, (list(map(_one_line, row)) for row in rows))


@root.command()
@click.argument("model", required=False)
@click.option(
    "--format",
    required=True,
    type=click.Choice(["peft", "llama2c"]),
    help="A folder for Hugging Face's PEFT, or one merged model for llama2.c.",
)
@click.option("-o", "--output", required=True, metavar="PATH", help="The folder or the .bin file to write.")
@click.option("--force", is_flag=True, help="Replace files of the same names.")
@options.stack(options.adapter, options.bits, options.tokenizer)
def export(as_json: bool, **settings: Any) -> None:
    """Write MODEL's adapter, or MODEL merged with it, for other programs.

    MODEL may be a run or an adapter, and may be left out with --adapter.
    """
    output.show(api.export, settings, as_json, _print_export)


def _print_export(result: dict[str, Any]) -> None:
    path = result["path"]
    if result["format"] == "peft":
        output.say(f"Wrote the adapter and its tokenizer to {path}. To load them in Python:\n")
        output.say("    import peft, transformers")
        output.say(f"    model = peft.AutoPeftModelForCausalLM.from_pretrained({path!r})")
        output.say(f"    tokenizer = transformers.AutoTokenizer.from_pretrained({path!r})")
        output.say(f"\nPEFT takes the base model from {result['base']}.")
    else:
        output.say(f"Wrote {path} and {result['tokenizer']}.")
        output.say("llama2.c's `run` takes the model first, and the tokenizer after -z. To try it here:\n")
        output.say(f"    {command_text('generate', path, '--reference')}")
    output.say_all(result["notes"])
