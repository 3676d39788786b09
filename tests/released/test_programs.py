"""Every program of the release's README, docs and examples runs today.

A file in `programs/docs` is a page's Python block, by its number. Programs run as they were released, except
that `source_of` lowers the counts and waits that a test names. Those of export.md need `transformers`, and
run in tests/models/test_against_transformers.py.
"""

import ast
import dataclasses
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import serial

from espflock import api
from espflock.api import Where, rehearsing
from espflock.models.classifier.model import Classifier
from espflock.runs.blocks import Block, Chart, Line, points
from espflock.runs.history import History
from tests.released.release import EXPECTED, FIXTURES, released_boards, run_program, with_todays_firmware
from tests.sensors import at_the_prompt

PROGRAMS = FIXTURES / "programs"
REFERENCE = Where(reference=True)


def source_of(name, *changes):
    source = (PROGRAMS / name).read_text()
    for old, new in changes:
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def printed_by(board, source):
    collect = "said = []\nnames = {'print': lambda *words, **_: said.append(words)}\n"
    return board.evaluate(f"{collect}exec({source!r}, names)", "said")


def test_training_exporting_and_writing_from_python():
    names = {}
    exec(source_of("docs/python-1.py", ("epochs=0.5", "epochs=0.1")), names)
    assert names["run"]["loss_after"] < names["run"]["loss_before"]
    assert Path(names["run"]["run"], "report.html").is_file()
    assert Path("my-adapter/adapter_model.safetensors").is_file()


def test_comparing_runs_and_adding_a_section(capsys):
    run_program("docs/results-1.py")
    assert "'where.reference': [True, False]" in capsys.readouterr().out
    assert "text-on-boards" in Path("second.html").read_text("utf-8")

    given = {each.__name__: each for each in (History, Iterator, Chart, Line, points)} | {"Block": Block}
    Path("runs/text/steps.jsonl").write_text('{"step": 1, "accuracy": 0.25}\n{"step": 2, "accuracy": 0.5}\n')
    [chart] = run_program("docs/results-2.py", **given)["accuracy"](History.find("text", Path("runs")))
    assert chart == Chart("Accuracy", "Steps", [Line("Training", [(1, 0.25), (2, 0.5)])], includes=[0, 1])


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_importing_from_scikit_learn():
    rows = np.random.default_rng(0).normal(size=(40, 3)) + np.repeat([[0], [4]], 20, axis=0)
    result = run_program("docs/classifiers-2.py", X=rows, y=["low"] * 20 + ["high"] * 20)["result"]
    assert result["integer_agreement"] == 1
    assert Classifier.load("model.safetensors").labels == ("high", "low")


def test_a_rule_of_ones_own():
    """The median of two equal clients is their mean, but for rounding."""
    options = {"where": REFERENCE, "group": "person", "rounds": 2}
    rule = f"{PROGRAMS / 'docs/federated-1.py'}:median"
    own = api.federate("moves.safetensors", "moves.csv", aggregate=rule, **options)
    usual = api.federate("moves.safetensors", "moves.csv", **options)
    assert own["loss_before"] > own["loss_after"] == pytest.approx(usual["loss_after"], rel=1e-3)


def test_the_float_model(capsys):
    run_program("docs/models-1.py")
    assert capsys.readouterr().out == EXPECTED["printed"]["docs/models-1.py"]


def test_converting_and_reading_text(capsys):
    Path("alpaca.json").write_text(
        json.dumps([{"instruction": "Greet", "input": "Ann", "output": "Hello, Ann."}])
    )
    run_program("docs/text-1.py")
    assert api.evaluate("fables-mini", "pairs.jsonl", where=REFERENCE)["tokens"] > 0
    run_program("docs/text-2.py")
    assert capsys.readouterr().out == EXPECTED["printed"]["docs/text-2.py"]


def test_a_virtual_cluster(capsys):
    cluster = run_program("docs/virtual-boards-1.py")["cluster"]
    assert len(set(cluster.macs)) == 2 and str(cluster.macs) in capsys.readouterr().out


def test_an_emulated_kernel(qemu):
    names = run_program("docs/development-1.py")
    assert names["result"] == 4950 and names["instructions"] > 100


