"""Answers that a gadget can act on: tried on the PC, and given by deployed boards."""

import json
import threading
from pathlib import Path

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from tests.cli.test_sim import EXAMPLES, mpremote, shows, sim
from tests.rig import boards_with, main_py

TAUGHT = {
    "turn on the light": "light kitchen on",
    "it is too dark": "light kitchen on",
    "stop the fan": "fan kitchen off",
    "i am cold": "fan kitchen off",
    "who is there": "none",
}
UNRELATED = ["how many miles to paris", "The king had three sons.", "", "🦊"]


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    for name, pairs in {"train": TAUGHT.items(), "val": [("stop the fan now", "fan kitchen off")]}.items():
        lines = (json.dumps({"question": question, "answer": answer}) for question, answer in pairs)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    options = {"rank": 8, "batch": 5, "rate": 0.02, "tokens": 3000, "val_every": 3000, "runs": folder}
    where, val = Where(reference=True), folder / "val.jsonl"
    return api.train("fables-mini", folder / "train.jsonl", val=val, where=where, **options)["adapter"]


def answers(adapter, questions, **options):
    return [
        [each["answer"], each["confidence"]] for each in api.answer(adapter, questions, **options)["answers"]
    ]


def test_taught_requests_are_answered_and_others_are_unsure(espflock, adapter):
    Path("asked.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(TAUGHT)).encode())
    result = espflock("answer", adapter, *UNRELATED, "and " * 200, "--file", "asked.txt", "--json").json
    assert [each["answer"] for each in result["answers"]] == [None] * 5 + list(TAUGHT.values())
    assert min(each["confidence"] for each in result["answers"][5:]) > 0.5
    shown = espflock("answer", adapter, "i am cold", "sing \x1b[2J").out
    assert "fan kitchen off" in shown and "(unsure)" in shown and "1 of 2 unsure" in shown
    assert "\x1b" not in shown


def test_a_restriction_holds_and_forcing_an_answer_costs_its_confidence(adapter):
    asked, choices = ["stop the fan", "turn on the light", *UNRELATED], ["fan kitchen off", "fan"]
    forced = answers(adapter, asked, choices=choices, threshold=0)
    assert {text for text, _ in forced} <= set(choices) and forced[1][1] < 0.05
    assert forced[0] == answers(adapter, asked[0])[0]
    assert [text for text, _ in answers(adapter, asked, choices=choices)] == [choices[0]] + [None] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no question"),
        (("x", "--threshold", "50"), "from 0 to 1"),
        (("x", "--choice", " "), "none is empty"),
        (("x", "--choice", "a", "--trained-words"), "already restricts"),
        (("--file", "missing"), "Cannot read"),
    ],
)
def test_bad_options_are_refused(espflock, adapter, arguments, message):
    assert message in espflock("answer", adapter, *arguments).err


def test_a_model_that_has_learned_no_pairs_is_refused(espflock):
    assert "has taught pairs" in espflock("answer", "fables-mini", "x").err


ASKING = """
    from flock.writer import Model
    import json
    model = Model()
    for line in open("/asked"):
        question, options = json.loads(line)
        try:
            print("=", json.dumps(model.answer(question, **options)))
        except ValueError as error:
            print("=", json.dumps(str(error)))
"""
BABBLE = "Once upon a time there were three little pigs, and 12 of"  # draws words that no answer had
ASKED = [
    *(
        (question, {})
        for question in ("turn on the light", "who is there", "it is so dark", "", "and " * 200)
    ),
    ("stop the fan", {"choices": ["fan kitchen on", " fan kitchen off ", "fan"]}),
    ("stop the fan", {"choices": ["light kitchen on"]}),
    ("stop the fan", {"choices": ["né à 🦊", "no"], "threshold": 0}),
    ("i am cold", {"trained_words": True, "threshold": 1}),
    (BABBLE, {"threshold": 0}),
    (BABBLE, {"trained_words": True, "threshold": 0}),
]
REFUSED = [{"choices": "on"}, {"choices": []}, {"choices": [1]}, {"threshold": 50}]


@pytest.mark.long
def test_deployed_boards_answer_as_the_pc_does_through_a_restart(
    adapter, micropython32, monkeypatch, tmp_path
):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    asked = ASKED + [("x", options) for options in REFUSED]
    lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in asked).encode()
    with boards_with("2xesp32", {0: lambda files: main_py(ASKING)(files) | {"/asked": lines}}) as boards:
        where = Where(ports=boards.ports)
        deployed = api.deploy(adapter, where=where, output=tmp_path)
        pulled = api.pull(where=where, output=tmp_path)["boards"][0]["adapter"]
        with serial.Serial(boards.ports[0], timeout=100) as port:
            boards.reset(0)
            port.read_until(b"entry 0x")
            printed = port.read_until(b"]\r\n")
            threading.Thread(target=boards.reset, args=(1, "power")).start()
            printed += port.read_until(b">>> ")
    got = [json.loads(line[2:]) for line in printed.decode().splitlines() if line.startswith("= ")]
    assert len(deployed["boards"]) == 2 and len(got) == len(asked), printed
    context = deployed["plan"]["workload"]["context"]
    for (question, options), own in zip(ASKED, got, strict=False):
        assert own == pytest.approx(answers(adapter, question, context=context, **options)[0], abs=1e-6)
    assert all("choice" in error or "threshold" in error for error in got[len(ASKED) :])
    free, restricted = (set(text.split()) for text, _ in got[len(ASKED) - 2 : len(ASKED)])
    assert restricted <= set(" ".join(TAUGHT.values()).split()) and not free <= restricted
    model = open_language_model("fables-mini")
    assert Adapter.load(pulled, model).lexicon == Adapter.load(adapter, model).lexicon


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_example_switches_a_pin_by_a_typed_sentence(espflock, adapter):
    with sim("2xesp32") as running:
        assert (
            "model.answer(" in espflock("deploy", adapter, *(f"--port={port}" for port in running.ports)).out
        )
        mpremote(running.ports[0], "cp", EXAMPLES / "switch" / "main.py", ":")
        with serial.Serial(running.ports[0], timeout=60) as console:
            running.type("0 reset")
            for sentence, reply in {
                "How many miles to Paris?": "Unsure",
                "who is there": "Unsure",  # its answer is none of the choices
                "It is too dark.": "light kitchen on (confidence",
            }.items():
                shows(console, "Say: ")
                console.write(sentence.encode() + b"\r")
                assert reply in shows(console, "(confidence")
        running.says("Board 0: pin 13 is 1")
