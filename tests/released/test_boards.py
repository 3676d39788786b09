"""The release's boards, and the PC's records of them."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from serial.tools import list_ports

from espflock import api
from espflock.api import Where
from tests.desk import usb_entry, virtual
from tests.released.release import EXPECTED, flash_of, released_boards, settings_in, with_todays_firmware
from tests.sensors import at_the_prompt

MANIFEST = "/espflock/installed.json"
SETTINGS = "/espflock/settings.json"
CLASSIFIER = EXPECTED["classifier"]


def with_old_firmware(name):
    """A few bytes stand for each compiled module, under its path and with their hash in the manifest."""
    flash = flash_of(name)
    manifest = json.loads(flash[MANIFEST])
    for path in manifest["firmware_files"].keys() - flash.keys():
        flash[path] = b"old"
        manifest["firmware_files"][path] = [hashlib.sha256(b"old").hexdigest()]
    return flash | {MANIFEST: json.dumps(manifest).encode()}


@pytest.fixture
def plug_in(monkeypatch):
    """Gives ports the serial numbers by which the release knew those boards."""

    def plug(**ports):
        serials = {name: f"SERIAL0{number}" for number, name in enumerate(EXPECTED["macs"])}
        entries = [
            usb_entry(os.path.realpath(ports[name]), (0x0403, 0x6001), serials[name]) for name in ports
        ]
        monkeypatch.setattr(list_ports, "comports", lambda: entries)

    return plug


def assert_predicts_as_it_did(board):
    asked = f"[model.rows(), [list(model.predict(sample)) for sample in {CLASSIFIER['probe']}]]"
    rows, predictions = board.evaluate("from flock.sensor import Model\nmodel = Model()", asked)
    assert rows == CLASSIFIER["rows"]
    assert predictions == [[label, pytest.approx(share)] for label, share in CLASSIFIER["predictions"]]


def assert_writes_as_it_did(board):
    asked = "''.join(Model(30).generate('Once upon a time', 12, seed=0))"
    assert board.evaluate("from flock.writer import Model", asked) == EXPECTED["story"]


def assert_is_updated(board, name):
    files, released = board.listing().files, flash_of(name)
    assert [path for path, size in files.items() if path.endswith(".mpy") and size == len(b"old")] == []
    old, new = settings_in(released), json.loads(board.read(SETTINGS))
    old["installed"]["firmware"] = new["installed"]["firmware"]
    assert {key: new[key] for key in old} == old


def test_todays_firmware_runs_the_deployed_models():
    names = ("classifier", "lead", "follower")
    with released_boards({name: with_todays_firmware(name) for name in names}) as boards:
        with at_the_prompt(boards.ports[0]) as board:
            assert_predicts_as_it_did(board)
        with at_the_prompt(boards.ports[1]) as board:
            assert_writes_as_it_did(board)


def test_a_deployed_classifier_is_found_and_pulled_and_keeps_all_through_a_deploy(plug_in):
    [released] = Path("learned").iterdir()
    with released_boards({"classifier": with_old_firmware("classifier")}) as boards:
        plug_in(classifier=boards.ports[0])
        [pulled] = api.pull(output="pulled")["boards"]
        assert pulled["adapter_sha256"] == CLASSIFIER["adapter_sha256"]
        assert Path(pulled["adapter"]).name == released.name

        [deployed] = api.deploy("moves.safetensors")["boards"]
        assert (deployed["status"], deployed["rows"]) == ("deployed", CLASSIFIER["rows"])
        with at_the_prompt(boards.ports[0]) as board:
            assert_predicts_as_it_did(board)
            assert_is_updated(board, "classifier")
            for path, data in flash_of("classifier").items():
                if "/rows" in path or path == "/main.py":
                    assert board.read(path) == data


def test_a_deployed_language_model_is_found_and_pulled_and_keeps_its_adapter_through_a_deploy(plug_in):
    adapter = json.loads(Path("runs/text/run.json").read_text())["adapter_sha256"]
    with released_boards({name: with_old_firmware(name) for name in ("lead", "follower")}) as boards:
        lead, follower = boards.ports
        plug_in(lead=lead, follower=follower)
        assert {board["adapter_sha256"] for board in api.pull()["boards"]} == {adapter, None}

        deployed = api.deploy("fables-mini", where=Where(ports=[lead, follower]))["boards"]
        assert [(each["status"], each["deployed"]["adapter"]) for each in deployed] == [
            ("deployed", adapter)
        ] * 2
        with at_the_prompt(lead) as board:
            assert_writes_as_it_did(board)
            assert_is_updated(board, "lead")


def test_a_board_trains_on_the_stages_and_client_data_that_it_has(plug_in):
    """The host names each file by its hash, so it uploads nothing only if it would write the same bytes."""
    of_text = {"rank": 1, "context": 16, "rate": 0.06, "rounds": 3, "anchor": 2}
    of_rows = {"group": "person", "rounds": 3}
    with released_boards({"serving": with_todays_firmware("serving")}) as boards:
        plug_in(serving=boards.ports[0])
        text = api.federate("fables-mini", "texts", where=Where(ports=boards.ports), **of_text)
        rows = api.federate("moves.safetensors", "moves.csv", where=Where(), **of_rows)
    assert [board["uploaded"] for run in (text, rows) for board in run["boards"]] == [0, 0]
    on_the_pc = api.federate("fables-mini", "texts", where=Where(reference=True), **of_text)
    assert text["adapter_sha256"] == on_the_pc["adapter_sha256"]
    on_the_pc = api.federate("moves.safetensors", "moves.csv", where=Where(reference=True), **of_rows)
    assert rows["adapter_sha256"] == on_the_pc["adapter_sha256"]


def test_a_new_board_joins_the_releases_cluster():
    with virtual("esp32-c3", seed=1) as boards:
        api.flash(boards.ports, yes=True)
        with at_the_prompt(boards.ports[0]) as board:
            new = json.loads(board.read(SETTINGS))
    old = settings_in(flash_of("classifier"))  # the last that joined
    assert (new["key"], new["channel"], new["turn"]) == (old["key"], old["channel"], old["turn"] + 1)
    assert new["installed"]["network"] == old["installed"]["network"]


def test_the_owners_program_returns_from_the_releases_copy():
    with released_boards({"serving": with_old_firmware("serving")}) as boards:
        assert api.flash(boards.ports, restore=True, yes=True)["boards"][0]["status"] == "restored"
        with at_the_prompt(boards.ports[0]) as board:
            assert board.listing().files.keys() == {"/boot.py", "/main.py"}
            assert board.read("/main.py") == b"print('my clock')\n"
