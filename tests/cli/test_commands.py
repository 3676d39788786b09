import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from espflock.cli.output import printable
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT


def test_the_text_demo_learns_and_leaves_a_record(espflock):
    result = espflock("demo", "text", "--tokens", 512, "--json").json
    assert result["loss_after"] < result["loss_before"] - 0.5
    assert result["text_after"] != result["text_before"]
    assert (result["source"], result["recoveries"]) == ("virtual", 0)
    assert Path(result["adapter"]).is_file()

    (record,) = espflock("runs", "--json").json["runs"]
    assert (record["run"], record["status"]) == (result["run"], "finished")
    assert record["settings"]["tokens"] == 512
    assert record["plan"]["estimate"]["source"] == "estimate"
    assert len(record["boards"]) == len(record["plan"]["shards"]) == 6
    assert all(board["tokens"] > 512 and board["busy_ms"] > 0 for board in record["boards"])
    steps = [json.loads(line) for line in Path(result["run"], "steps.jsonl").read_text().splitlines()]
    assert steps[-1]["tokens"] == 512 and steps[0]["loss"] > steps[-1]["smoothed_loss"]


def test_the_command_that_train_suggests_works(espflock):
    trained = espflock("train", "fables-mini", SHIP_LOG, "--tokens", 256, "--reference")
    assert "Before: " in trained.out and "\x1b" not in trained.out + trained.err
    suggested = shlex.split(trained.out.splitlines()[-1].removeprefix("Try it: espflock "))
    tuned = espflock(*suggested)
    assert tuned.code == 0
    assert tuned.out != espflock("generate", "fables-mini", "--reference").out
    assert "finished" in espflock("runs").out


def test_streamed_text_is_the_text(espflock):
    command = ("generate", "fables-mini", "Once é", "--tokens", 12, "--reference")
    result = espflock(*command, "--json").json
    assert espflock(*command).out == result["text"] + "\n"
    assert result["text"].startswith("Once é")
    assert result["prompt_tokens"][0] == 1 and len(result["tokens"]) == 12


def test_eval_on_boards_is_the_references(espflock):
    command = ("eval", "fables-mini", SHIP_LOG_HELD_OUT, "--json")
    on_boards, reference = espflock(*command, "--sim", "3xesp32").json, espflock(*command, "--reference").json
    assert on_boards == reference | {"source": "virtual"}
    assert on_boards["loss"] == pytest.approx(on_boards["float_loss"], abs=0.02)
    assert 0.9 < on_boards["top1_agreement"] < 1


def test_plan_needs_no_boards(espflock):
    plan = espflock("plan", "fables", "--boards", "6xesp32-s3,1xesp32-c3", "--json").json
    assert sum(len(shard["stages"]) for shard in plan["shards"]) == 12
    assert all(shard["bytes"] <= shard["capacity"] for shard in plan["shards"])
    assert plan["left_out"] == [6]
    assert "Board 6 is left out" in espflock("plan", "fables", "--boards", "6xesp32-s3,1xesp32-c3").out


def test_sim_keeps_boards_for_other_commands(espflock):
    command = [sys.executable, "-m", "espflock", "sim", "esp32-s3,esp32-c6"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sim:
        try:
            ports = [sim.stdout.readline().strip() for _ in range(2)]
            found = espflock("discover", "--port", ports[0], "--json").json
            assert {(board["chip"], board["relayed"]) for board in found["boards"]} == {
                ("ESP32-S3", False),
                ("ESP32-C6", True),
            }
            assert found["source"] == "virtual"
        finally:
            sim.send_signal(signal.SIGINT)
    assert sim.returncode == 0


def test_help_imports_nothing_heavy():
    script = "import sys; from espflock.cli import main; main(['--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "demo" in modules and not {"numpy", "rich", "serial"} & set(modules)


def test_control_characters_stay_text(espflock):
    assert printable("a\x1b[2J\r\x9b\udc80\tb\n") == "a\\x1b[2J\\r\\x9b\\udc80\tb\n"
    outcome = espflock("generate", "fables-mini", "[red]\x1b]0;x\x07", "--tokens", 1, "--reference")
    assert outcome.out.startswith("[red]\\x1b]0;x\\x07")
    assert "\x1b" not in espflock("generate", "no\x1b[2Jmodel", "--reference").err
