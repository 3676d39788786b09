"""However the tool stops, `train --resume` ends as an unbroken run does."""

import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from tests.rig import until
from tests.tiny import write_tiny_model

ON_THE_PC = Where(reference=True)
TOOL = [sys.executable, "-m", "espflock"]


class CtrlC(Observer):
    def __init__(self, after_windows):
        self.left, self.notes = after_windows, []

    def advance(self, count, loss=None):
        if self.left == 1 and not any(Path("runs").glob("*/checkpoints/*.safetensors")):
            return  # a busy PC has yet to copy one
        self.left -= loss is not None
        if not self.left:
            raise KeyboardInterrupt

    def note(self, text):
        self.notes.append(text)


@pytest.fixture(autouse=True)
def in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(Path("model"))
    shutil.copy(SHIP_LOG, "my.txt")
    Path("val.txt").write_text("Ship log.")


def train(where=ON_THE_PC, model="model/tiny.bin", **options):
    defaults = {"val": "val.txt", "tokens": 100, "context": 8, "checkpoint_seconds": 0}
    return api.train(model, "my.txt", where=where, **defaults | options)


def the_run():
    (run,) = Path("runs").absolute().iterdir()
    return run


def interrupted(where=ON_THE_PC):
    observer = CtrlC(after_windows=11)
    with pytest.raises(KeyboardInterrupt):
        train(where, observer=observer)
    assert observer.notes[-1].endswith(f"train --resume {the_run().relative_to(Path.cwd())}")
    return the_run()


def outcome(result):
    keys = ("status", "adapter_sha256", "loss_before", "loss_after", "text_before", "text_after")
    return [result[key] for key in keys], (Path(result["run"]) / "steps.jsonl").read_text()


@pytest.fixture
def unbroken():
    return outcome(train(runs="unbroken"))


def checkpoints(run):
    return sorted(run.glob("checkpoints/*.safetensors"), key=lambda path: int(path.stem))


@pytest.mark.parametrize("where", [None, Where("2xesp32-c3", link="uart"), ON_THE_PC])
def test_after_ctrl_c_on_any_boards_from_any_folder(unbroken, monkeypatch, where):
    run = interrupted(Where("esp32-s3"))
    monkeypatch.chdir("model")
    result = api.resume(run, where=where)
    assert outcome(result) == unbroken
    assert result["resumed"][0]["step"] > 0 and result["resumed"][0]["status"] == "interrupted"
    assert result["settings"]["where"]["sim"] == (where.sim if where else "esp32-s3")


def test_after_the_disk_fills_at_any_write(monkeypatch):
    short = {"tokens": 8, "context": 4}
    unbroken = outcome(train(runs="unbroken", **short))
    for full_from in itertools.count(1):  # the first write makes the run
        writes = itertools.count()

        def fsync(_, writes=writes, full_from=full_from):
            if next(writes) >= full_from:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            train(**short)
        except RunError as error:
            assert "No space left" in str(error) and "train --resume" in str(error)
        else:
            break
        monkeypatch.setattr(os, "fsync", lambda _: None)
        assert outcome(api.resume(the_run())) == unbroken
        shutil.rmtree("runs")
    assert full_from > 10


def test_with_a_torn_last_line(unbroken):
    run = interrupted()
    newest = int(checkpoints(run)[-1].stem)
    lines = (run / "steps.jsonl").read_bytes().splitlines(keepends=True)
    (run / "steps.jsonl").write_bytes(b"".join(lines[:newest])[:-9])
    result = api.resume(run)
    assert outcome(result) == unbroken
    assert result["resumed"][0]["step"] == newest - 1


@pytest.mark.parametrize("harm", [lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
@pytest.mark.parametrize("damaged", [1, 2])
def test_with_damaged_checkpoints(unbroken, harm, damaged):
    run, observer = interrupted(), CtrlC(after_windows=-1)
    older, _ = saved = checkpoints(run)
    for path in saved[-damaged:]:
        path.write_bytes(harm(path.read_bytes()))
    result = api.resume(run, observer=observer)
    assert outcome(result) == unbroken
    assert result["resumed"][0]["step"] == (int(older.stem) if damaged == 1 else 0)
    assert len(observer.notes) == damaged


@pytest.mark.parametrize(
    "what, change",
    [
        ("model", lambda: write_tiny_model(Path("model"), seed=1)),
        ("text", lambda: Path("my.txt").write_text(SHIP_LOG.read_text() + "One more line.\n")),
        ("text", lambda: Path("val.txt").write_text("Another line.")),
    ],
)
def test_a_changed_file_is_refused_and_nothing_is_lost(what, change):
    run = interrupted()
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    change()
    with pytest.raises(UserError, match=f"The {what} .*has changed"):
        api.resume(run)
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_files_may_move(unbroken):
    run = interrupted()
    os.rename("model", "moved")
    os.rename("my.txt", "moved/my.txt")
    assert outcome(api.resume(run, model="moved/tiny.bin", data="moved/my.txt")) == unbroken


def kill_and_resume(model, where, kills, tokens, context):
    """Two kills in three wait for a new window. The others come at any time after the tool starts."""
    rng = random.Random(kills)
    command = [model, "my.txt", "--val=val.txt", f"--tokens={tokens}", f"--context={context}", *where]
    common = [*TOOL, "train", "--checkpoint-seconds=0", "--json"]
    expected = outcome(train(model=model, tokens=tokens, context=context, runs="unbroken"))

    def windows():
        return sum(path.read_bytes().count(b"\n") for path in Path("runs").glob("*/steps.jsonl"))

    starting_s = 0
    for kill in range(kills):
        started, done = time.monotonic(), windows()
        with subprocess.Popen([*common, *command], stdout=subprocess.DEVNULL) as tool:
            try:
                if kill % 3 == 2:
                    time.sleep(rng.uniform(0, starting_s))
                else:
                    target = done + rng.randint(1, 3)
                    until(lambda target=target: windows() >= target or tool.poll() is not None, 120)
                    starting_s = time.monotonic() - started
                    time.sleep(rng.uniform(0, 0.02))
                assert tool.poll() is None
            finally:
                tool.kill()
        command = ["--resume", the_run()]
    result = json.loads(subprocess.run([*common, *command], stdout=subprocess.PIPE, check=True).stdout)
    assert outcome(result) == expected
    assert len({each["step"] for each in result["resumed"]}) > kills // 5
    return result


@pytest.fixture
def own_home(tmp_path, monkeypatch, micropython64):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython64))
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))


@pytest.mark.long
def test_twenty_kills_while_the_boards_stay_running(own_home):
    with subprocess.Popen([*TOOL, "sim", "2xesp32"], stdout=subprocess.PIPE, text=True) as boards:
        try:
            ports = [f"--port={boards.stdout.readline().strip()}" for _ in range(2)]
            kill_and_resume("fables-mini", ports, kills=20, tokens=3000, context=128)
        finally:
            boards.terminate()


def test_twenty_kills_of_stories260k(full_size, own_home, stories260k):
    kill_and_resume(str(stories260k), ["--sim=8xesp32-s3"], kills=20, tokens=2500, context=64)


def test_kills_that_take_the_boards_along(own_home):
    kill_and_resume("fables-mini", ["--sim=2xesp32"], kills=3, tokens=1000, context=128)
