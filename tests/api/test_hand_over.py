"""Rounds on deployed boards start from what they run, and leave none of them worse off."""

import struct
from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import quantise_classifier
from espflock.modes.federated.boards import DeployedBoards
from tests.rig import boards_with, main_py, name_of
from tests.runs.test_page import Page
from tests.sensors import at_the_prompt, deployed_files, random_classifier, random_rows, tuned_on

SOURCE = random_classifier((12, 16, 4))
MODEL = quantise_classifier(SOURCE)
LABELS = [0, 1, 2] * 11  # of each, six are trained on and the last two are held out
KEPT, HELD = slice(18), slice(27, None)
OWNER = """
from flock.rounds import Model
import struct, time
model = Model()
with open("/rows", "rb") as file:
    file.seek(49 * sum(model.rows().values()))
    while row := file.read(49):
        model.learn(struct.unpack("<12f", row[1:]), "class %d" % row[0])
model.save()
while True:
    if not model.poll():
        time.sleep_ms(10)
"""


def lessons(values, labels):
    return b"".join(struct.pack("<B12f", label, *row) for label, row in zip(labels, values, strict=True))


def owner(origin, values=(), labels=()):
    rows = {"/rows": lessons(values, labels)}
    return lambda files: main_py(OWNER)(files) | deployed_files(SOURCE, origin) | rows


def accuracy(adapter, values, labels):
    return MODEL.reference(adapter).total(MODEL.source.encode(values, labels))[1] / len(labels)


def pulled(boards, folder):
    found = api.pull(where=Where(ports=boards.ports), output=folder / "pulled")["boards"]
    return [each.get("adapter_sha256") for each in found]


def rows_of(seed):
    return random_rows(SOURCE, LABELS, seed).astype(np.float32)


@pytest.fixture(autouse=True)
def in_a_folder_with_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOURCE.save("model")


def test_rounds_start_from_what_boards_run_and_change_only_those_that_gain(tmp_path, capsys):
    """Board 1's owner has swapped two labels. Board 2 has no rows, and board 3 is not named."""
    everything = [0, 1, 2, 3] * 20
    good = tuned_on(SOURCE, random_rows(SOURCE, everything, 9), everything, Adapter.fresh(MODEL, 2, 0))
    rows = [rows_of(1), rows_of(2), rows_of(3)]
    swapped = [(1, 0, 2)[label] for label in LABELS]
    owners = [owner(good, rows[0], LABELS), owner(good, rows[1], swapped), owner(good)]
    with boards_with("4xesp32-s3", dict(enumerate([*owners, owner(good, rows[2], LABELS)]))) as boards:
        assert main(["train", "model", "--rounds=2", *(f"--port={port}" for port in boards.ports[:3])]) == 0
        after = pulled(boards, tmp_path)
    taught = [(rows[0], LABELS), (rows[1], swapped), None, (rows[2], LABELS)]
    before = [(tuned_on(SOURCE, *each, good) if each else good).sha256 for each in taught]
    (run,) = api.runs()["runs"]
    shown, page = capsys.readouterr(), Page(Path(run["run"]))
    assert [client["name"] for client in run["clients"]] == [name_of(boards, 0), name_of(boards, 1)]
    assert after[2:] == before[2:]
    assert f"{name_of(boards, 2)} keeps its adapter: it has learned no rows" in shown.err
    assert f"{name_of(boards, 3)} is left alone" in shown.err

    result = Adapter.load(Path(run["run"], "adapter.safetensors"), MODEL)
    own = [tuned_on(SOURCE, rows[at][KEPT], each[KEPT], good) for at, each in enumerate([LABELS, swapped])]
    for name, values in Adapter.load(Path(run["run"], "start.safetensors"), MODEL).masters.items():
        assert np.abs(values - np.mean([each.masters[name] for each in own], axis=0)).max() <= 0.5
    for at, (client, labels) in enumerate(zip(run["clients"], [LABELS, swapped], strict=True)):
        assert client["accuracy_before"] == accuracy(own[at], rows[at][HELD], labels[HELD])
        assert client["accuracy_after"] >= client["accuracy_before"]
        if client["outcome"] == "adopted":
            assert after[at] == tuned_on(SOURCE, rows[at], labels, result).sha256
            assert Adapter.load(client["earlier"], MODEL).sha256 == before[at]
        else:
            assert after[at] == before[at]
            for text in (shown.out, page.text):
                assert f"Board {client['name']} keeps its own adapter" in text
    assert run["unchecked_classes"] == ["class 3"] and "to test on: class 3" in shown.out


