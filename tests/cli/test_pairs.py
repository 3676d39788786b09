"""Pairs in the forms that people have, and adapters that know their template and their base."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from espflock import api
from espflock.api import Where
from espflock.models.adapter import Adapter, metadata_of
from espflock.models.catalog import load_model
from espflock.models.language import open_language_model
from espflock.template import Template
from tests.tiny import write_tiny_model

REFERENCE = Where(reference=True)
SEPARATED = Template(after=": ")
PAIRS = [("hey, air", "fan on"), ("too dark", "light on"), ("so cold", "heat up"), ("bye now", "lock")]
BRIEFLY = ("--tokens", 16, "--reference", "--json")


def table(header, rows=PAIRS, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header.split(), *rows])
    return text.getvalue()


def lines(record):
    return "\n".join(json.dumps(record(*pair)) for pair in PAIRS)


def chat(*turns):
    return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


FORMS = {
    "chat.jsonl": lines(lambda q, a: {"messages": chat("user", q, "assistant", a)}),
    "system.jsonl": lines(lambda q, a: {"messages": chat("system", "Obey.", "user", q, "assistant", a)}),
    "parts.jsonl": lines(
        lambda q, a: {"messages": chat("user", [{"type": "text", "text": q}], "assistant", [a])}
    ),
    "sharegpt.jsonl": lines(
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
    ),
    "trl.jsonl": lines(lambda q, a: {"prompt": chat("user", q), "completion": chat("assistant", a)}),
    "chat.csv": table("messages id", [(json.dumps(chat("user", q, "assistant", a)), 1) for q, a in PAIRS]),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS], indent=1),
    "alpaca.jsonl": lines(lambda q, a: {"instruction": q, "output": f" {a}\n", "text": f"### {q} ### {a}"}),
    "dolly.jsonl": lines(lambda q, a: {"instruction": q, "context": None, "response": a, "category": "home"}),
    "intents.csv": table("text intent"),
    "labels.jsonl": lines(lambda q, a: {"text": q, "label": 3, "label_text": a}),
    "titled.csv": "Commands;\n\n" + table("Answers Questions", [pair[::-1] for pair in PAIRS], ";"),
    "tabs.txt": table("input output", delimiter="\t"),
    "glued.csv": table("prompt completion"),
}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A run that has learned the pairs by heart."""
    folder = tmp_path_factory.mktemp("pairs")
    (data := folder / "qa.csv").write_text(table("question answer"))
    options = {
        "epochs": 100,
        "batch": 1,
        "clip": 16,
        "rank": 8,
        "targets": "q,v,o,up,down",
        "patience": 0,
        "val_every": 10**6,
    }
    (val := folder / "val.csv").write_text(table("question answer", [(f"oh {q}", a) for q, a in PAIRS]))
    return api.train("fables-mini", data, val=val, where=REFERENCE, runs=folder, **options)["run"], data


def template_of(path, model="fables-mini"):
    return Adapter.load(path, open_language_model(model)).template


def test_every_form_gives_one_adapter(espflock):
    def trained(name, text, *options):
        Path(name).write_text(text)
        return espflock("train", "fables-mini", name, *BRIEFLY, *options).json

    expected = trained("qa.csv", table("question answer"))
    assert expected["best_step"] and template_of(expected["adapter"]) == SEPARATED
    for name in ("chat.jsonl", "alpaca.json", "glued.csv"):
        assert trained(name, FORMS[name])["adapter_sha256"] == expected["adapter_sha256"]
    columns = ("--prompt-column", "Said", "--answer-column", "done")
    named = trained("named.csv", table("said done"), *columns)
    assert named["adapter_sha256"] == expected["adapter_sha256"]
    scores = [
        espflock("eval", named["run"], *data, "--reference", "--json").json
        for data in (["qa.csv"], ["named.csv", *columns])
    ]
    assert scores[0] == scores[1]
    assert (
        "--answer-column one of `said`, `done`"
        in espflock("eval", named["run"], "named.csv", *columns[:3], "did", "--reference").err
    )


def test_a_run_takes_the_bare_question_and_gives_the_bare_answer(espflock, learned):
    (run, data), (question, answer) = learned, PAIRS[0]
    assert espflock("generate", run, f" {question}\n", "--reference").out == f"{answer}\n"
    questions = [question for question, _ in PAIRS]
    for model in (
        [run],
        ["--adapter", run],
        ["fables-mini", "--adapter", run],
        [f"{run}/adapter.safetensors"],
    ):
        streams = espflock("generate", *model, *questions, "--reference", "--json").json["streams"]
        assert [(each["text"], each["answer"]) for each in streams] == [(a, a) for _, a in PAIRS]
    assert (
        "no model file or folder named 'fabels'"
        in espflock("generate", "fabels", "--adapter", run, "--reference").err
    )
    Path("worded.jsonl").write_text(lines(lambda q, a: {"prompt": q, "completion": f" {a}"}))
    for words in ([run, data], ["--adapter", run, "worded.jsonl"]):
        assert espflock("eval", *words, "--reference", "--json").json["exact_match"] == 1
    exported = espflock("export", run, "--format", "llama2c", "-o", "merged.bin")
    assert '"QUESTION:"' in exported.out
    assert (
        api.generate("merged.bin", f"{question}:", where=REFERENCE, temperature=0)["text"]
        == f"{question}: {answer}"
    )


