import re
from dataclasses import replace

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.bench.workloads import Work
from espflock.cli import main
from espflock.cluster.links import Radio
from espflock.devices.profiles import profiles
from espflock.models.cost import Workload
from espflock.models.language import open_language_model
from espflock.models.quantise import outline
from espflock.modes import speculative
from espflock.modes.interface import Job
from espflock.modes.pipeline_plan import offer_of
from espflock.modes.speculative import table
from tests.micropython import run_with_firmware
from tests.tiny import SHAPE

MODEL = "fables-mini"
REFERENCE = Where(reference=True)
PROMPTS = ["Once upon", "", "The king said to the little"]


def write(where, prompts=PROMPTS, **options):
    return api.generate(MODEL, prompts, where=where, tokens=40, seed=3, **options)


def tokens(result):
    return [stream["tokens"] for stream in result["streams"]]


def test_the_table_learns_what_follows_and_how_surely():
    rng = np.random.default_rng(0)
    texts = rng.integers(0, 6, (400, 40)) * 5000
    likeliest = (texts // 5000 + np.roll(texts, 2, axis=1) // 5000) % 6 * 5000 + 1
    is_random = texts == 0
    likeliest[is_random] = rng.integers(2, 8, is_random.sum())
    likeliest[:, :2] = -1
    made = table.pack(table.learn(texts, likeliest), 36_000)
    guesses, confidence = table.guess(made, texts)
    is_ruled = ~is_random & (likeliest >= 0)
    assert len(made) == 36_000 and (guesses == likeliest)[is_ruled].mean() > 0.95
    assert confidence[is_ruled].mean() > 13 and confidence[is_random].mean() < 8


def test_a_text_that_repeats_itself_is_guessed_with_no_entries():
    guesses, confidence = table.guess(bytes(4), np.array([[1, 7, 8, 9, 5, 7, 6, 1, 7, 8, 9]]))
    assert guesses[0, 7:].tolist() == [7, 8, 9, 5] and guesses[0, 5] == 8
    assert confidence[0, 4] == 0 and (np.diff(confidence[0, 7:]) > 0).all()


def test_the_board_guesses_as_the_host_does(micropython32, tmp_path):
    texts = np.random.default_rng(0).choice([0, 1, 300, 65535, *range(9, 19)], (30, 150))
    texts[:, 100:120] = texts[:, 70:90]
    made = table.pack(table.learn(texts[1:, :-1], texts[1:, 1:]), 9000)
    (tmp_path / "table").write_bytes(made)
    script = f"""
from flock.modes.speculative import guess
table = [open("table", "rb").read()[at : at + 2048] for at in range(0, 9000, 2048)]
print([[guess(table, text[: end + 1]) for end in range(150)] for text in {texts[:2].tolist()}])
"""
    guesses, confidence = table.guess(made, texts[:2])
    expected = (guesses << 4 | confidence).tolist()
    assert run_with_firmware(micropython32, tmp_path, script).strip() == str(expected)


@pytest.mark.parametrize("boards", ["esp32-s3-psram", "3xesp32"])
def test_it_writes_the_pipelines_text_and_guesses_less_far_when_guesses_fail(boards):
    counts = []
    where = Where(boards, paced=True)  # how far it guesses depends on when vectors return
    for options in ({"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 3}):
        result = write(where, mode="speculative", **options)
        assert tokens(result) == tokens(write(Where(reference=True), **options))
        counts.append(result["speculation"])
    cold, warm, hot = counts
    assert cold["right"] > 0.6 * cold["checked"] and 0 < warm["right"] < 0.7 * warm["checked"]
    assert hot["drafted"] / hot["checked"] < warm["drafted"] / warm["checked"] / 2


def test_guesses_count_for_a_repetition_penalty_only_while_they_stand():
    options = {"temperature": 0, "repetition_penalty": 1.15}
    result, expected = write(Where("3xesp32"), mode="speculative", **options), write(REFERENCE, **options)
    assert tokens(result) == tokens(expected) != tokens(write(REFERENCE, temperature=0))
    assert 0 < result["speculation"]["right"] < result["speculation"]["checked"]


@pytest.mark.parametrize(
    ("boards", "faults"), [("4xesp32", "loss=0.2,kill=1@15"), ("2xesp32-s3-psram", "kill=0@15")]
)
def test_it_outlasts_loss_and_a_dead_board(boards, faults, weights_in_the_heap):
    result = write(Where(boards, faults=faults), "Once upon", mode="speculative")
    assert tokens(result) == tokens(write(Where(reference=True), "Once upon"))
    assert result["recoveries"] >= 1


def test_the_table_must_fit_the_leads_flash():
    profile, job = profiles()["esp32-s3-psram"], Job(outline("", SHAPE), Workload.for_generating(64, 0, 1))
    roomy, link = offer_of(profile, wired=False), Radio([profile] * 2)
    first = speculative.plan(job, [roomy] * 2, link)
    small = replace(roomy, filesystem=profile.filesystem - roomy.flash + first.details.drafter.size)
    second = speculative.plan(job, [small] * 2, link)
    assert (
        all(shard.fits for shard in second.shards)
        and second.details.drafter.size < first.details.drafter.size
    )


@pytest.mark.parametrize("boards", [1, 3])
def test_guesses_in_chunks_take_the_estimated_time(boards):
    work = Work(open_language_model(MODEL), context=48, tokens=48, batch=1, prompts=4, temperature=0)
    row, _ = work.continue_prompts("speculative", Where(f"{boards}xesp32-s3-psram", paced=True))
    assert row["used"] == boards and row["speculation"]["drafted"]
    assert row["tokens_per_s"] == pytest.approx(row["estimated_tokens_per_s"], rel=0.15)


@pytest.mark.parametrize(
    ("boards", "options", "chosen"),
    [
        ("esp32-s3-psram", {"temperature": 0}, "speculative"),
        ("esp32-s3-psram", {"temperature": 2}, "pipeline"),
        ("6xesp32-s3", {"link": "uart", "temperature": 0}, "speculative"),
        ("6xesp32-s3", {"radio_rate": "1M", "temperature": 2}, "pipeline"),
        ("4xesp32-s3-psram", {"link": "uart", "streams": 6}, "pipeline"),
    ],
)
def test_auto_takes_the_quickest_mode(boards, options, chosen):
    planned = api.plan("fables", boards, training=False, **options)
    rates = {
        name: each["estimate"]["tokens_per_s"]
        for name, each in planned["modes"].items()
        if name != "experts" and "refusal" not in each
    }
    assert planned["mode"] == chosen == max(rates, key=rates.get)


def test_the_speedup_is_against_one_board_that_does_not_guess():
    modes = api.plan("fables", "6xesp32-s3", training=False, link="uart")["modes"]
    estimates = (modes[name]["estimate"] for name in ("speculative", "pipeline"))
    alone = [each["tokens_per_s"] / each["speedup"] for each in estimates]
    assert alone[0] == pytest.approx(alone[1])


def test_plan_says_when_one_board_is_faster(capsys):
    assert main(["plan", "fables", "--boards", "6xesp32-s3", "--generate", "--radio-rate", "1M"]) == 0
    assert re.search(r"faster than \d in speculative mode", capsys.readouterr().out)
