"""Runs on pairs are judged by their answers."""

import json
import random
from pathlib import Path

import pytest

from espflock import api
from espflock.demo import SHIP_LOG

REFERENCE = api.Where(reference=True)
QUICK = {"rank": 2, "clip": 16, "rate": 0.02, "tokens": 3000, "val_every": 150}
FLAGS = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", value)]
WORDS = {"on": " yes", "off": " no"}


def pairs(numbers):
    words = random.Random(0).choices([*WORDS], k=len(numbers))
    return [
        {"prompt": f"{number} {word} =", "completion": WORDS[word], "who": "ab"[number % 2]}
        for number, word in zip(numbers, words, strict=True)
    ]


def save(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", pairs(range(320)))


@pytest.fixture(scope="module")
def trained(data):
    return api.train("fables-mini", data, where=REFERENCE, runs=data.with_name("runs"), **QUICK)


def test_a_run_stops_soon_after_all_answers_are_right_and_shows_them(espflock, trained):
    shares = [each["exact_match"] for each in trained["validations"]]
    assert (trained["exact_match_before"], trained["exact_match_after"], trained["questions"]) == (0, 1, 32)
    assert trained["stopped_early"] and shares[-2:] == [1, 1] and shares[-3] < 1
    assert [each["right"] for each in trained["answers_before"]] == [False] * 5
    assert all(each["answer"] == each["expected"] for each in trained["answers_after"])
    said = espflock("train", "--resume", trained["run"]).out
    assert "0 of 32 (0.0%) before, 32 of 32 (100.0%) after" in said and "answers were right" in said
    assert trained["answers_after"][-1]["question"] in said and said.count("(right)") == 5
    assert "100.0%" in espflock("runs", trained["run"]).out


def test_a_branch_from_a_checkpoint_ends_with_the_same_answers(trained):
    again = api.resume(
        Path(trained["run"], "checkpoints", f"{trained['validations'][1]['step']}.safetensors")
    )
    for key in ("adapter_sha256", "validations", "exact_match_after", "answers_before", "answers_after"):
        assert again[key] == trained[key]


@pytest.mark.parametrize("where", [["--reference"], ["--sim", "2xesp32"]], ids=["reference", "boards"])
def test_eval_counts_what_generate_writes_and_shows_the_wrong_answers(espflock, trained, tmp_path, where):
    odd = [{"prompt": "7 on =", "completion": "yes\n"}, {"prompt": "<b>8 off =", "completion": " maybe"}]
    records = [*pairs(range(400, 404)), *odd]
    file = save(tmp_path / "test.jsonl", [*records, {"text": "No pair."}])
    options = {"adapter": trained["run"], "temperature": 0, "tokens": 12, "where": REFERENCE}
    streams = api.generate("fables-mini", [each["prompt"] for each in records], **options)["streams"]
    written = [each["text"].rpartition("=")[2].strip() for each in streams]
    assert written[:-1] == [each["completion"].strip() for each in records[:-1]]
    found = espflock("eval", "fables-mini", file, "--adapter", trained["run"], *where, "--json").json
    assert (found["exact_match"], found["questions"]) == (5 / 6, 6)
    wrong = {"question": "<b>8 off =", "answer": written[-1], "expected": "maybe", "right": False}
    assert found["wrong_answers"] == [wrong]


def test_a_run_never_ends_with_fewer_right_answers_and_shows_the_wrong_ones(espflock, trained, tmp_path):
    contrary = [each | {"completion": " maybe"} for each in pairs(range(40))]
    val = save(tmp_path / "val.jsonl", [*pairs(range(400, 402)), {"prompt": "<b>=", "completion": " maybe"}])
    options = ("--val", val, "--adapter", trained["run"], "--rate", 0.04, "--tokens", 400, "--reference")
    outcome = espflock("train", "fables-mini", save(tmp_path / "a.jsonl", contrary), *options)
    (run,) = api.runs()["runs"]
    assert run["exact_match_before"] == run["exact_match_after"] == 2 / 3 > run["exact_match_last"]
    assert run["adapter_sha256"] == trained["adapter_sha256"]
    assert 'Wrong: "<b>=" gets "' in outcome.err and "2 of 3 (66.7%) right" in outcome.err
    assert outcome.out.partition("Right answer")[2].split()[0] == "<b>=" and "only 3 held-out" in outcome.out
    assert "66.7% to 66.7%" in espflock("runs").out
    page = Path(api.report(run["run"])["report"]).read_text("utf-8")
    assert ">&lt;b&gt;=</td>" in page and '"Right answer">maybe<' in page and "2 of 3 right" in page
    assert "Right answers: 2 of 3" in espflock("eval", "fables-mini", val, *options[2:4], "--reference").out


def test_mostly_plain_text_is_judged_by_its_loss(espflock, data, tmp_path):
    lines = [{"text": line[:20]} for line in SHIP_LOG.read_text().splitlines()[:3]]
    val = save(tmp_path / "val.jsonl", [*lines, *pairs([400])])
    outcome = espflock("train", "fables-mini", data, "--val", val, "--tokens", 8, "--reference", "--json")
    assert "exact_match_after" not in outcome.json and "judged by its loss" in outcome.err


@pytest.mark.parametrize(("mode", "tokens"), [("federated", 600), ("local", 400)])
def test_rounds_count_right_answers_too(espflock, data, mode, tokens):
    options = ("--mode", mode, "--group", "who", *FLAGS[:6], "--tokens", tokens, "--reference", "--json")
    found = espflock("train", "fables-mini", data, *options).json
    assert (found["exact_match_before"], found["questions"]) == (0, 32) and found["exact_match_after"] > 0.9
    assert [each["questions"] for each in found["clients"]] == [16, 16]
    assert "0 of 32 (0.0%) before" in espflock("train", "--resume", found["run"]).out


@pytest.mark.parametrize(("mode", "boards"), [("pipeline", "2xesp32"), ("local", "1xesp32-s3-psram")])
def test_boards_answer_in_training_as_the_reference_does(trained, tmp_path, mode, boards):
    val = save(tmp_path / "val.jsonl", [*pairs(range(400, 402)), {"prompt": "9 =", "completion": " maybe"}])
    data = save(tmp_path / "a.jsonl", pairs(range(2)))
    options = {"mode": mode, "val": val, "adapter": trained["run"], "tokens": 4, "runs": tmp_path}
    found, expected = (
        api.train("fables-mini", data, where=where, **options) for where in (api.Where(boards), REFERENCE)
    )
    assert found["exact_match_before"] == 2 / 3 and found["source"] == "virtual"
    for key in ("exact_match_after", "validations", "answers_before", "answers_after", "wrong_answers"):
        assert found.get(key) == expected.get(key)
