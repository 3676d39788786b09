import csv
import json
from pathlib import Path

import pytest

from espflock import api
from espflock.cli import main
from tests.runs.test_page import Page

NAMES = ("01", "=cmd|<b>é")
RECORD = {
    "version": 1,
    "status": "finished",
    "settings": {"model": "m", "data": "t.csv", "mode": "federated"},
    "source": "virtual",
    "unit": "rows",
    "accuracy_before": 0.5,
    "accuracy_after": 0.75,
    "best_step": 2,
    "tokens_trained": 160,
    "tokens_per_s": 40.0,
    "clients": [
        {"name": NAMES[0], "board": "aa", "rows": 70, "accuracy_before": 0.4, "accuracy_after": 0.9},
        {"name": NAMES[1], "board": "bb", "rows": 50, "accuracy_before": 0.6, "accuracy_after": 0.55},
    ],
}
ROUND = {"seconds": 2.0, "batches": {NAMES[0]: 3, NAMES[1]: 2}, "boards": {NAMES[0]: "aa", NAMES[1]: "bb"}}
ROUNDS = [
    ROUND | {"round": 1, "loss": 1.5, "accuracy": None, "by_client": {}},
    ROUND | {"round": 2, "loss": 1.0, "accuracy": 0.75, "by_client": {NAMES[0]: 0.9, NAMES[1]: 0.55}},
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("runs/a")).mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(RECORD))
    (folder / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in ROUNDS) + '{"rou')
    return folder


def test_the_page_and_the_list_show_accuracy_by_round_and_by_board(run, capsys):
    page = Page(run)
    for shown in (
        "Accuracy after | 75.0% | +25.0\xa0points",
        "All: 50.000 at 0 | All: 75.000 at 2",
        "01 | aa | 70 | 6 | 40.0% | 90.0% | +50.0\xa0points",
        "=cmd|<b>é | bb | 50 | 4 | 60.0% | 55.0% | -5.0\xa0points",
        "40.0 | rows/s",
    ):
        assert shown in page.text
    assert "token" not in page.text.lower()
    assert main(["runs"]) == main(["runs", "a"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "federated t.csv 160 rows 50.0% to 75.0% 40 virtual" in shown and "Rows trained 160" in shown


@pytest.mark.parametrize("key", sorted(RECORD.keys() - {"version", "settings"}))
def test_any_key_may_be_missing(run, key):
    (run / "run.json").write_text(json.dumps({name: RECORD[name] for name in RECORD.keys() - {key}}))
    assert "None" not in Page(run).text + Path(api.report(run, csv=True)["csv"]).read_text("utf-8")


def test_one_round_is_singular(run):
    (run / "rounds.jsonl").write_text(json.dumps(ROUNDS[0]) + "\n")
    assert "Clients | 2 | in 1 round |" in Page(run).text


@pytest.mark.parametrize("arguments", [("a", "--csv"), ("--csv", "a"), ("a", "--csv", "runs/a/rounds.csv")])
def test_the_rows_are_safe_in_a_spreadsheet(run, arguments):
    assert main(["report", *arguments]) == main(["report", *arguments]) == 0
    with (run / "rounds.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [list(row.values())[:5] for row in csv.DictReader(file)]
    assert rows[:2] == [["0", "", "", "", "0.5"], ["0", "01", "aa", "", "0.4"]] and len(rows) == 9
    assert rows[6:] == [
        ["2", "", "", "5", "0.75"],
        ["2", "01", "aa", "3", "0.9"],
        ["2", "'=cmd|<b>é", "bb", "2", "0.55"],
    ]


def test_the_rows_never_replace_a_table_of_the_user(run, capsys):
    Path("t.csv").write_text("round,label\n")
    assert main(["report", "a", "--csv", "t.csv"]) == 2 and "left alone" in capsys.readouterr().err
    assert Path("t.csv").read_text() == "round,label\n"
