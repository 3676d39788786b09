"""Teaching one class gains it something, and costs the others little."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from espflock import api, demo
from espflock.models.classifier.model import Classifier
from espflock.tasks.rows import rows_for
from scripts.lesson_figures import lessons, summary
from tests.rig import boards_with, main_py
from tests.sensors import at_the_prompt, deployed_files, predictions, tuned_on

SAMPLES = Path(__file__).parents[1] / "data" / "samples"
LOOKALIKES = SAMPLES / "lookalikes"
REFERENCE = api.Where(reference=True)


def pretrained(table, folder, **options):
    api.pretrain(table, path := folder / "model.safetensors", folds=0, force=True, **options)
    return path


def percent_right(source, adapter, table):
    rows = rows_for(source, table)
    answers = [source.labels.index(label) for label, _ in predictions(source, adapter, rows.values)]
    return 100 * np.mean(answers == rows.labels)


@pytest.fixture(scope="module")
def lookalikes(tmp_path_factory):
    return pretrained(LOOKALIKES / "base.csv", tmp_path_factory.mktemp("lookalikes"), group="person")


@pytest.fixture(scope="module")
def wearers(tmp_path_factory):
    """Each one's rows, with a model that was pretrained without them."""
    table, found = pd.read_csv(demo.WATCH_EXERCISES), []
    for _, new in table.groupby(table.subject % 5):
        tmp_path = tmp_path_factory.mktemp("watch")
        table.drop(new.index).to_csv(others := tmp_path / "others.csv", index=False)
        path = pretrained(others, tmp_path, group="subject", ignore="side,window")
        found += [(path, own) for _, own in new.groupby("subject")]
    return found


def test_a_lesson_keeps_what_the_starting_adapter_had_learned(wearers):
    figures = summary(
        pd.concat([lessons(*each, "again", ["ABD", "TRAP"]) for each in wearers], ignore_index=True)
    )
    assert figures["gain of all"].mean() > 0 and figures["its change"].min() >= -5


def test_on_the_watch_exercises_each_class_gains_5_points_and_no_other_loses_5(wearers):
    figures = summary(pd.concat([lessons(*each) for each in wearers], ignore_index=True))
    assert figures["their gain"].count() == 7
    assert figures["their gain"].min() >= 5 and figures["its change"].min() >= -5


def test_stairs_taught_in_local_mode_gain_and_walking_holds(lookalikes, tmp_path):
    run = api.federate(lookalikes, LOOKALIKES / "lesson.csv", mode="local", where=REFERENCE, runs=tmp_path)

    def change(name):
        table = LOOKALIKES / f"{name}.csv"
        before = api.evaluate(lookalikes, table, where=REFERENCE)
        after = api.evaluate(lookalikes, table, where=REFERENCE, adapter=run["adapter"])
        return 100 * (after["accuracy"] - before["accuracy"])

    assert change("stairs") >= 30 and change("walk") >= -5


def test_stairs_taught_on_a_board_gain_and_walking_holds(lookalikes):
    source = Classifier.load(lookalikes)
    rows = {
        name: rows_for(source, LOOKALIKES / f"{name}.csv").values.tolist()
        for name in ("lesson", "stairs", "walk")
    }
    with (
        boards_with("esp32-c3", {0: main_py("")}, stored=deployed_files(source)) as boards,
        at_the_prompt(boards.ports[0]) as board,
    ):

        def right(name):
            answers = board.evaluate("", f"[model.predict(row)[0] for row in {rows[name]}]")
            return 100 * answers.count(name) / len(answers)

        board.evaluate("from flock.sensor import Model\nmodel = Model()", "None")
        stairs, walk = right("stairs"), right("walk")
        board.evaluate(f"for row in {rows['lesson']}:\n model.learn(row, 'stairs')\nmodel.save()", "None")
        assert right("stairs") >= stairs + 30 and right("walk") >= walk - 5


@pytest.mark.parametrize("count", [1, 3, 10])
@pytest.mark.parametrize("has_statistics", [True, False])
def test_walking_holds_after_a_short_lesson_and_without_class_statistics(lookalikes, has_statistics, count):
    source = Classifier.load(lookalikes)
    if not has_statistics:
        source = replace(source, class_means=None, class_covariances=None)
    lesson = rows_for(source, LOOKALIKES / "lesson.csv")[:count]
    adapter = tuned_on(source, lesson.values, lesson.labels)
    stairs, walk = (
        percent_right(source, adapter, table) - percent_right(source, None, table)
        for table in (LOOKALIKES / "stairs.csv", LOOKALIKES / "walk.csv")
    )
    assert stairs > 0 and walk >= -5


def test_one_row_far_from_the_rest_hardly_changes_a_model(tmp_path):
    source = Classifier.load(pretrained(table := SAMPLES / "clean.csv", tmp_path, group="subject"))
    rows = rows_for(source, table)
    good = rows[np.concatenate([np.flatnonzero(rows.labels == label)[:5] for label in range(3)])]
    for outlier in ([85, 50], [55, 50], [-40, 50], [21, 9999]):
        adapter = tuned_on(source, [*good.values, outlier], [*good.labels, source.labels.index("ok")])
        assert percent_right(source, adapter, table) >= percent_right(source, None, table) - 2
