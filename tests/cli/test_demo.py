"""The demos on a PC that cannot run virtual boards."""

import platform

import pytest


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")


@pytest.mark.parametrize("demo", [("--model=fables-mini", "--tokens=64"), ("sensors", "--rounds=1")])
def test_the_reference_stands_in_and_the_user_is_told(espflock, demo):
    outcome = espflock("demo", *demo, "--json")
    assert outcome.json["source"] == "reference"
    said = " ".join(outcome.err.split())
    assert "Windows lacks" in said and "runs on the reference" in said and "add --reference" not in said


@pytest.mark.parametrize("option", ["--sim=6xesp32-s3", "--paced", "--faults=loss=0.1", "--link=uart"])
def test_whoever_asks_for_virtual_boards_gets_no_substitute(espflock, option):
    outcome = espflock("demo", option)
    assert outcome.code == 2 and "Windows lacks" in outcome.err
