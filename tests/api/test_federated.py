"""Rounds and local tuning, on boards and in the reference."""

import json
from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.demo import SHIP_LOG
from espflock.errors import RunError, UserError
from espflock.sim.hardware import mac_address
from espflock.training.sensors_demo import prepare_watch_exercises
from tests.rig import Script

REFERENCE = Where(reference=True)


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    """Eight groups of 70 rows, and a few held-out rows of each."""
    folder = tmp_path_factory.mktemp("watch")
    files = prepare_watch_exercises(folder, ("1", "2"), 0)
    (folder / "few.csv").write_text("\n".join(files["val"].read_text().splitlines()[::25]))
    return {"model": files["model"], "data": files["data"], "val": folder / "few.csv", "runs": folder}


def federate(watch, where=REFERENCE, **options):
    return api.federate(**watch | {"group": "subject", "rounds": 3, "anchor": 3} | options, where=where)


def rounds(run):
    return [json.loads(line) for line in Path(run["run"], "rounds.jsonl").read_text().splitlines()]


def outcome(run):
    return run["adapter_sha256"], run["loss_after"], [(each["loss"], each["drift"]) for each in rounds(run)]


def test_eight_clients_gain_12_points(watch):
    run = api.federate(**watch | {"val": watch["runs"] / "held-out.csv"}, group="subject", where=REFERENCE)
    assert run["accuracy_after"] > run["accuracy_before"] + 0.12


def test_unequal_boards_take_turns_and_give_the_references_bits(watch, micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    spec = "2xesp32-c3,esp32-s3"
    with api.virtual_boards(spec) as boards:
        where = Where(ports=boards.ports)
        run = federate(watch, where, fraction=0.75)
        alone = federate(watch, where, mode="local", rounds=None, anchor=None, epochs=2)
        scored = api.evaluate(watch["model"], watch["val"], where=where, adapter=run["adapter"])
    assert outcome(run) == outcome(federate(watch, boards=spec, fraction=0.75))
    first = rounds(run)[0]
    by_board = {first["boards"][name]: count for name, count in first["batches"].items()}
    assert (
        len(first["batches"]) == 6 and by_board[boards.macs[2].hex(":")] > by_board[boards.macs[0].hex(":")]
    )
    assert set(run["roles"].values()) == {boards.macs[2].hex(":")}
    expected = federate(watch, mode="local", rounds=None, anchor=None, epochs=2)
    assert alone["adapter_sha256"] == expected["adapter_sha256"]
    assert scored["accuracy"] == run["accuracy_after"] > run["accuracy_before"]
    assert scored["top1_agreement"] > 0.97 and scored["loss"] == pytest.approx(scored["float_loss"], abs=0.01)


def test_a_language_model_gives_the_references_bits_on_wires(tmp_path):
    options = {"rounds": 2, "anchor": 1, "clients": 3, "batch": 2, "context": 16, "runs": tmp_path}
    on_boards, reference = (
        api.federate("fables-mini", SHIP_LOG, where=where, **options)
        for where in (Where("2xesp32-s3", link="uart"), REFERENCE)
    )
    assert outcome(on_boards) == outcome(reference) and on_boards["loss_after"] < on_boards["loss_before"]


def test_killing_the_holder_of_the_roles_loses_no_checkpoint_and_replays(watch):
    holder = mac_address(1, 0).hex(":")
    roles = {"checkpoint_board": "1", "evaluation_board": holder, "val_every": 1, "cadence": "measured"}
    run = federate(watch, Where("3xesp32-c3", faults="kill=1@300"), **roles)
    first, second, third = rounds(run)
    assert first["roles"]["checkpoint"] == holder and second["lost"] == [holder]
    assert holder not in third["roles"].values() and len(third["batches"]) == 8
    assert sorted(path.stem for path in Path(run["run"], "checkpoints").iterdir()) == ["1", "2", "3"]
    assert outcome(api.replay(run["run"], where=REFERENCE)) == outcome(run)
    assert outcome(api.replay(run["run"], where=Where("2xesp32-c3"))) == outcome(run)


def test_a_replay_that_departs_from_its_run_says_so(watch):
    run = federate(watch, REFERENCE)
    lines = [line | {"loss": line["loss"] + (line["round"] == 2)} for line in rounds(run)]
    Path(run["run"], "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(RunError, match="Round 2 gives another loss"):
        api.replay(run["run"], where=REFERENCE)


def test_c3s_keep_their_radio_through_rounds_on_32_bits(watch, micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    assert federate(watch, Where("8xesp32-c3"), rounds=2)["recoveries"] == 0


def test_a_late_board_does_not_stall_a_round(watch):
    observer, where = Script(), Where("3xesp32-c3", paced=True, faults="slow=2x10")
    run = federate(watch, where, group=None, clients=3, rounds=2, anchor=24, observer=observer)
    first, second = rounds(run)
    assert first["late"] == [mac_address(2, 0).hex(":")] and first["batches"]["3"] < 24
    assert second["batches"]["3"] < second["batches"]["1"] / 2 and "was late" in " ".join(observer.notes)


def test_an_interrupted_run_resumes_to_the_same_adapter(watch, tmp_path):
    def stop(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federate(watch, runs=tmp_path, on_round=stop)
    assert outcome(api.resume(next(tmp_path.iterdir()))) == outcome(federate(watch))


def test_every_option_changes_the_adapter(watch):
    changes = [
        {},
        {"seed": 1},
        {"fraction": 0.5},
        {"anchor": 2},
        {"max_anchor": 3},
        {"rate": 0.005},
        {"rank": 2},
    ]
    changes += [{"meta_controller": False}, {"boards": "esp32-s3,esp32-c3"}]
    assert len({str(outcome(federate(watch, **each))) for each in changes}) == len(changes)


def test_an_aggregation_rule_gets_floats_names_and_rows(watch, tmp_path):
    (tmp_path / "rules.py").write_text(
        "def mean(updates):\n"
        "    assert [(each.client, each.rows) for each in updates] == [(str(n), 70) for n in range(3, 11)]\n"
        "    return {name: sum(each.change[name] for each in updates) / 8 for name in updates[0].change}\n"
        "def nothing(updates):\n"
        "    return {name: 0 * values for name, values in updates[0].change.items()}\n"
        "def wrong(updates):\n"
        "    return 1 / 0\n"
    )
    plain, mean, nothing = (
        federate(watch, aggregate=name and f"{tmp_path / 'rules.py'}:{name}")
        for name in (None, "mean", "nothing")
    )
    assert np.isclose(mean["loss_after"], plain["loss_after"], atol=0.01) and nothing["best_step"] == 0
    with pytest.raises(RunError, match="line 7: ZeroDivisionError"):
        federate(watch, aggregate=f"{tmp_path / 'rules.py'}:wrong")
    with pytest.raises(UserError, match="no function `absent`"):
        federate(watch, aggregate=f"{tmp_path / 'rules.py'}:absent")


def test_held_out_rows_need_no_group_column(watch, tmp_path):
    header, *lines = (line.split(",") for line in watch["val"].read_text().splitlines())
    at = header.index("subject")
    (tmp_path / "val.csv").write_text(
        "\n".join(",".join(row[:at] + row[at + 1 :]) for row in [header, *lines])
    )
    assert federate(watch, val=tmp_path / "val.csv")["loss_before"] == federate(watch)["loss_before"]


def test_the_sensors_demo_and_its_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "sensors", "--reference", "--rounds=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["local"]["accuracy_after"] > result["accuracy_before"] + 0.05
    assert Path(result["report"]).is_file() and len(result["clients"]) == 8
