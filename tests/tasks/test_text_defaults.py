"""With no option, the data and the model choose the settings."""

import dataclasses
import json
from pathlib import Path

import pytest

from espflock import api, defaults
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.tasks.text import defaults_for_pairs, defaults_for_text

MODEL = "fables-mini"
ON_THE_PC = api.Where(reference=True)


class Listener(Observer):
    def __init__(self):
        self.notes, self.phases = [], []

    def note(self, text):
        self.notes.append(text)

    def phase(self, name, total=None, unit="tokens"):
        self.phases.append([name, total, 0])

    def advance(self, count, loss=None):
        self.phases[-1][2] += count


def pairs(folder, count=20, longest="is it on", answer="yes"):
    rows = [f"is {number} on,{answer}" for number in range(count - 1)]
    (path := folder / "pairs.csv").write_text("\n".join(["question,answer", *rows, f"{longest},no"]))
    return path


def read(data, observer=None, **options):
    task = open_task({"model": MODEL, "data": data, **options}, observer or Observer())
    return task, task.read()


def chosen(task, names):
    return {name: getattr(task.settings, name) for name in names}


def test_few_pairs_get_their_passes_and_many_their_tokens_with_the_prompts(tmp_path):
    task, dataset = read(pairs(tmp_path))
    assert chosen(task, defaults.PAIRS) == defaults.PAIRS
    assert (task.start.rank, task.start.targets) == (4, defaults.PROJECTIONS) and task.template
    assert task.settings.tokens == 30 * dataset.groups["all"].targets
    task, dataset = read(pairs(tmp_path, 600))
    windows = dataset.groups["all"]
    assert task.settings.tokens * windows.positions / windows.targets == pytest.approx(120_000, abs=10)


def test_a_model_that_knows_much_gets_few_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "CAPABLE_PARAMETERS", 28_768)
    task, dataset = read(pairs(tmp_path))
    assert task.settings.tokens == 3 * dataset.groups["all"].targets


def test_options_presets_and_an_earlier_adapter_override_the_defaults_of_pairs(tmp_path):
    read(SHIP_LOG)[0].start.save(earlier := tmp_path / "earlier.safetensors")
    task, _ = read(pairs(tmp_path), adapter=earlier, preset="quick", batch=2, context=40)
    expected = {"rank": 2, "targets": defaults.TARGETS, "tokens": 2048, "batch": 2, "context": 40, "clip": 1}
    assert chosen(task, expected) == expected


@pytest.mark.parametrize("words", [8, 80])
def test_the_context_is_the_longest_pairs(tmp_path, words):
    data = pairs(tmp_path, longest="a " * words)
    context = read(data)[0].settings.context
    assert words < context < words + 8
    with pytest.raises(UserError, match=f"Give --context {context},"):
        read(data, context=context - 1)
    assert api.evaluate(MODEL, data, where=ON_THE_PC)["questions"] == 20


def test_a_pair_beyond_the_models_context_is_refused(tmp_path):
    with pytest.raises(UserError, match="Shorten the pairs"):
        read(pairs(tmp_path, longest="a " * 300))


def test_a_wide_model_with_small_weights_gets_a_lower_rate(tmp_path):
    task, dataset = read(pairs(tmp_path))
    llama = task.model.source.llama
    delicate = dataclasses.replace(llama, shape=dataclasses.replace(llama.shape, dim=2048))
    assert 0.003 < defaults_for_pairs(delicate, dataset.groups.values(), False)["rate"] < 0.005
    assert 0.006 < defaults_for_text(delicate, 8192)["rate"] < 0.01
    assert 0.0025 < defaults_for_text(delicate, None)["rate"] < 0.0042


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3, 0.024, 2)),
        ({"tokens": 4096}, (3, 0.024, 2)),
        ({"tokens": 16 * 8192}, (3, 0.012, 2)),
        ({"rate": 0.02}, (3, 0.02, 2)),
        ({"preset": "quick"}, (1, 0.01, 16)),
        ({"preset": "deep"}, (2, 0.01, 16)),
        ({"batch": 1}, (1, 0.01, 16)),
        ({"mode": "federated"}, (1, 0.01, 16)),
    ],
)
def test_plain_text_gets_batches_where_its_windows_can_overlap_and_it_has_updates_to_spare(options, expected):
    assert (*chosen(read(SHIP_LOG, **options)[0], ("batch", "rate", "clip")).values(),) == expected


def test_progress_counts_prompts_and_a_resumed_run_keeps_what_was_chosen(tmp_path, monkeypatch):
    data, listener = pairs(tmp_path), Listener()
    run = api.train(MODEL, data, where=ON_THE_PC, runs=tmp_path, epochs=2, val_every=50, observer=listener)
    windows = read(data)[1].groups["all"]
    assert [total for name, total, _ in listener.phases if name == "Training"] == [2 * windows.positions]
    assert (run["tokens_trained"], run["tokens_with_prompts"]) == (2 * windows.targets, 2 * windows.positions)
    scoring = [(total, done) for name, total, done in listener.phases if name.startswith("Held-out")]
    assert scoring[0][0] == scoring[0][1]
    assert json.loads(Path(run["run"], "run.json").read_text())["settings"]["rank"] == 4
    monkeypatch.setattr(defaults, "PAIRS", defaults.PAIRS | {"rank": 1, "batch": 1, "rate": 0.1, "clip": 9})
    again = api.resume(Path(run["run"], "checkpoints", f"{run['validations'][1]['step']}.safetensors"))
    assert again["validations"] == run["validations"] and len(run["validations"]) > 2


@pytest.mark.parametrize(("answer", "is_noted"), [("lamp on", False), ("lamp_on", True)])
def test_an_answer_that_the_model_cannot_write_is_pointed_out(tmp_path, answer, is_noted):
    read(pairs(tmp_path, answer=answer), listener := Listener(), model="fables")
    assert sum(note.startswith("The answers hold `_`, which") for note in listener.notes) == is_noted
