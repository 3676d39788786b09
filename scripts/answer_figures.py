"""Measures unsure answers for docs/reference/performance.md, on a deployed virtual cluster.

    python scripts/answer_figures.py RUN TEST.jsonl UNRELATED.txt... --sim 6xesp32-s3

Each record of TEST.jsonl has a question and then its answer. Each UNRELATED.txt has a sentence on each line.
"""

import json
import tempfile
from pathlib import Path

import click
import serial

from espflock import api
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named

_KEPT = 0.95
_PROGRAM = b"""
from flock.writer import Model
import json
model = Model()
print("ready")
for line in open("/questions"):
    print(json.dumps(model.answer(json.loads(line), threshold=0)))
"""


def on_boards(run: str, questions: list[str], sim: str) -> tuple[list[tuple[str | None, float]], float]:
    """Each answer with its confidence, and the adapter's threshold."""
    with api.virtual_boards(sim) as boards, tempfile.TemporaryDirectory() as folder:
        deployed = api.deploy(run, where=api.Where(ports=boards.ports), output=folder)
        lead = Target(port_named(deployed["lead"]), "mpremote", lambda *_: None)
        assert lead.greet()
        lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in questions)
        lead.filesystem().write("/questions", lines.encode())
        lead.filesystem().write("/main.py", _PROGRAM)
        lead.release()
        with serial.Serial(deployed["lead"], timeout=120) as console:
            boards.reset(0, "power")
            console.read_until(b"POWERON")
            console.read_until(b"ready\r\n")
            return [tuple(json.loads(console.readline())) for _ in questions], deployed["threshold"]


@click.command()
@click.argument("run")
@click.argument("test", type=Path)
@click.argument("unrelated", nargs=-1, type=Path)
@click.option("--sim", default="6xesp32-s3")
@click.option("--ending", default="", help="What the task's questions end in, so the others get it too.")
def main(run: str, test: Path, unrelated: tuple[Path, ...], sim: str, ending: str) -> None:
    pairs = [tuple(json.loads(line).values()) for line in test.read_text("utf-8").splitlines()]
    others = {
        path.stem: [line + ending for line in path.read_text("utf-8").splitlines()] for path in unrelated
    }
    questions = [question for question, _ in pairs] + [line for lines in others.values() for line in lines]
    answers, default = on_boards(run, questions, sim)
    by_question = dict(zip(questions, answers, strict=True))
    given = [(*by_question[question], answer.strip()) for question, answer in pairs]
    right = sorted(confidence for text, confidence, expected in given if text == expected)
    click.echo(f"{len(right)} of {len(pairs)} answers are right (source: virtual)")
    for name, threshold in (("default", default), ("strictest", right[int((1 - _KEPT) * len(right))])):
        kept = sum(confidence >= threshold for confidence in right) / len(right)
        click.echo(f"The {name} threshold, {threshold:.2f}, keeps {kept:.1%} of those. Unsure:")
        for kind, lines in others.items():
            unsure = sum(by_question[line][1] < threshold for line in lines) / len(lines)
            click.echo(f"  {unsure:.1%} of {len(lines)} in {kind}")


if __name__ == "__main__":
    main()
