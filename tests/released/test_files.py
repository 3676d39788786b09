"""The release's adapters, classifier, experts and runs give today what they gave then."""

import csv
import json
import re
from pathlib import Path

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.progress import Observer
from tests.released.release import EXPECTED, FIXTURES

REFERENCE = Where(reference=True)
RUNS = sorted(path.name for path in (FIXTURES / "runs").iterdir())
OUTCOME = ("status", "adapter_sha256", "loss_before", "loss_after", "tokens_trained")


def record_of(run):
    return json.loads(Path(run, "run.json").read_text())


def outcome(record):
    return {key: record[key] for key in OUTCOME}


def lines_of(run, keys=("step", "round", "tokens", "loss", "rate", "batches")):
    files = (Path(run, name) for name in ("steps.jsonl", "rounds.jsonl"))
    lines = (json.loads(line) for file in files if file.exists() for line in file.read_text().splitlines())
    return [{key: line.get(key) for key in keys} for line in lines]


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("model", "data", "adapter", "scores"),
    [pytest.param(*case, id=case[2] or case[0]) for case in EXPECTED["scores"]],
)
def test_a_model_and_its_adapter_score_the_same(model, data, adapter, scores):
    found = api.evaluate(model, data, where=REFERENCE, adapter=adapter)
    assert {key: found[key] for key in scores} == pytest.approx(scores, rel=1e-12)


@pytest.mark.parametrize("run", EXPECTED["streams"])
def test_a_runs_adapter_or_experts_write_the_same_tokens(run):
    prompts, expected = ["Ship log", "Take two"], EXPECTED["streams"][run]
    found = api.generate("fables-mini", prompts, where=REFERENCE, adapter=f"runs/{run}", tokens=8)["streams"]
    assert [{key: stream[key] for key in expected[0]} for stream in found] == expected


def test_runs_are_listed_and_compared():
    assert api.runs()["runs"] == [
        record_of(Path("runs", run)) | {"run": str(Path("runs", run))} for run in RUNS
    ]
    expected = json.loads(Path("expected.json").read_text())  # with this folder's paths
    assert api.runs("text", "continual")["differing"] == expected["differing"]


@pytest.mark.parametrize("run", RUNS)
def test_a_report_shows_the_runs_figures(run):
    record, page = record_of(f"runs/{run}"), Path(api.report(run)["report"]).read_text("utf-8")
    shown = [run, record["status"]]
    if record.get("unit") == "rows":
        shown += [f"{record[key]:.1%}" for key in ("accuracy_before", "accuracy_after") if record.get(key)]
    else:
        shown += [f"{record[key]:.3f}" for key in ("loss_before", "loss_after") if record.get(key)]
    assert [each for each in shown if each not in page.lower()] == []


def test_the_table_of_rounds_replaces_the_releases_and_keeps_its_cells():
    released = table("runs/federated/rounds.csv")
    found = table(api.report("federated", csv=True)["csv"])
    assert [{key: row[key] for key in released[0]} for row in found] == released


class Notes(Observer):
    def __init__(self):
        self.of_the_gradient = []

    def note(self, text):
        self.of_the_gradient += [text] * ("exact gradient" in text)


def course_of(run):
    return lines_of(run, ("step", "round", "tokens", "rate", "batches"))


def assert_trains_on(found, whole, notes):
    """By today's gradient, so the course is the same, and the adapter another that is about as good."""
    released = record_of(whole)
    assert course_of(found["run"]) == course_of(whole)
    assert (found["status"], found["loss_before"]) == ("finished", released["loss_before"])
    assert (outcome(found), lines_of(found["run"])) != (outcome(released), lines_of(whole))
    assert found["loss_before"] > found["loss_after"] == pytest.approx(released["loss_after"], rel=0.03)
    (said,) = notes.of_the_gradient
    assert "0.1.0" in said and "another adapter" in said and found["version"] == 2


