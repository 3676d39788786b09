from dataclasses import replace

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.cluster.links import Radio
from espflock.devices.profiles import profiles
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.models.quantise import outline
from espflock.modes import speculative
from espflock.modes.interface import Job
from espflock.modes.pipeline_plan import offer_of
from espflock.modes.speculative.drafters import build_table, guess
from tests.micropython import run_with_firmware
from tests.tiny import SHAPE

MODEL = "fables-mini"
PROMPTS = ["Once upon", "", "The king said to the little"]


def write(where, prompts=PROMPTS, **options):
    return api.generate(MODEL, prompts, where=where, tokens=40, seed=3, **options)


def tokens(result):
    return [stream["tokens"] for stream in result["streams"]]


def test_the_table_learns_what_follows_and_the_board_reads_it_alike(micropython32, tmp_path):
    rng = np.random.default_rng(0)
    texts = rng.integers(0, 6, (200, 40)) * 5000
    likeliest = (texts // 5000 + np.roll(texts, 2, axis=1) // 5000) % 6 * 5000
    likeliest[:, :2] = -1
    made = build_table(texts, likeliest, 36_000)
    guesses = guess(made, texts)
    assert len(made) == 36_000 and (guesses == likeliest)[:, 2:].mean() > 0.95
    (tmp_path / "table").write_bytes(made)
    script = f"""
from flock.modes.speculative import SpeculativeWorker
class Lead:
    table = [open("table", "rb").read()[at : at + 1536] for at in range(0, 36000, 1536)]
    entries, vocabulary = 12000, 65535
print([SpeculativeWorker.guess(Lead, {texts[0].tolist()}[: end + 1]) for end in range(40)])
"""
    assert run_with_firmware(micropython32, tmp_path, script).strip() == str(guesses[0].tolist())


def test_it_writes_the_pipelines_text_and_guesses_less_far_when_guesses_fail():
    counts = []
    where = Where("3xesp32", paced=True)  # how far it guesses depends on when vectors return
    for options in ({"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 3}):
        result = write(where, mode="speculative", **options)
        assert tokens(result) == tokens(write(Where(reference=True), **options))
        counts.append(result["speculation"])
    cold, warm, hot = counts
    assert cold["right"] > 0.6 * cold["checked"] and 0 < warm["right"] < 0.7 * warm["checked"]
    assert hot["drafted"] / hot["checked"] < warm["drafted"] / warm["checked"] / 2


@pytest.mark.parametrize(
    ("boards", "faults"), [("4xesp32", "loss=0.2,kill=1@15"), ("2xesp32-s3", "kill=0@15")]
)
def test_it_outlasts_loss_and_a_dead_board(boards, faults):
    result = write(Where(boards, faults=faults), "Once upon", mode="speculative")
    assert tokens(result) == tokens(write(Where(reference=True), "Once upon"))
    assert result["recoveries"] >= 1


def test_the_table_must_fit_the_leads_flash():
    profile, job = profiles()["esp32-s3-psram"], Job(outline("", SHAPE), Workload.for_generating(64, 0, 1))
    roomy, link = offer_of(profile, wired=False), Radio([profile] * 2)
    first = speculative.plan(job, [roomy] * 2, link)
    small = replace(roomy, filesystem=profile.filesystem - roomy.flash + first.details.size)
    second = speculative.plan(job, [small] * 2, link)
    assert all(shard.fits for shard in second.shards) and second.details.size < first.details.size


def test_one_board_is_refused():
    with pytest.raises(UserError, match="there is one"):
        api.plan(MODEL, "esp32-s3", mode="speculative")


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"link": "uart", "temperature": 0}, "speculative"),
        ({"radio_rate": "1M"}, "pipeline"),
        ({"link": "uart", "streams": 6}, "pipeline"),
    ],
)
def test_auto_takes_the_quickest_mode(options, chosen):
    planned = api.plan("fables", "4xesp32-s3-psram", training=False, **options)
    rates = {
        name: each["estimate"]["tokens_per_s"] for name, each in planned["modes"].items() if name != "experts"
    }
    assert planned["mode"] == chosen == max(rates, key=rates.get)


def test_plan_says_when_one_board_is_faster(capsys):
    assert main(["plan", "fables", "--boards", "4xesp32-s3-psram", "--generate", "--radio-rate", "1M"]) == 0
    assert "faster than 2 in speculative mode" in capsys.readouterr().out
