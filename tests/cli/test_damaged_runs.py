"""A run that is damaged, moved or in use goes on to the same adapter, or says why it cannot."""

import json
import shutil
from pathlib import Path

import pytest

from espflock import api
from tests.sensors import random_classifier, random_rows, write_table
from tests.tiny import write_tiny_model

SOURCE = random_classifier((6, 8, 3))
LABELS = [0, 1, 2] * 20
MOMENTUM = """
velocity = {}
def momentum(updates):
    for name in updates[0].change:
        velocity[name] = 0.5 * velocity.get(name, 0) + sum(u.change[name] for u in updates) / len(updates)
    return velocity
"""
REFERENCE = api.Where(reference=True)


@pytest.fixture(autouse=True)
def files(espflock):
    SOURCE.save("model")
    write_table("rows.csv", SOURCE, random_rows(SOURCE, LABELS), LABELS)
    write_tiny_model(Path("tiny"))
    Path("my.txt").write_text("The ship sailed on, and on, and on.\n" * 3)
    Path("val.txt").write_text("Ship log.")
    Path("rules.py").write_text(MOMENTUM)


def in_steps(callback=None, **options):
    short = {"val": "val.txt", "tokens": 48, "context": 8, "checkpoint_seconds": 0}
    return api.train("tiny/tiny.bin", "my.txt", where=REFERENCE, on_step=callback, **short | options)


def in_rounds(callback=None, **options):
    short = {"rounds": 6, "clients": 2, "anchor": 2, "max_anchor": 2, "val_every": 1}
    return api.federate("model", "rows.csv", where=REFERENCE, on_round=callback, **short | options)


def interrupted(train, **options):
    def stop(line):
        if line.get("step", line.get("round")) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(stop, **options)
    return next(Path("runs").iterdir())


def outcome(result):
    return result["adapter_sha256"], [each["loss"] for each in result["validations"]]


HARMS = {
    "blank": lambda line: b"\n" + line,
    "cut": lambda line: line[:20] + b"\n",
    "zeroed": lambda line: bytes(len(line) - 1) + b"\n",
    "renamed": lambda line: line.replace(b'"loss"', b'"lost"'),
    "gone": lambda line: b"",
}


@pytest.mark.parametrize(
    ("train", "options", "steps"),
    [(in_steps, {}, (3, 3)), (in_steps, {"schedule": "adaptive"}, (3, 0)), (in_rounds, {}, (4, 1))],
)
def test_a_damaged_line_does_not_block_a_resume(train, options, steps):
    unbroken, run = outcome(train(runs="unbroken", **options)), interrupted(train, **options)
    for name, harm in HARMS.items():
        (file,) = shutil.copytree(run, Path(name)).glob("*.jsonl")
        first, second, *rest = file.read_bytes().splitlines(keepends=True)
        file.write_bytes(b"".join([first, harm(second), *rest]))
        result = api.resume(name)
        assert outcome(result) == unbroken and result["resumed"][0]["step"] == steps[name != "blank"]


@pytest.mark.parametrize("train", [in_steps, in_rounds])
@pytest.mark.parametrize("finished", [False, True])
def test_a_damaged_record_gives_a_message(espflock, train, finished):
    run = Path(train()["run"]) if finished else interrupted(train)
    record = json.loads((run / "run.json").read_text())
    settings = record["settings"]
    damaged = [record | {"settings": value} for value in (None, [], settings | {"where": 1, "rate": "x"})]
    damaged += [record | {"settings": {key: settings[key] for key in settings.keys() - {"seed", "where"}}}]
    damaged += [record | {"validations": value} for value in (3, [{}])]
    for text in ["", "{", "null", *map(json.dumps, damaged)]:
        (run / "run.json").write_text(text)
        resumed = espflock("train", "--resume", run)
        assert (resumed.code == 2 and "is damaged" in resumed.err) or (finished and resumed.code == 0)
        assert espflock("runs").code == 0
        assert {espflock(command, run).code for command in ("runs", "report")} <= {0, 2}
    (run / "run.json").write_text("{")
    adapter = espflock("train", "--resume", run).err.split("--adapter ")[1].strip().removesuffix(".")
    assert train(adapter=adapter)["loss_before"] != record["loss_before"]


def test_a_rule_that_keeps_state_resumes_and_replays_in_a_moved_folder(espflock):
    unbroken = outcome(in_rounds(runs="unbroken", aggregate="rules.py:momentum"))
    run = interrupted(in_rounds, aggregate="rules.py:momentum")
    copy = shutil.copytree(run, Path("copy"))
    assert outcome(api.resume(run)) == unbroken
    (copy / "updates" / "3.npz").write_bytes(b"PK")
    assert outcome(api.resume(copy)) == unbroken
    Path("rules.py").rename("moved.py")
    assert "Give --aggregate" in espflock("train", "--replay", run).err
    assert (
        outcome(espflock("train", "--replay", run, "--aggregate=moved.py:momentum", "--json").json)
        == unbroken
    )
    assert "rule is `momentum`" in espflock("train", "--replay", run, "--aggregate=moved.py:other").err


def test_several_texts_may_move(espflock):
    Path("more.txt").write_text("Rain all day.\n")
    options = ("--val=val.txt", "--mode=federated", "--rounds=1", "--anchor=1", "--context=8", "--reference")
    run = espflock("train", "tiny/tiny.bin", "my.txt", "more.txt", *options, "--json").json
    Path("more.txt").rename("tiny/more.txt")
    again = espflock("train", "tiny/tiny.bin", "my.txt", "tiny/more.txt", "--replay", run["run"], "--json")
    assert outcome(again.json) == outcome(run)


@pytest.mark.parametrize("train", [in_steps, in_rounds])
def test_a_run_that_is_going_cannot_be_resumed_beside_it(espflock, train):
    unbroken, refusals = outcome(train(runs="unbroken")), []
    run = interrupted(train)

    def resume_too(_):
        refusals.append(espflock("train", "--resume", max(Path("runs").iterdir())).err)

    assert outcome(api.resume(run, on_step=resume_too)) == outcome(train(resume_too)) == unbroken
    assert len(refusals) > 6 and all("Another `espflock train`" in each for each in refusals)