@pytest.mark.parametrize("run", ["text", "continual", "federated-text", "experts"])
def test_an_interrupted_run_on_text_keeps_its_steps_and_says_that_the_rest_differ(run):
    before = lines_of(f"runs/{run}-interrupted")
    resumed = api.resume(f"runs/{run}-interrupted", observer=(notes := Notes()))
    assert lines_of(resumed["run"])[: len(before)] == before
    assert_trains_on(resumed, f"runs/{run}", notes)


def test_a_finished_run_goes_on_from_a_checkpoint_and_stays_as_it_was():
    released = record_of("runs/text")
    again = api.resume("runs/text/checkpoints/4.safetensors", observer=(notes := Notes()))
    assert_trains_on(again, "runs/text", notes)
    assert lines_of(again["run"])[:4] == lines_of("runs/text")[:4]
    assert again["resumed"][0]["version"] == 1 and record_of("runs/text") == released


@pytest.mark.parametrize("run", ["runs/federated-text", "runs/federated-text-interrupted"])
def test_a_replay_of_rounds_on_text_is_neither_offered_nor_begun(run, capsys):
    assert main(["train", "--resume", run]) == 0
    assert "Repeat it exactly" not in capsys.readouterr().out
    assert main(["train", "--replay", run]) == 2
    assert "0.1.0, and language models now learn by the exact gradient" in capsys.readouterr().err
    assert sorted(path.name for path in Path("runs").iterdir()) == RUNS


@pytest.mark.parametrize("adapter", ["runs/text", "runs/text/checkpoints/4.safetensors"])
def test_an_adapter_or_a_checkpoint_trains_on_in_a_new_run(adapter):
    options = {"adapter": adapter, "tokens": 128, "context": 16, "observer": (notes := Notes())}
    found = api.train("fables-mini", "texts/log.txt", val="texts/recipes.txt", where=REFERENCE, **options)
    scored = api.evaluate("fables-mini", "texts/recipes.txt", where=REFERENCE, adapter=adapter, context=16)
    assert found["loss_before"] == scored["loss"] != found["loss_last"]
    assert list(found["settings"]["targets"]) == record_of("runs/text")["settings"]["targets"]
    assert notes.of_the_gradient == []


def test_a_run_on_pairs_that_began_by_its_loss_goes_on_by_it():
    """The release wrote no such fixture, so a record of today loses what that version lacked."""
    Path("a.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{n}=", "completion": "a"}) for n in range(9))
    )
    run = api.train("fables-mini", "a.jsonl", where=REFERENCE, tokens=64, val_every=32)["run"]
    record = {
        key: value for key, value in record_of(run).items() if not re.search("answers|match|quest", key)
    }
    keys = ("step", "epoch", "tokens", "loss")
    first, second, *_ = ({key: each[key] for key in keys} for each in record["validations"])
    del record["settings"]["held_out_pairs"]
    record |= {"version": 1, "status": "interrupted", "validations": [first, second]}
    Path(run, "run.json").write_text(json.dumps(record))
    resumed = api.resume(run)
    assert resumed["loss_after"] < first["loss"] and "exact_match_after" not in resumed


def test_a_classifiers_interrupted_rounds_go_on_from_their_checkpoint():
    """Tuning a classifier has changed since the release, so the last round comes out only nearly alike."""
    before, whole = lines_of("runs/federated-interrupted"), record_of("runs/federated")
    resumed = api.resume("runs/federated-interrupted", observer=(notes := Notes()))
    assert notes.of_the_gradient == []
    *kept, last = lines_of(resumed["run"])
    released = lines_of("runs/federated")[-1]
    assert kept == before and last == released | {"loss": pytest.approx(released["loss"], rel=0.05)}
    assert resumed["loss_before"] == whole["loss_before"]
    assert resumed["loss_after"] == pytest.approx(whole["loss_after"], rel=0.01)


def test_an_interrupted_local_run_keeps_the_client_that_had_finished():
    done, anew = api.resume("runs/local-interrupted")["clients"]
    first, second = record_of("runs/local")["clients"]
    assert [done[key] for key in ("adapter_sha256", "loss_after")] == [
        first["adapter_sha256"],
        first["loss_after"],
    ]
    assert anew["loss_before"] == second["loss_before"] > anew["loss_after"]
