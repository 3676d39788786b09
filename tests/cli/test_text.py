"""Text that was once misread, from the command line."""

import io
import json
import re

import pytest

from espflock.demo import SHIP_LOG

MODEL = ("fables-mini", "--reference", "--json")
LINES = SHIP_LOG.read_text().splitlines()


def save(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("mode", [["--tokens", 1024], ["--mode", "local", "--tokens", 1024]])
def test_learning_goes_on_beside_one_heavy_weight_and_at_any_scale(espflock, tmp_path, mode):
    def train(usual, heavy):
        records = [{"text": line, "weight": heavy if at == 3 else usual} for at, line in enumerate(LINES)]
        outcome = espflock("train", *MODEL, save(tmp_path / "a.jsonl", records), *mode)
        return outcome.json["loss_before"] - outcome.json["loss_after"], outcome.err

    gain, _ = train(1, 1)
    assert train(0.01, 0.01)[0] == gain
    beside_heavy, said = train(1, 100)
    assert beside_heavy > 0.8 * gain > 0.3 and "Weights of up to 100 count as" in said


def test_the_advised_context_holds_every_pair(espflock, tmp_path):
    pairs = save(
        tmp_path / "a.jsonl", ({"prompt": line[:110], "completion": line[110:]} for line in LINES[:2])
    )
    refused = espflock("train", *MODEL, pairs, "--tokens", 8, "--context", 70)
    (context,) = re.findall(r"Give --context (\d+)", refused.err)
    assert espflock("train", *MODEL, pairs, "--tokens", 8, "--context", context).json["tokens_trained"] == 8
    save(pairs, [{"prompt": "Log:", "completion": " ".join(LINES)}])
    assert "made for at most 256" in espflock("train", *MODEL, pairs).err


def test_a_few_overlong_pairs_are_named_and_do_not_bar_the_rest(espflock, tmp_path):
    def train(*lengths, options=()):
        usual = [{"prompt": f"Log {number}:", "completion": " Over."} for number in range(200)]
        long = [{"prompt": "Log:", "completion": " the" * length} for length in lengths]
        save(tmp_path / "a.jsonl", usual + long)
        return espflock("train", *MODEL, "a.jsonl", "--tokens", 8, *options)

    clean = train().json
    beyond_the_model = train(300, 400)
    assert beyond_the_model.json["adapter_sha256"] == clean["adapter_sha256"]
    assert re.search(r"2 pair\(s\) of over \d+ tokens are left out: .*201; .*202\.", beyond_the_model.err)

    grown = train(100, 300)
    assert grown.json["settings"]["context"] > 100 and "1 pair(s)" in grown.err and "201" not in grown.err
    assert espflock("train", "--resume", grown.json["run"]).code == 0
    assert "2 pair(s) of over 32" in train(100, 300, options=("--context", 32)).err

    assert "Give --context" in train(100, 100, 300, options=("--context", 32)).err
    assert "longest of 3 that" in train(100, 300, 300, 300).err


def test_a_column_beside_text_is_its_answer_unless_it_has_another_use(espflock, tmp_path):
    def train(header, *options):
        rows = [f"switch on lamp {number}, {'SEA' if number == 1 else 'sea'}" for number in range(8)]
        (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
        return espflock("train", *MODEL, "a.csv", "--tokens", 8, *options)

    assert "question and answer: `text` and `intent`" in train("text,intent").err
    assert train("prompt,completion").code == 0
    assert "not learned: `_intent`" in (renamed := train("text,_intent")).err and renamed.code == 0
    grouped = train("text,intent", "--mode", "local", "--group", "intent", "--val", "a.csv")
    assert grouped.code == 0 and "`SEA` as `sea`" in grouped.err


def test_piped_prompts_may_have_any_line_ends_and_must_be_utf_8(espflock, monkeypatch):
    def written(text):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return espflock("generate", "fables-mini", "--reference", "-i", "--tokens", 3)

    expected = written("He said\nZoë\nA\n").out
    assert "Zoë" in expected and written("\ufeffHe said\r\nZo\udcc3\udcab\rA\r\n").out == expected
    assert "not UTF-8" in written("Zo\udceb\n").err