def test_the_flower_app(capsys, monkeypatch):
    flwr = pytest.importorskip("flwr.app")
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    client = run_program("flower/flock_app/client.py")["app"]
    node = {"model": "moves.safetensors", "data": "moves.csv", "group": "person", "reference": True}

    class TwoPcs:
        def get_node_ids(self):
            return [0, 1]

        def send_and_receive(self, messages, *, timeout=None):
            return [
                client(each, flwr.Context(1, each.metadata.dst_node_id, node, flwr.RecordDict(), {}))
                for each in messages
            ]

    config = tomllib.loads((PROGRAMS / "flower/pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    config |= {"model": "moves.safetensors", "output": "adapter.safetensors", "rounds": 1}
    run_program("flower/flock_app/server.py")["main"](
        TwoPcs(), flwr.Context(1, 0, {}, flwr.RecordDict(), config)
    )
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert summary["loss_after"] < summary["loss_before"] and Path("adapter.safetensors").is_file()


@pytest.fixture(scope="module")
def boards():
    """The release's deployed boards. The classifier's has an MPU-6050, which plays what it was trained on."""
    flashes = {name: with_todays_firmware(name) for name in ("classifier", "lead", "follower")}
    flashes["classifier"]["/mpu6050.py"] = source_of("accelerometer/mpu6050.py").encode()
    with released_boards(flashes, sensors={0: rehearsing.read_motion(FIXTURES / "moves.csv")}) as started:
        yield started


def test_the_storytellers(boards):
    fewer = ("tokens=1000", "tokens=6")
    with at_the_prompt(boards.ports[1]) as board:
        prompt, *pieces, end = printed_by(board, source_of("storyteller/main.py", fewer))
        assert (prompt, end) == (("Once upon a time",), ("\nThe end.",))
        assert "".join(piece for (piece,) in pieces).strip()
    with at_the_prompt(boards.ports[1]) as board:
        assert "".join(
            piece for (piece,) in printed_by(board, source_of("docs/standalone-1.py", fewer))
        ).strip()


def test_the_sensors_api(boards):
    *earlier, sample = EXPECTED["classifier"]["probe"][:8]
    label, confidence = EXPECTED["classifier"]["predictions"][7]
    fed = f"for each in {earlier}:\n model.predict(each)\n"  # so that the program's sample ends a window
    before, after = source_of("docs/sensors-1.py").split("label, confidence", 1)
    with at_the_prompt(boards.ports[0]) as board:
        found = board.evaluate(
            f"sample = {sample}\n{before}{fed}label, confidence{after}", "(label, confidence)"
        )
    assert found == (label, pytest.approx(confidence))


def test_features_on_a_board(boards):
    window = Classifier.load("moves.safetensors").window
    three = {name: getattr(window, name)[:3] for name in ("channels", "shifts", "centres")}
    window = dataclasses.replace(window, **three)
    samples = [sample[:3] for sample in EXPECTED["classifier"]["probe"][: window.length]]
    program = f"spec = {window.spec}\nax, ay, az = 0, 0, 1\n{source_of('docs/classifiers-1.py')}"
    with at_the_prompt(boards.ports[0]) as board:
        found = board.evaluate(program, f"(row, list([features.add(each) for each in {samples}][-1]))")
    assert found == (None, window.rows(samples)[0].tolist())


def test_the_accelerometers_recorder(boards):
    with at_the_prompt(boards.ports[0]) as board:
        header, *samples = printed_by(board, source_of("accelerometer/record.py", ("range(750)", "range(3)")))
    assert header == ("ax,ay,az,wx,wy,wz",) and len(samples) == 3
    recorded = np.loadtxt("moves.csv", delimiter=",", skiprows=1, usecols=range(2, 8))
    assert all(np.abs(recorded - sample).max(axis=1).min() < 0.001 for sample in samples)


def test_the_accelerometers_lesson(boards):
    source = source_of("accelerometer/main.py", ("PERIOD_MS = 40", "PERIOD_MS = 2"))
    with at_the_prompt(boards.ports[0]) as board:
        board.write("/main.py", source.encode())
    with serial.Serial(boards.ports[0], timeout=60) as console:

        def line_after(text):
            assert console.read_until(text).endswith(text)
            return console.readline().decode()

        boards.drive(0, boards.boot_button(0), 0)
        assert line_after(b"Show me ") == "running\r\n"
        boards.drive(0, boards.boot_button(0), None)
        rows = ast.literal_eval(line_after(b"Learned "))
        while (line := console.readline().decode()).startswith(("Show me", "Learned")):
            pass  # the button was let go late, and began another lesson
        label, confidence = line.split()
    assert rows == {label: count + 10 for label, count in EXPECTED["classifier"]["rows"].items()}
    assert label in rows and 0.5 <= float(confidence) <= 1
