"""A run's figures do not mislead: each class, the step that was kept, and rows that are held out."""

from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.demo import SHIP_LOG
from espflock.modes.federated.interface import Score
from espflock.tasks.rows import harmed_classes
from tests.runs.test_page import Page
from tests.sensors import random_classifier, random_rows, tuned_on, write_table

SOURCE = random_classifier((6, 8, 3))
ALL = [0, 1, 2] * 20
TRAIN = ("train", "model", "rows.csv", "--reference")
MODES = {"local": ["--mode=local"], "federated": ["--mode=federated", "--rounds=6", "--clients=2"]}


@pytest.fixture(autouse=True)
def files(espflock):
    SOURCE.save("model")
    write_table("rows.csv", SOURCE, random_rows(SOURCE, ALL), ALL)
    tuned_on(SOURCE, random_rows(SOURCE, ALL, 1), ALL).save("good")


def by_class(result, when):
    return [each[f"accuracy_{when}"] for each in result["classes"]]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_each_class_is_shown_and_one_that_is_not_checked_is_named(espflock, mode):
    write_table("val.csv", SOURCE, random_rows(SOURCE, [0, 1] * 10, 2), [0, 1] * 10)
    shown = espflock(*TRAIN, "--val=val.csv", *mode).out
    (run,) = espflock("runs", "--json").json["runs"]
    evaluate = ("eval", "model", "val.csv", "--reference")
    base, tuned = (espflock(*evaluate, *more, "--json").json for more in ([], ["--adapter", run["run"]]))
    assert by_class(run, "before") == by_class(tuned, "before") == by_class(base, "after")
    assert by_class(run, "after") == by_class(tuned, "after") != by_class(base, "after")
    assert sum(by_class(run, "after")[:2]) / 2 == pytest.approx(run["accuracy_after"])
    assert run["unchecked_classes"] == tuned["unchecked_classes"] == ["class 2"]
    row = f"class 1 10 {by_class(run, 'before')[1]:.1%} {by_class(run, 'after')[1]:.1%}"
    for text in (shown, espflock(*evaluate, "--adapter", run["run"]).out, Page(Path(run["run"])).text):
        assert row in " ".join(text.replace("|", "").split()) and "to test on: class 2." in text


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_gain_that_wrecks_a_class_is_not_kept(espflock, mode):
    """The lesson calls rows like class 0's by the name of class 1, and most held-out rows are such."""
    # With rows of every label, tuning holds nothing back.
    like = [0] * 40 + [2] * 20 + [1] * 20
    write_table("rows.csv", SOURCE, random_rows(SOURCE, like), [1] * 40 + [2] * 20 + [0] * 20)
    write_table("val.csv", SOURCE, random_rows(SOURCE, [0] * 40, 2), [1] * 30 + [0] * 10)
    SOURCE.save("plain")
    tuned_on(SOURCE, random_rows(SOURCE, ALL, 1), ALL).save("good")
    shown = espflock(
        "train", "plain", "rows.csv", "--reference", "--val=val.csv", "--adapter=good", *mode
    ).out
    (run,) = espflock("runs", "--json").json["runs"]
    assert by_class(run, "after")[0] > by_class(run, "before")[0] * 2 / 3 and "harms class 0" in shown
    assert run["accuracy_last"] > run["accuracy_after"] and by_class(run, "last")[0] < 0.5


@pytest.mark.parametrize(
    ("before", "after", "harmed"),
    [
        ((100, 100), (90, 90), False),
        ((100, 100), (85, 85), True),
        ((100, 200), (75, 80), False),  # the label was given to as many rows of other classes
        ((100, 200), (60, 60), True),
    ],
)
def test_what_harms_a_class(before, after, harmed):
    scores = (Score(0, right, 100, [right], [100], [answers]) for right, answers in (before, after))
    assert harmed_classes(["a"], *scores) == ["a"] * harmed


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_rows_of_val_are_not_trained_on(espflock, mode):
    values = random_rows(SOURCE, ALL)
    write_table("val.csv", SOURCE, values[:18], ALL[:18])
    repeating = espflock(*TRAIN, "--val=val.csv", *mode, "--json")
    whole, default = (espflock(*TRAIN, *val, *mode, "--json").json for val in (["--val=rows.csv"], []))
    write_table("rows.csv", SOURCE, values[18:], ALL[18:])
    apart = espflock(*TRAIN, "--val=val.csv", *mode, "--json").json
    assert repeating.json["adapter_sha256"] == apart["adapter_sha256"] and "18 row(s)" in repeating.err
    assert whole["loss_after"] == default["loss_after"]


@pytest.mark.parametrize("mode", ["pipeline", "local"])
def test_a_text_is_not_its_own_val(espflock, mode):
    Path("my.txt").write_text("The ship sailed on.\nRain all day.\nWe saw land.\n")
    train = ("train", "fables-mini", "my.txt", f"--mode={mode}", "--tokens=16", "--reference", "--json")
    assert espflock(*train, "--val=my.txt").json["loss_after"] == espflock(*train).json["loss_after"]


@pytest.mark.parametrize("mode", ["pipeline", "federated", "local"])
def test_a_run_that_diverges_gives_the_last_figure(espflock, mode):
    options = ("--reference", "--rate=0.25", "--schedule=constant", "--tokens=160", "--context=16")
    options += ("--clients=1", "--anchor=10") * (mode == "federated")
    Path("val.txt").write_text("The ship sailed on.")
    shown = espflock("train", "fables-mini", SHIP_LOG, "--val=val.txt", f"--mode={mode}", *options).out
    (run,) = espflock("runs", "--json").json["runs"]
    assert run["loss_last"] > run["loss_before"] + 1 and run["loss_after"] == run["loss_before"]
    for text in (shown, Page(Path(run["run"])).text):
        assert f"a held-out loss of {run['loss_last']:.2f}" in text
        assert "as it began" in text and "diverged" in text


def test_eval_takes_more_rows_than_the_flash_holds(espflock):
    """The owner's file leaves about 300 kB, and the rows take 480 kB."""
    wide = random_classifier((48, 4, 3))
    labels = np.arange(5000) % 3
    wide.save("wide")
    write_table("many.csv", wide, random_rows(wide, labels), labels)
    with api.virtual_boards("esp32-c3", stored={"/log": bytes(1_600_000)}) as boards:
        on_board = espflock("eval", "wide", "many.csv", "--port", boards.ports[0], "--json").json
        refused = espflock("train", "wide", "many.csv", "--port", boards.ports[0])
    expected = espflock("eval", "wide", "many.csv", "--reference", "--json").json
    assert on_board == expected | {"source": "virtual"} and on_board["rows"] == 5000
    assert "no room for its share of the data" in refused.err
