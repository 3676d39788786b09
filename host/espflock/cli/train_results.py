"""The result of `train` and `demo`, in words."""

import os
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cli.output import SOURCES, brief, print_table, say, say_all
from espflock.devices.names import shown
from espflock.runs import conclusions
from espflock.units import command_text, rate_text

_MOST_LISTED = 40
_LONGEST_SHOWN = 200  # characters of a question or an answer


def print_run(result: dict[str, Any]) -> None:
    from espflock.runs.history import History

    with History(Path(result["run"]), result).reading():  # that of a finished run comes from its file
        mode = defaults.mode_named(result["settings"].get("mode"))
        if mode.in_rounds:
            _print_clients(result)
        elif result["settings"]["prompt"] or "answers_after" not in result:
            say(f"\nBefore: {result['text_before']}\n\nAfter:  {result['text_after']}\n")
        else:
            say()
        print_answers(result)
        _print_ending(result, mode)


def print_answers(result: dict[str, Any]) -> None:
    if compared := conclusions.answers_compared(result):
        say(f"{conclusions.COMPARED_TITLE}:")
        for question, before, after, verdict in compared:
            say(f"  {brief(question, _LONGEST_SHOWN)}\n    Before: {brief(before)}")
            say(f"    After:  {brief(after, _LONGEST_SHOWN)}  ({verdict})")
        say()
    title, wrong = conclusions.wrong_answers(result)
    if wrong:
        say(f"{title}:")
        rows = ([brief(cell, _LONGEST_SHOWN) for cell in row] for row in wrong)
        print_table(conclusions.WRONG_HEADINGS, rows)
        say()


def _print_clients(result: dict[str, Any]) -> None:
    # A classifier has no figures if the boards with its held-out rows were lost, and an older run no classes.
    key = "accuracy" if "classes" in result or result["accuracy_before"] is not None else "loss"
    examples = "Pairs" if "questions" in result else "Rows" if key == "accuracy" else "Windows"
    say()
    if len(result["clients"]) <= _MOST_LISTED:
        rows = [
            (shown(each["name"]), shown(each["board"] or ""), each["rows"], *_change(each, key))
            for each in result["clients"]
        ]
        headings = ("Client", "Board", f">{examples}", ">Before", ">After")
        columns = len(headings) if any(row[-1] for row in rows) else 3
        print_table(headings[:columns], (row[:columns] for row in rows))
        say()
    print_classes(result)
    if examples == "Rows":
        say("Held-out accuracy: {} before, {} after".format(*_change(result)))


def _print_ending(result: dict[str, Any], mode: defaults.Mode) -> None:
    from espflock.runs.record import has_older_gradient

    in_steps = not mode.in_rounds
    if result.get("exact_match_after") is not None:
        shares = (result[f"exact_match_{when}"] for when in ("before", "after"))
        before, after = (conclusions.right_text(share, result["questions"]) for share in shares)
        say(f"Right answers: {before} before, {after} after")
    say("Held-out loss: {} before, {} after".format(*_change(result, "loss")) + " (nats a token)" * in_steps)
    say_all([*conclusions.kept_step(result), *conclusions.dropped_tuning(result, shown)])
    say_all(conclusions.few_questions(result))
    length = f" in {result['rounds']} round{'s' * (result['rounds'] != 1)}" if "rounds" in result else ""
    work = f"{result['tokens_trained']:,} {result.get('unit', 'tokens')}{length}{',' * mode.in_rounds}"
    if result.get("tokens_with_prompts", 0) > result["tokens_trained"]:
        work += f", or {result['tokens_with_prompts']:,} with their prompts,"
    say(f"Trained on {work} at {rate_text(result['tokens_per_s'], 0)} a second, {SOURCES[result['source']]}.")
    if result["recoveries"]:
        say(
            f"Recoveries: {result['recoveries']}."
            + " The adapter is that of a run without faults." * in_steps
        )
    say_all(conclusions.hand_over(result, shown))
    say(f"Adapter{'s' * ('adapters' in result)}: {result['adapter']}")
    say(f"Report: {command_text('report', result['run'])}")
    if mode.averages and not has_older_gradient(result):
        say(f"Repeat it exactly: {command_text('train', '--replay', result['run'])}")
    if in_steps or mode.routed:
        answers = "answers_after" in result
        arguments = ["generate", result["run"], *(["--interactive"] if answers else ["PROMPT"] * mode.routed)]
        command = command_text(*arguments, *_where_arguments(result["settings"]["where"]))
        say(f"{'Type your own' if answers else 'Try it'}: {command}")


def _where_arguments(where: dict[str, Any]) -> list[str]:
    arguments = ["--sim", where["sim"]] if where["sim"] else []
    arguments += [word for port in where["ports"] for word in ("--port", shown(port))]
    arguments += ["--only", ",".join(map(shown, where["only"]))] if where.get("only") else []
    for option in ("link", "baud", "topology"):
        arguments += [f"--{option}", str(where[option])] if where[option] else []
    return arguments + ["--reference"] * where["reference"]


def print_classes(result: dict[str, Any]) -> None:
    if not (classes := result.get("classes")):
        return
    rows = [(each["label"], each["rows"], *_change(each)) for each in classes if each["rows"]]
    if any(row[2] for row in rows):
        print_table(("Class", ">Tested on", ">Before", ">After"), rows)
    else:
        print_table(("Class", ">Tested on", ">Right"), [(*row[:2], row[3]) for row in rows])
    say_all(conclusions.unchecked(result, shown))
    say()


def print_demo(result: dict[str, Any]) -> None:
    alone, settings = result["local"], result["settings"]
    pairs = [*zip(result["clients"], alone["clients"], strict=True), (result | {"name": "All"}, alone)]
    rows = [(each["name"], *_change(own), _change(each)[1]) for each, own in pairs]
    say("\nAccuracy on each person's later windows:")
    print_table(("Person", ">Pretrained", ">Alone", ">Together"), rows)
    say("\nBy exercise:")
    pairs = list(zip(result["classes"], alone["classes"], strict=True))
    rows = [(each["label"], *_change(own), _change(each)[1]) for each, own in pairs]
    print_table(("Exercise", ">Pretrained", ">Alone", ">Together"), rows)
    say(f"\nSource: {result['source']}. Only adapters went from board to board.")
    say(f"Report: {result['report']}")
    model, tuning, val = (
        settings[key].removeprefix(os.getcwd() + os.sep) for key in ("model", "data", "val")
    )
    data = (model, tuning, "--group", settings["group"], "--val", val)
    where = _where_arguments(settings["where"])
    say(f"Try it: {command_text('train', *data, '--mode', 'federated', *where)}")


def _change(figures: dict[str, Any], name: str = "accuracy") -> list[str]:
    form = ".1%" if name == "accuracy" else ".2f"
    values = (figures[f"{name}_{when}"] for when in ("before", "after"))
    return ["" if value is None else format(value, form) for value in values]
