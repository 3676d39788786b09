"""Every option changes the update, and boards give the reference's bits with all of them."""

import json
from pathlib import Path

import pytest

from espflock import api, defaults
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.progress import Observer

MODEL = "fables-mini"
ON_THE_PC = Where(reference=True)
LINES = SHIP_LOG.read_text().splitlines()
PAIRS_CONTEXT = 32  # holds the longest pair


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "val.txt").write_text(LINES[-1])
    (folder / "one.txt").write_text("Zzz qqq xxx.")
    for name, weight in (("even", 1), ("weighted", 0.3)):
        rows = [
            {"prompt": line[:9], "completion": line[9:40], "weight": weight if number % 2 else 1}
            for number, line in enumerate(LINES[:12])
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module")
def train(folder):
    def run(data=SHIP_LOG, where=ON_THE_PC, **options):
        usual = {"val": folder / "val.txt", "runs": folder / "runs", "context": 16, "tokens": 160}
        if data.suffix == ".jsonl":
            usual["context"] = PAIRS_CONTEXT
        return api.train(MODEL, data, where=where, **usual | options)

    return run


@pytest.fixture(scope="module")
def earlier(train):
    return train()


def steps(result):
    return [json.loads(line) for line in Path(result["run"], "steps.jsonl").read_text().splitlines()]


def test_every_option_changes_the_adapter(train, earlier, folder):
    changes = [
        *({"schedule": name, "rate": 0.03} for name in defaults.SCHEDULES),
        *({"preset": name} for name in ("deep", "federated")),
        {"rank": 1},
        {"targets": "o,k,v,down"},
        {"batch": 2},
        {"seed": 1},
        {"weight_decay": 0.01},
        {"clip": 4},
        {"epochs": 0.03, "tokens": None},
        {"adapter": earlier["adapter"]},
        {"adapter": earlier["run"], "preset": "continual"},
        *({"data": folder / f"{name}.jsonl", "batch": n} for name in ("even", "weighted") for n in (1, 12)),
    ]
    hashes = [earlier["adapter_sha256"], *(train(**change)["adapter_sha256"] for change in changes)]
    assert len(set(hashes)) == len(hashes)


def test_boards_give_the_references_bits_with_every_option_through_a_restart(train, folder):
    data = folder / "weighted.jsonl"
    start = train(data, targets="o,gate,down", rank=3)["adapter"]
    options = {"adapter": start, "ewc": 3, "schedule": "adaptive", "batch": 2, "weight_decay": 0.5, "clip": 3}
    options |= {"val_every": 250, "tokens": 500, "rate": 0.03}
    expected = train(data, **options)
    result = train(data, Where("3xesp32", faults="reboot=0@600"), **options)
    assert result["recoveries"] == 1 and len(result["plan"]["shards"]) > 1
    for key in ("adapter_sha256", "validations", "text_after"):
        assert result[key] == expected[key]
    assert steps(result) == steps(expected)


def test_early_stopping_hands_back_the_best_adapter(train, folder):
    result = train(folder / "even.jsonl", tokens=10**5, val_every=200, patience=2, schedule="constant")
    losses = [each["loss"] for each in result["validations"]]
    assert result["stopped_early"] and result["tokens_trained"] < 10**4
    assert result["loss_after"] == min(losses) == losses[-3] < result["loss_before"]
    scored = api.evaluate(
        MODEL, folder / "val.txt", where=ON_THE_PC, adapter=result["run"], context=PAIRS_CONTEXT
    )
    assert scored["loss"] == result["loss_after"]


@pytest.mark.parametrize("where", [ON_THE_PC, Where("esp32-s3")])
def test_training_that_only_harms_hands_back_an_adapter_that_does_nothing(train, folder, where):
    result = train(folder / "one.txt", where, tokens=200, rate=0.1)
    assert result["validations"][-1]["loss"] > result["loss_before"] == result["loss_after"]
    assert result["text_after"] == result["text_before"]
    plain, tuned = (
        api.evaluate(MODEL, folder / "val.txt", where=ON_THE_PC, adapter=adapter)["loss"]
        for adapter in (None, result["adapter"])
    )
    assert tuned == pytest.approx(plain, abs=1e-3)


def test_any_checkpoint_resumes_as_a_new_run(train, earlier):
    whole = train(val_every=150, tokens=400, schedule="adaptive", adapter=earlier["run"], ewc=2)
    before = {path: path.read_bytes() for path in Path(whole["run"]).rglob("*.*")}
    saved = list(Path(whole["run"]).glob("checkpoints/*"))
    assert len(saved) == 3
    for checkpoint in saved:
        again = api.resume(checkpoint)
        assert again["run"] != whole["run"] and again["resumed"][0]["step"] == int(checkpoint.stem)
        assert [again[key] for key in ("adapter_sha256", "validations")] == [
            whole[key] for key in ("adapter_sha256", "validations")
        ]
        assert steps(again) == steps(whole)
    assert {path: path.read_bytes() for path in Path(whole["run"]).rglob("*.*")} == before
    with pytest.raises(UserError, match="The run has those of steps"):
        api.resume(saved[0].with_stem("1"))


def test_callbacks_get_each_step_and_each_epoch(train, folder):
    each_step, each_epoch = [], []
    result = train(
        folder / "even.jsonl", tokens=None, epochs=2, on_step=each_step.append, on_epoch=each_epoch.append
    )
    assert each_step == steps(result)
    assert [(2 * step["tokens"] / result["tokens_trained"], step["epoch"]) for step in each_epoch] == [
        (1, 1),
        (2, 2),
    ]
    assert all(step["gradient_norm"] > 0 for step in each_step)
    assert each_step[-1]["best_loss"] == min(step["smoothed_loss"] for step in each_step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "mlp"}, "Choose from q, o"),
        ({"epochs": 2}, "Give one of them"),
        ({"preset": "continual"}, "Give --adapter"),
        ({"preset": "slow"}, "Choose from quick"),
        ({"schedule": "step"}, "Choose from linear"),
        ({"weight_decay": float("nan")}, "--weight-decay is nan"),
        ({"batch": 0}, "--batch is 0"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cure(train, options, message):
    with pytest.raises(UserError, match=message):
        train(**options)


def test_an_earlier_adapter_keeps_its_rank(train, earlier):
    with pytest.raises(UserError, match="has rank 2"):
        train(adapter=earlier["run"], rank=4)
    assert train(adapter=earlier["run"], preset="deep", tokens=32)["settings"]["rank"] == 2


def test_a_loaded_model_writes_prompt_after_prompt_as_the_reference_does():
    def texts(where):
        with api.writer(MODEL, where=where, tokens=12, top_k=20, top_p=0.8, observer=Observer()) as loaded:
            return [loaded.write(prompt)["tokens"] for prompt in ("Once", "Once", "The king said")]

    written = texts(Where("esp32-s3"))
    assert written == texts(ON_THE_PC) and written[0] != written[1]
    assert written[0] != api.generate(MODEL, "Once", where=ON_THE_PC, tokens=12)["tokens"]


def test_one_candidate_is_the_greedy_one():
    greedy, *others = (
        api.generate(MODEL, where=ON_THE_PC, **options)["tokens"]
        for options in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0})
    )
    assert others == [greedy] * 2
