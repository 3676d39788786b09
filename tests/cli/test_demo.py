"""The demos on a PC that cannot run virtual boards."""

import io
import platform
import shlex

import pytest


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")


@pytest.mark.long
def test_the_demo_learns_commands_and_ends_with_the_way_to_type_ones_own(espflock, monkeypatch):
    printed = espflock("demo").out
    (record,) = espflock("runs", "--json").json["runs"]
    assert record["exact_match_before"] < 0.5 and record["exact_match_after"] >= 0.95
    assert record["tokens_with_prompts"] < 60_000  # which six virtual boards train on within three minutes
    assert "Before: " in printed and "After:  light kitchen on  (right)" in printed

    monkeypatch.setattr("sys.stdin", io.StringIO("it is too dark in the kitchen\n\nwhat is the weather\n"))
    suggested = shlex.split(printed.splitlines()[-1].removeprefix("Type your own: espflock "))
    assert espflock(*suggested).out.splitlines() == ["light kitchen on", "none"]


@pytest.mark.parametrize("demo", [("text", "--model=fables-mini", "--tokens=64"), ("sensors", "--rounds=1")])
def test_the_reference_stands_in_and_the_user_is_told(espflock, demo):
    outcome = espflock("demo", *demo, "--json")
    assert outcome.json["source"] == "reference"
    said = " ".join(outcome.err.split())
    assert "Windows lacks" in said and "runs on the reference" in said and "add --reference" not in said


@pytest.mark.parametrize("option", ["--sim=6xesp32-s3", "--paced", "--faults=loss=0.1", "--link=uart"])
def test_whoever_asks_for_virtual_boards_gets_no_substitute(espflock, option):
    outcome = espflock("demo", option)
    assert outcome.code == 2 and "Windows lacks" in outcome.err