def test_prompt_and_completion_keep_their_wording(espflock):
    Path("a.jsonl").write_text(lines(lambda q, a: {"prompt": f"{q} =", "completion": f" {a}"}))
    run = espflock("train", "fables-mini", "a.jsonl", *BRIEFLY).json
    assert template_of(run["adapter"]) == Template()
    written = api.generate(run["run"], "fan on = ", where=REFERENCE, tokens=5)
    assert written["prompt_tokens"] == load_model("fables-mini").tokenizer.encode("fan on = ")
    assert written["text"].startswith("fan on = ") and written["text"].endswith(written["answer"])
    assert (
        written["tokens"]
        == api.generate(run["run"], "fan on = ", where=REFERENCE, tokens=5, temperature=0)["tokens"]
    )


@pytest.mark.parametrize("mode", ["pipeline", "federated", "local", "experts"])
def test_every_adapter_of_a_run_has_the_template(espflock, mode):
    Path("a.csv").write_text(
        table("question answer who", [(f"{q} {n}", a, n % 2) for q, a in PAIRS for n in range(4)])
    )
    run = espflock(
        "train", "fables-mini", "a.csv", *BRIEFLY, "--mode", mode, *["--group", "who"] * (mode != "pipeline")
    ).json["run"]
    files = [file for file in Path(run).rglob("*.safetensors") if file.name != "experts.safetensors"]
    assert len(files) > 1 and {template_of(file) for file in files} == {SEPARATED}
    for trained in (files[-1], *[run] * (mode != "local")):
        assert "answer" in api.generate(trained, "fan on", where=REFERENCE, tokens=2)
    if mode == "pipeline":
        assert template_of(api.resume(min(Path(run, "checkpoints").iterdir()))["adapter"]) == SEPARATED


def test_training_on_keeps_the_template_for_pairs_and_drops_it_for_text(espflock, learned):
    Path("a.jsonl").write_text(lines(lambda q, a: {"prompt": q, "completion": f" {a}"}))
    Path("a.txt").write_text("One line.\nAnother line.\n")
    assert template_of(espflock("train", learned[0], "a.jsonl", *BRIEFLY).json["adapter"]) == SEPARATED
    plain = espflock("train", "--adapter", learned[0], "a.txt", *BRIEFLY)
    assert template_of(plain.json["adapter"]) is None and "plain text" in plain.err
    assert not {"template", "lexicon"} & {*metadata_of(plain.json["adapter"])}
    assert metadata_of(plain.json["adapter"])["version"] == "2"  # still, since it adapts v
    assert metadata_of(espflock("train", "fables-mini", "a.txt", *BRIEFLY).json["adapter"])["version"] == "1"


def test_a_changed_template_is_noticed(espflock, learned):
    path = Path(learned[0], "adapter.safetensors")
    metadata = metadata_of(path)
    metadata["template"] = metadata["template"].replace('": ", "system', '"; ", "system')
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), "changed", metadata)
    assert (
        metadata["version"] == "2" and "is damaged" in espflock("generate", "changed", "a", "--reference").err
    )


def test_the_base_is_found_from_elsewhere_and_after_a_move(espflock, tmp_path, monkeypatch):
    write_tiny_model(project := tmp_path / "private")
    (project / "tokenizer.bin").rename(project / "words.tok")
    (project / "a.csv").write_text(table("question answer"))
    monkeypatch.chdir(project)
    options = ("--tokenizer", "words.tok", "--trust-tokenizer", *BRIEFLY)
    run = espflock("train", "tiny.bin", "a.csv", *options).json["run"]
    assert "private" not in json.dumps(metadata_of(Path(run, "adapter.safetensors")))
    monkeypatch.chdir(tmp_path)

    def asked(trained):
        return espflock("generate", trained, "fan on", "--tokens", 3, "--reference", "--json")

    expected = asked(project / run).json["tokens"]
    project = project.rename("moved")
    assert asked(project / run).json["tokens"] == expected
    assert asked(shutil.copy(project / run / "adapter.safetensors", project)).json["tokens"] == expected
    alone = shutil.copy(project / "adapter.safetensors", "shared.safetensors")
    assert "the model tiny.bin, which is neither beside it" in asked(alone).err
    (project / "tiny.bin").rename(project / "renamed.bin")
    assert "tiny.bin, which is no longer there.\nName the model first" in asked(project / run).err
    write_tiny_model(project, seed=1)
    assert "trained on another base model" in asked(project / run).err