def test_a_result_that_is_worse_replaces_nothing(tmp_path):
    """Its rounds gain on the poor adapter that they were told to start from."""
    labels = [0, 1, 2, 3] * 20
    good = tuned_on(SOURCE, random_rows(SOURCE, labels, 9), labels)
    tuned_on(SOURCE, random_rows(SOURCE, labels, 9), [1, 2, 3, 0] * 20).save("poor")
    few = [0, 1] * 3
    taught = [(rows_of(1), LABELS), (random_rows(SOURCE, few).astype(np.float32), few)]
    owners = {at: owner(good, *each) for at, each in enumerate(taught)}
    with boards_with("2xesp32-s3", owners) as boards:
        run = api.federate("model", where=Where(ports=boards.ports), adapter="poor", rounds=1)
        assert pulled(boards, tmp_path) == [tuned_on(SOURCE, *each, good).sha256 for each in taught]
    assert run["best_step"] == 1 and run["adopted"] == []
    assert [client["outcome"] for client in run["clients"]] == ["no better", "too few rows"]
    assert (run["accuracy_after"], run["loss_after"]) == (run["accuracy_before"], run["loss_before"])


def test_it_resumes_after_more_rows_and_within_the_hand_over_and_replays(tmp_path, monkeypatch):
    """The boards' adapters have different origins."""
    origins = [None, Adapter.fresh(MODEL, 4, 5)]
    rows, adopt = [rows_of(1), rows_of(2)], DeployedBoards.adopt

    def stop(*_):
        raise KeyboardInterrupt

    def adopt_one(boards, names):
        adopt(boards, names[:1])
        stop()

    with boards_with("2xesp32-s3", {at: owner(origins[at], rows[at], LABELS) for at in (0, 1)}) as boards:
        with pytest.raises(KeyboardInterrupt):
            api.federate("model", where=Where(ports=boards.ports), rounds=3, on_round=stop)
        (folder,) = Path("runs").iterdir()
        more = random_rows(SOURCE, LABELS[:6], 5).astype(np.float32)
        with at_the_prompt(boards.ports[0]) as board:
            board.evaluate("f = open('/rows', 'ab')", f"[f.write({lessons(more, LABELS[:6])!r}), f.close()]")
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(DeployedBoards, "adopt", adopt_one)
            api.resume(folder)
        run = api.resume(folder)
        again = api.replay(folder)
        after = pulled(boards, tmp_path)
    taught = [(np.concatenate([rows[0], more]), LABELS + LABELS[:6]), (rows[1], LABELS)]
    result = Adapter.load(run["adapter"], MODEL)
    assert len(run["adopted"]) == 2 and again["adopted"] == [] and again["adapter_sha256"] == result.sha256
    assert after == [tuned_on(SOURCE, *each, result).sha256 for each in taught]
    saved = [Adapter.load(path, MODEL).sha256 for path in sorted(Path(run["earlier"]).iterdir())]
    assert saved == [tuned_on(SOURCE, *taught[at], origins[at]).sha256 for at in (0, 1)]
    copies = [tuned_on(SOURCE, rows[at][KEPT], LABELS[KEPT], origins[at]).sha256 for at in (0, 1)]
    assert run["settings"]["start_sha256"] in copies
