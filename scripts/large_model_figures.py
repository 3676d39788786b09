"""Measures a large model on the PC, for docs/reference/performance.md.

    python scripts/large_model_figures.py opening HuggingFaceTB/SmolLM2-135M-Instruct
    python scripts/large_model_figures.py commands HuggingFaceTB/SmolLM2-135M-Instruct --varied

Both tables beside this file are model-labelled, and share no wording with each other or with the demo.
commands_reworded.csv is only for the test. It was written before any model was tuned.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from espflock import api, demo

_PAIRS = 200
_VARIED, _REWORDED = (Path(__file__).with_name(f"commands_{name}.csv") for name in ("varied", "reworded"))


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("model")
def opening(model: str) -> None:
    """Times a whole command that writes one token, with an empty cache and then again."""
    command = [sys.executable, "-m", "espflock", "generate", model, "Hello", "--tokens", "1", "--reference"]
    with tempfile.TemporaryDirectory() as home:
        for turn in ("First", "Second"):
            started = time.monotonic()
            child = subprocess.Popen(command, env=os.environ | {"ESPFLOCK_HOME": home})
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                raise click.ClickException("The command failed.")
            seconds = f"{time.monotonic() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU"
            click.echo(f"{turn}: {seconds}, at most {usage.ru_maxrss * 1024 / 1e6:.0f} MB")


@main.command()
@click.argument("model")
@click.option("--varied", is_flag=True, help="Put freely worded requests in place of some of the demo's.")
@click.option("--tokens", type=int, help="In place of the default length.")
def commands(model: str, varied: bool, tokens: int | None) -> None:
    """Tunes the reference on 200 pairs with the default options, and tests it."""
    header, *usual = demo.COMMANDS.read_text("utf-8").splitlines(keepends=True)
    pairs = _VARIED.read_text("utf-8").splitlines(keepends=True)[1:] if varied else []
    pairs += random.Random(0).sample(usual, _PAIRS - len(pairs))
    where = api.Where(reference=True)
    with tempfile.TemporaryDirectory() as folder:
        (table := Path(folder, "pairs.csv")).write_text("".join([header, *pairs]), "utf-8")
        trained = api.train(model, table, where=where, tokens=tokens)
    click.echo(f"{trained['run']}: {trained['tokens_with_prompts']:,} tokens with their prompts")
    for test in (_REWORDED, demo.COMMANDS_HELD_OUT):
        result = api.evaluate(trained["run"], test, where=where)
        right = round(result["exact_match"] * result["questions"])
        click.echo(f"{test.name}: {right} of {result['questions']} right (source: reference)")
        for wrong in result["wrong_answers"]:
            click.echo(f"  {wrong['question']}: {wrong['answer']}")


if __name__ == "__main__":
    main()
