"""No row, column, sheet or value is dropped or changed without a word, and advice works when followed."""

from pathlib import Path

import numpy as np
import openpyxl
import pytest

from espflock import api
from espflock.errors import UserError
from espflock.models.classifier import fitting
from espflock.models.classifier.model import Classifier

SAMPLES = Path(__file__).parents[1] / "data" / "samples"
CLEAN = (SAMPLES / "clean.csv").read_text()
HEADER, *LINES = CLEAN.splitlines()
RAW = {"window": 20, "label": "folder", "group": "file"}


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "_STEPS", 400)


def pretrain(path, **options):
    result = api.pretrain(path, "m", force=True, **{"group": "subject", "folds": 2} | options)
    return result | {"said": "\n".join(result["notes"])}


def saved(lines, name="t.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def with_column(name, cell):
    return saved([f"{HEADER},{name}", *(f"{line},{cell(n)}" for n, line in enumerate(LINES))])


def recording(size, take=0, count=100, separator=","):
    samples = np.random.default_rng([size, take]).normal(size=(count, 2)) * size
    return [separator.join(f"{value:.3f}" for value in sample) for sample in samples]


def test_one_glitch_is_named_and_harms_nothing():
    result = pretrain(SAMPLES / "one-glitch-9999.csv")
    assert result["rows"] == 300 and min(result["accuracy"], result["integer_accuracy"]) > 0.98
    assert "-9999 in" in result["said"] and "row 9, column `temp`" in result["said"]
    assert np.abs(Classifier.load("m").class_covariances).max() < 2
    assert pretrain(SAMPLES / "clean.csv")["notes"] == []


def test_far_values_that_are_real_are_learned_as_they_are():
    """A lamp is on in a fifth of the rows, whatever their class."""
    result = pretrain(with_column("light", lambda n: 900 + n % 7 if n % 5 == 0 else n * 7 % 3))
    assert result["integer_accuracy"] > 0.97 and "may be glitches: 900 in" in result["said"]


def test_glitches_in_recordings_leave_the_samples_their_resolution():
    for take in range(4):
        for label, size in (("calm", 1), ("busy", 3)):
            lines = [f"{float(line.split(',')[0]) / 100}" for line in recording(size, take, 400)]
            saved(["x", "-9999", *lines], f"d/{label}/{take}.csv")
    result = pretrain("d", **RAW)
    assert result["integer_accuracy"] > 0.95 and "0.csv, row 2, column `x`" in result["said"]


def test_a_constant_with_rounding_noise_is_as_good_in_integers():
    result = pretrain(SAMPLES / "constant-with-rounding.csv")
    assert min(result["accuracy"], result["integer_accuracy"]) > 0.98 and "`vcc_mean`" in result["said"]


def test_a_model_that_integers_would_ruin_is_refused_until_the_advice_is_followed():
    def table(offset):
        cells = (line.split(",") for line in LINES)
        return saved([HEADER, *(f"{who},{label},{offset + float(a)},{b}" for who, label, a, b in cells)])

    with pytest.raises(UserError, match=r"(?s)in float, but on .*`temp` vary. Subtract"):
        pretrain(table(4e9))
    assert not Path("m").exists() and pretrain(table(0))["integer_accuracy"] > 0.98


def test_a_column_without_a_name_is_refused_if_it_holds_measurements():
    with pytest.raises(UserError, match="column 4, after `Climate`, holds numbers and has no name"):
        pretrain(SAMPLES / "merged-header.xlsx")
    with pytest.raises(UserError, match="column 3, after `label`, holds numbers"):
        pretrain(saved([HEADER.replace("temp", ""), *LINES]))
    indexed = saved([f",{HEADER},,spare", *(f"{n * 7 % 300},{line},ok," for n, line in enumerate(LINES))])
    result = pretrain(indexed, folds=0)
    assert result["features"] == ["temp", "hum"]
    assert all(part in result["said"] for part in ("column 1 of t.csv", "column 6 of t.csv", "`spare`"))


def test_commented_rows_are_left_out_and_named():
    result = pretrain(SAMPLES / "commented-rows.csv", folds=0)
    assert (result["rows"], result["labels"]) == (298, ["cold", "hot", "ok"]) and "rows 4, 5" in result[
        "said"
    ]


def test_a_name_may_begin_with_a_hash():
    assert pretrain(saved([HEADER, *(f"#{line}" for line in LINES)]), folds=0)["rows"] == 300
    mixed = CLEAN.replace("s0", "#7").splitlines()
    with pytest.raises(UserError, match="row 2, column `subject`: `#7` may be a name, or begin a comment"):
        pretrain(saved(mixed))
    assert pretrain(saved(line.replace("#", "# ") for line in mixed), folds=0)["rows"] == 225
    assert pretrain(saved(",".join(line.split(",")[::-1]) for line in mixed), folds=0)["rows"] == 300


def test_every_sheet_with_the_table_is_read_and_the_others_are_named():
    result = pretrain(SAMPLES / "sheet-per-person.xlsx", group=None, ignore="subject,note", folds=0)
    assert result["rows"] == 300 and "`s0`, `s1`, `s2`, `s3`" in result["said"]
    book = openpyxl.load_workbook(SAMPLES / "sheet-per-person.xlsx")
    book["s3"].sheet_state = "hidden"
    book.create_sheet("legend").append(["label", "meaning"])
    book.save("t.xlsx")
    result = pretrain("t.xlsx", group="sheet", ignore="subject,note", folds=0)
    assert (result["rows"], result["groups"]) == (225, 3)
    assert "Hidden sheets are left out: t.xlsx, sheet `s3`" in result["said"] and "`legend`" in result["said"]


def test_eval_names_a_sheet_that_lacks_a_column(espflock):
    pretrain(SAMPLES / "clean.csv", folds=0)
    outcome = espflock("eval", "m", SAMPLES / "sheet-typo.xlsx", "--reference")
    assert outcome.code == 2 and "sheet `day2`, row 1: no column is named `hum`" in outcome.err


@pytest.mark.parametrize("command", ["eval", "train"])
def test_eval_and_train_say_what_they_leave_out_or_cut_off(espflock, command):
    pretrain(SAMPLES / "clean.csv", folds=0)
    path = saved([HEADER, "# paused", "s0,cold,-9999,50", *LINES])
    options = ("--mode", "federated", "--rounds", 1) * (command == "train")
    said = espflock(command, "m", path, "--reference", *options).err
    assert "t.csv, row 2.\n" in said and "t.csv, row 3, column `temp`" in said


def test_ditto_marks_swallow_no_rows():
    with pytest.raises(UserError, match="row 3: a double quote opens a cell that takes in the next row"):
        pretrain(with_column("note", lambda n: '"' if n in (1, 2) else "dry"), ignore="note")


def test_a_table_above_the_table_is_not_taken_for_a_title():
    with pytest.raises(UserError, match="row 2: this looks like data"):
        pretrain(saved(["label,temp,hum", *["ok,20,50"] * 5, HEADER, *LINES]))
    assert (
        "t.csv, rows 1, 2"
        in pretrain(saved(["Greenhouse", "offsets,0.1,0.2", HEADER, *LINES]), folds=0)["said"]
    )


def test_a_measurement_with_a_unit_is_not_only_to_be_ignored():
    with pytest.raises(UserError, match=r"(?s)`wind` holds no numbers, but `0 m/s`.*plain numbers"):
        pretrain(with_column("wind", lambda n: f"{n % 5} m/s"))


@pytest.mark.parametrize("pattern", ["{}.3f{}a.csv", "{}_0{}.csv", "{} ({}).csv", "{}{}.csv"])
def test_files_named_by_label_are_refused_until_the_prefix_is_the_label(pattern):
    for take in range(3):
        for label, size in (("sit_down", 1), ("wave", 9)):
            saved(["x,y", *recording(size, take)], "d/" + pattern.format(label, take))
    with pytest.raises(UserError, match="--label prefix"):
        pretrain("d", window=20, label="file", group=None)
    result = pretrain("d", window=20, label="prefix", group="file")
    assert result["labels"] == ["sit_down", "wave"] and result["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("stamp", "is_same"),
    [
        (lambda n: n * 10, False),
        (lambda n: n // 10 * 100, False),  # in bursts
        (lambda n: n // 10 * 200, True),
        (lambda n: n * 20 + n % 3, True),
        (lambda n: n / 50, True),  # in seconds
        (lambda n: (n + n // 3) * 20, True),  # with lost samples
    ],
)
def test_recordings_must_have_one_rate(stamp, is_same):
    for label, size in (("calm", 1), ("busy", 9)):
        for take, clock in enumerate((lambda n: n * 20, stamp)):
            lines = (f"{clock(n)},{line}" for n, line in enumerate(recording(size, take)))
            saved(["timestamp,x,y", *lines], f"d/{label}/{take}.csv")
    if is_same:
        assert pretrain("d", **RAW, ignore="timestamp", folds=0)["rows"] == 36
    else:
        with pytest.raises(UserError, match=r"different sample rates.* 20 from .*0\.csv.*1\.csv"):
            pretrain("d", **RAW, ignore="timestamp")


@pytest.mark.parametrize(
    ("header", "separator", "end"),
    [("x,y", ",", ";"), ("x,y;", ",", "; "), ("x y", "  ", " "), ("Three words here\n# x y", " ", "")],
)
def test_spaces_may_part_values_and_a_semicolon_may_end_a_line(header, separator, end):
    for label, size in (("calm", 1), ("busy", 9)):
        saved(["x,y", *recording(size)], f"plain/{label}/1.txt")
        saved([header, *(line + end for line in recording(size, separator=separator))], f"d/{label}/1.txt")
    assert pretrain("d", **RAW, folds=0)["sha256"] == pretrain("plain", **RAW, folds=0)["sha256"]


@pytest.mark.parametrize("separator", [",   ", " "])
def test_a_first_row_of_numbers_is_no_header(separator):
    with pytest.raises(UserError, match="no row names the columns"):
        pretrain(saved(recording(1, separator=separator)), **RAW)


def test_a_clock_has_the_decimal_mark_of_its_table():
    for label, size in (("calm", 1), ("busy", 9)):
        samples = (line.replace(".", ",") for line in recording(size, separator=";"))
        stamps = (f"{n * 20:,}".replace(",", ".") for n in range(100))
        saved(["t_ms;x;y", *map(";".join, zip(stamps, samples, strict=True))], f"d/{label}/1.csv")
    assert pretrain("d", **RAW, ignore="t_ms", folds=0)["rows"] == 18


@pytest.mark.parametrize(
    ("usual", "others"),
    [("sit down", ("Sit_down", "SITDOWN", "sit-down ", "sit down.", "\uff53it down")), ("A", ("a",))],
)
def test_a_label_or_group_in_another_spelling_is_the_same_and_ends_no_recording(usual, others):
    def table(names):
        lines = [f"{name},{name},{line}" for name, line in zip(names, recording(1), strict=True)]
        return saved(["subject,label,x,y", *lines, *(f"-1,1_1,{line}" for line in recording(9))])

    result = pretrain(table([usual] * 30 + [*others] + [usual] * (70 - len(others))), window=20, folds=0)
    assert (result["labels"], result["groups"], result["rows"]) == (["1_1", usual], 2, 18)
    assert f"`{others[0]}` as `{usual}`" in result["said"]


def test_letters_that_are_common_in_both_cases_stay_apart():
    result = pretrain(saved([CLEAN.replace("cold", "a").replace("hot", "A")]), folds=0)
    assert result["labels"] == ["A", "a", "ok"] and "two names, as in handwriting: `A`, `a`" in result["said"]


def test_files_and_recordings_that_give_no_window_are_named():
    for label, size in (("calm", 1), ("busy", 9)):
        saved(["x,y", *recording(size)], f"d/{label}/long.csv")
    saved(["x,y", *recording(1, count=7)], "d/calm/short.csv")
    saved(["x,y"], "d/calm/empty.csv")
    saved(["{}"], "d/calm/other.json")
    said = pretrain("d", **RAW, folds=0)["said"]
    assert all(part in said for part in ("7 samples", "short.csv, row 2", "empty.csv", "other.json"))


def test_too_many_columns_are_refused_without_naming_their_cells(monkeypatch):
    from espflock.data import grids

    named = []
    monkeypatch.setattr(grids, "name_key", lambda name: named.append(name) or name)
    header = ",".join(f"{'long_name_' * 6}{n}" for n in range(40_000))
    with pytest.raises(UserError, match="over the limit of 2,000 columns"):
        pretrain(saved([f"label,subject,{header}", *[",".join(["1"] * 40_002)] * 10]))
    assert len(named) < 5000
