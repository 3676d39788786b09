import json
import sys

import pytest

from espflock import api
from espflock.bench.workloads import Work
from espflock.cli import main
from espflock.cluster.where import Where
from espflock.models.language import open_language_model

ARGUMENTS = ["bench", "scaling", "fables-mini", "--tokens", "16", "--context", "8"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, micropython64):
    monkeypatch.chdir(tmp_path)


def test_rows_hold_exactly_the_boards_asked_for_and_the_record_keeps_them(capsys):
    assert main([*ARGUMENTS, "--counts", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    rows = {(row["workload"], row["boards"]): row for row in result["rows"]}
    assert list(rows) == [(work, count) for work in ("train", "generate", "streams") for count in (1, 2)]
    for (work, count), row in rows.items():
        assert row["source"] == row["baseline_source"] == "virtual-paced"
        assert row["measured"] == pytest.approx(row["tokens_per_s"] / rows[work, 1]["tokens_per_s"])
        assert count > 1 or row["measured"] == row["estimated"] == 1
    assert rows["generate", 2]["measured"] < 1  # so a plan would have left the second board out
    with open(result["plot"], "rb") as plot:
        assert plot.read(4) == b"\x89PNG"
    assert api.runs()["runs"][0]["rows"] == result["rows"]
    assert main(["runs"]) == 0 and "bench scaling" in capsys.readouterr().out


def test_one_paced_board_takes_the_estimated_time_and_needs_no_matplotlib(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "scaling", "fables-mini", "--counts", "1", "--tokens", "512", "--json"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert result["plot"] is None and "espflock[plots]" in printed.err
    for row in result["rows"]:  # paced time does not depend on the PC
        assert row["tokens_per_s"] == pytest.approx(row["estimated_tokens_per_s"], rel=0.15)


def test_one_board_that_guesses_is_set_against_one_that_does_not(capsys):
    assert main(["bench", "scaling", "fables", "--counts", "1", "--mode", "auto", "--prompts", "4"]) == 0
    assert "Not counting the prompts' own tokens, with 1 board" in capsys.readouterr().out
    (row,) = api.runs()["runs"][0]["rows"]
    assert row["mode"] == "speculative" and row["new_tokens_per_s"] < row["tokens_per_s"]
    assert 1 < row["measured"] == row["tokens_per_s"] / row["modes"]["pipeline"]["tokens_per_s"]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--counts", "1,two"], "commas"),
        (["--counts", "0"], "--counts"),
        (["--counts", "30"], "--counts"),
        (["--profile", "esp8266"], "no board profile"),
        (["--baud", "115200"], "--link uart"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(extra, words, capsys):
    assert main([*ARGUMENTS, *extra]) == 2
    assert words in capsys.readouterr().err and not api.runs()["runs"]


@pytest.mark.parametrize(
    "command", [["generate", "fables-mini", "--reference"], ["monitor", "--sim", "esp32"]]
)
def test_paced_is_refused_where_it_would_mean_nothing(command, capsys):
    assert main([*command, "--paced"]) == 2
    assert "--paced" in capsys.readouterr().err


def paced_training(model, where):
    return Work(open_language_model(model), 64, 192, 3, 1, 0).train(where)[0]


def test_the_estimate_counts_a_tied_heads_reading_of_the_table_on_flash():
    row = paced_training("fables-mini", Where("esp32", paced=True))
    assert row["tokens_per_s"] == pytest.approx(row["estimated_tokens_per_s"], rel=0.1)


def test_a_slow_radio_gets_no_more_chunks_than_it_can_acknowledge_in_time():
    row = paced_training("fables", Where("6xesp32-s3-psram", paced=True, radio_rate="1M"))
    assert row["resends"] < 100
    assert row["tokens_per_s"] == pytest.approx(row["estimated_tokens_per_s"], rel=0.15)
