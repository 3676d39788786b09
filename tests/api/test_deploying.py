"""`deploy` and `pull`, and the other commands that meet a deployed board."""

import contextlib
import io
import json
from pathlib import Path

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.devices.flashing.ownership import DEPLOYED
from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import port_named
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import quantise_classifier
from espflock.sim.cluster import VirtualCluster
from tests.rig import Script, boards_with
from tests.sensors import at_the_prompt, deployed_files, predictions, random_classifier, random_rows, tuned_on

LOAD = "from flock.sensor import Model\nmodel = Model()\n"
SOURCE = random_classifier((5, 8, 3))


def run(*arguments):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out:
        code = main([*map(str, arguments), "--json"])
    out.seek(0)
    return code, json.load(out)["boards"][0]


def test_deploying_to_an_owners_board_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {"/main.py": b"print('mine')\n", "/boot.py": b"pins = 3\n", "/lib/driver.py": b"x = 1\n"}
    other = random_classifier((2, 2), seed=1)
    SOURCE.save("first")
    other.save("second")
    random_classifier((300, 300, 2)).save("large")
    labels = [0, 2, 2]
    values = random_rows(SOURCE, labels)
    tuned, probe = tuned_on(SOURCE, values, labels), SOURCE.mean.tolist()
    with VirtualCluster(parse_boards("esp32-c3"), [own], extra_heap=20_000) as boards:
        [port] = boards.ports

        def look(code=""):
            with at_the_prompt(port) as board:
                assert {path: board.read(path) for path in own} == own
                label, share = board.evaluate(LOAD + code, f"model.predict({probe})")
                return label, pytest.approx(share, 1e-9)

        code, board = run("deploy", "large", "--port", port)
        assert code == 2 and "large needs" in board["error"] and "an esp32-c3 has" in board["error"]
        code, board = run("deploy", "first", "--port", port)
        assert (code, board["status"], board["own_main"], board["adapter"]) == (0, "deployed", True, None)
        assert (known_ports(), known_ports(deployed=True)) == ([], [port])
        look(
            "".join(
                f"model.learn({row}, 'class {n}')\n" for row, n in zip(values.tolist(), labels, strict=True)
            )
        )

        # It has not tuned yet, and another model takes its place.
        code, board = run("deploy", "second")
        saved = Adapter.load(board["adapter"], quantise_classifier(SOURCE))
        assert saved.sha256 == tuned.sha256 == board["adapter_sha256"]
        assert board["rows"] == {"class 0": 0, "class 1": 0}

        given = tuned_on(SOURCE, values[:1], [1], Adapter.fresh(saved.model, 2, 5))
        given.save("given")
        code, board = run("deploy", "first", "--adapter", "given")
        assert board["rows"] == {"class 0": 1, "class 1": 0, "class 2": 2}
        assert predictions(SOURCE, given, [probe]) == [look()]
        look(f"model.learn({probe}, 'class 1')")
        code, board = run("pull")
        assert board["adapter_sha256"] == tuned_on(SOURCE, [*values, probe], [*labels, 1], given).sha256
        assert predictions(SOURCE, None, [probe]) == [look("model.reset()")]
    assert len(list((tmp_path / "learned").iterdir())) == 2


def test_no_other_command_takes_a_deployed_board_unasked():
    changes = {1: lambda files: files | deployed_files(SOURCE)}
    with boards_with("esp32-s3,esp32", changes) as boards:
        serving, deployed = boards.ports
        update_known(add=[port_named(serving)])
        update_known(add=[port_named(deployed)], deployed=True)
        observer = Script()
        found = api.discover(Where())["boards"]
        assert [board["deployed"] for board in found] == [
            None,
            {"model": SOURCE.sha256, "kind": "classifier", "name": "random", "adapter": None, "boards": []}
            | {"rank": 4, "rows": [0, 0, 0]},
        ]
        result = api.generate("fables-mini", where=Where(), tokens=2, observer=observer)
        assert len(result["tokens"]) and "it runs a deployed model" in " ".join(observer.notes)
        assert api.doctor()["ok"]
        assert [board["port"] for board in api.flash(yes=True)["boards"]] == [serving]
        assert boards.statistics()[1].console_bytes_in == 0
        assert boards.statistics()[1].resets == ()

        with pytest.raises(UserError, match="It runs a deployed model, which would go"):
            api.flash([deployed])
        assert api.flash([deployed], yes=True)["boards"][0]["status"] in ("ready", "failed")
        assert known_ports(deployed=True) == []
        with at_the_prompt(deployed) as board:
            assert DEPLOYED not in board.listing().files


def test_a_model_that_is_wrong_in_integers_is_not_deployed():
    saved = Path(__file__).parents[1] / "data" / "samples" / "constant-with-rounding.safetensors"
    with pytest.raises(UserError, match=r"on only 33% of rows .* `espflock pretrain` again"):
        api.deploy(saved, where=Where("esp32"))
