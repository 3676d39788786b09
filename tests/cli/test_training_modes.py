"""`train` takes every mode, from Python as from the command line."""

import json
from pathlib import Path

import pytest

from espflock import api
from espflock.cli.train_results import print_run
from espflock.errors import UserError
from tests.sensors import random_classifier, random_rows, write_table
from tests.tiny import write_tiny_model

REFERENCE = api.Where(reference=True)
TEXT = {"model": "tiny/tiny.bin", "data": "my.txt", "val": "val.txt", "context": 8, "tokens": 24}
ROWS = {"model": "model", "data": "rows.csv", "tokens": 64}


@pytest.fixture(autouse=True)
def files(espflock):
    source, labels = random_classifier((6, 8, 3)), [0, 1, 2] * 20
    source.save("model")
    write_table("rows.csv", source, random_rows(source, labels), labels)
    write_tiny_model(Path("tiny"))
    Path("my.txt").write_text("The ship sailed on, and on, and on.\n" * 3)
    Path("val.txt").write_text("Ship log.")


@pytest.mark.parametrize("inputs", [TEXT, ROWS], ids=["text", "rows"])
@pytest.mark.parametrize(("mode", "options"), [("federated", {"clients": 2, "anchor": 1}), ("local", {})])
def test_train_takes_a_mode_and_its_options(inputs, mode, options):
    lines = []
    run = api.train(**inputs, where=REFERENCE, mode=mode, on_round=lines.append, **options)
    same = api.federate(**inputs, where=REFERENCE, mode=mode, **options)
    assert (run["settings"], run["adapter_sha256"]) == (same["settings"], same["adapter_sha256"])
    assert run["settings"]["mode"] == mode and len(lines) == run.get("rounds", 0)


def test_the_usual_mode_is_the_pipeline_for_text_and_local_for_a_table():
    assert "text_after" in api.train(**TEXT, where=REFERENCE)
    assert api.train(**ROWS, where=REFERENCE)["settings"]["mode"] == "local"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TEXT | {"mode": "tensor"}, "Choose from pipeline, federated, local, experts"),
        (TEXT | {"clients": 2}, "--clients is for --mode federated"),
        (TEXT | {"mode": "local", "meta_controller": False}, "--meta-controller is for --mode federated"),
        (TEXT | {"mode": "federated", "prompt": "The"}, "--prompt is for --mode pipeline"),
        (ROWS | {"mode": "pipeline"}, "with --mode local or --mode federated"),
    ],
)
def test_an_option_of_another_mode_is_refused_before_a_run_begins(options, message):
    with pytest.raises(UserError, match=message):
        api.train(**options, where=REFERENCE)
    assert not Path("runs").exists()


def test_each_callback_gets_its_own_kind_of_line():
    steps, rounds = [], []
    run = api.train(**TEXT, where=REFERENCE, on_step=steps.append, on_round=rounds.append)
    assert steps[-1]["tokens"] == run["tokens_trained"] and not rounds
    run = api.federate("model", "rows.csv", where=REFERENCE, rounds=2, anchor=1, val_every=1)
    api.resume(f"{run['run']}/checkpoints/1.safetensors", on_round=rounds.append)
    assert [line["round"] for line in rounds] == [2]


def test_python_cannot_change_the_settings_of_a_run_or_make_them_up():
    run = api.federate("model", "rows.csv", where=REFERENCE, rounds=1, anchor=1)["run"]
    for again in (api.resume, api.replay):
        with pytest.raises(UserError, match="own --schedule"):
            again(run, schedule="constant")
    with pytest.raises(TypeError, match="replay"):
        api.train(**TEXT, where=REFERENCE, replay=run)
    assert list(Path("runs").iterdir()) == [Path(run)]


def test_a_classifier_without_held_out_figures_still_counts_rows(capsys):
    run = api.federate("model", "rows.csv", where=REFERENCE, rounds=1, anchor=1)
    print_run(run | {"accuracy_before": None})
    assert "Rows" in capsys.readouterr().out


def test_rounds_say_that_each_ends_in_a_checkpoint(espflock):
    said = "every round ends in a checkpoint"
    begin = ("train", "model", "rows.csv", "--mode=federated", "--rounds=2", "--reference", "--json")
    plain = espflock(*begin)
    assert said not in plain.err
    run = plain.json["run"]
    for command in (
        begin,
        ("train", "--replay", run),
        ("train", "--resume", f"{run}/checkpoints/1.safetensors"),
    ):
        shown = espflock(*command, "--checkpoint-seconds=5")
        assert shown.code == 0 and said in " ".join(shown.err.split())
    shas = {json.loads(each.read_text())["adapter_sha256"] for each in Path("runs").glob("*/run.json")}
    assert shas == {plain.json["adapter_sha256"]}
