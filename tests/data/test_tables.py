import gzip
import itertools

import numpy as np
import pytest

from espflock.data import sheet, workbooks
from espflock.data.rows import Rows, folds
from espflock.data.survey import survey
from espflock.data.tables import read_samples, rows_of
from espflock.errors import UserError
from espflock.models.classifier.windowing import Windowing

LABELS = ("01", "1.0", "1", "NA", "=cmd", "<b>", "Walk")
HEADER = "who,label,a_x,b\n"
CELLS = [[f"s{12 - n}", label, f"{n + 0.25}", f"{-1200.5 * n}"] for n, label in enumerate(LABELS)]
CLEAN = HEADER + "".join(",".join(row) + "\n" for row in CELLS)
WINDOW = Windowing(("x",), 4, 2, (0,), (0,))


def read(path, window=None, label_column="label", group_column="who"):
    columns = window.channels if window else ("a_x", "b")
    return rows_of(read_samples(path, columns, label_column, group_column, LABELS), window)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="t.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


def workbook(path, *sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    for rows in sheets:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def test_the_clean_table_keeps_labels_as_text_and_sorts_groups_naturally(saved):
    rows = read(saved(CLEAN))
    assert rows.labels.tolist() == list(range(7))
    assert rows.values.tolist() == [[n + 0.25, -1200.5 * n] for n in range(7)]
    assert list(rows.by_group()) == [f"s{n}" for n in range(6, 13)]
    assert survey(saved(CLEAN), "label", "who", (), ()).labels == (
        "01",
        "1",
        "1.0",
        "<b>",
        "=cmd",
        "NA",
        "Walk",
    )


@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace(",", ";")
        + "".join(f"{w};{n};{f'{a};{b}'.replace('.', ',')}\n" for w, n, a, b in CELLS),
        HEADER
        + "".join(f'{w},{n},"{a.replace(".", ",")}","{b.replace(".", ",")}"\n' for w, n, a, b in CELLS),
        HEADER + "".join(f'{w},{n},{a},"{float(b):,.2f}"\n' for w, n, a, b in CELLS),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a",
        'sep=,\nTrial 3, by label; "draft\nlabel,,,\n\n' + CLEAN,
        CLEAN.replace("\n", ",\n\n,,,,\n"),
        CLEAN.replace(HEADER, "# WHO, Label ,A X,B\n").replace("Walk", " WALK ").replace("-", "\u2212"),
        "b,note,a_x,label,who\n" + "".join(f'{b},"two\nlines",{a},{n},{w}\n' for w, n, a, b in CELLS),
        CLEAN.replace("s9,", "# paused\n" + HEADER + "s9,"),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_rows(saved, text):
    assert read(saved(text)).sha256 == read(saved(CLEAN)).sha256


def test_a_workbook_and_a_packed_table_give_the_clean_rows(saved, tmp_path):
    cells = [["Title"], [], [None, *HEADER.strip().split(",")]]
    cells += [[None, w, 1 if n == "1" else n, float(a), float(b)] for w, n, a, b in CELLS]
    files = workbook(tmp_path / "t.xlsx", cells), saved(gzip.compress(CLEAN.encode()), "t.csv.gz")
    assert {read(file).sha256 for file in files} == {read(saved(CLEAN)).sha256}
    assert len(read(workbook(tmp_path / "two.xlsx", cells, cells))) == 2 * len(CELLS)
    cells[4][4] = None
    with pytest.raises(UserError, match="row 5, column `b`: the value is missing"):
        read(workbook(tmp_path / "gap.xlsx", cells))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\ns1,NA,,2\n", "row 10, column `a_x`: the value is missing"),
        (CLEAN + "s1,NA,1,nan\n", "row 9, column `b`: `nan` is not a number"),
        ("a_x,b,who,label\n1,2,s1,NA\n#N/A,2,s1,NA\n", "row 3, column `a_x`: `#N/A` is not a number"),
        (CLEAN + "s1,NA,1,1_0\n", "row 9, column `b`: `1_0` is not a number"),
        (CLEAN + "s1,NA,1,1e99\n", "row 9, column `b`: `1e99` is beyond"),
        (CLEAN + 's1,NA,1,"2,5"\n', "row 9, column `b`: `2,5` is not written with the decimal point"),
        (CLEAN + "s1,001,1,2\n", "row 9, column `label`: the model has no label `001`"),
        (CLEAN + "s1,,1,2\n", "row 9, column `label`: the label is empty"),
        (CLEAN + " ,NA,1,2\n", "row 9, column `who`: the group is empty"),
        (CLEAN + "s1,NA,1", "row 9, column `b`: the row ends before it"),
        (CLEAN + "s1,NA,1,5,2\n", "row 9: the row has 5 cells"),
        (CLEAN + 's1,"NA,1,2\ns1,NA,1,2\n', "row 9: a cell's double quote is never closed"),
        (HEADER + 's1,NA,1,"1,234"\n', "row 2, column `b`: `1,234` may have a decimal mark"),
        ("who;label;a_x;b\ns1;NA;1;1.234\n", "row 2, column `b`: `1.234` may have a decimal mark"),
        ("Title\n" + CLEAN.replace("a_x", "c"), "row 2: no column is named `a_x`"),
        ("who,label,a_x,b,b\ns1,NA,1,2,3\n", "row 1: two columns are named `b`"),
        ("1,1,2,3\n" + CLEAN, "row 1: this looks like data"),
        (HEADER, "a header and no rows"),
        ("1,2,3\n4,5,6\n", "no row names the columns"),
        ("", "is empty"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(saved, text, message):
    with pytest.raises(UserError, match=message):
        read(saved(text))


@pytest.mark.parametrize("name", ["t.xlsx", "t.csv.gz"])
def test_a_damaged_archive_is_refused(saved, name):
    with pytest.raises(UserError, match=r"damaged|cut short"):
        read(saved(gzip.compress(CLEAN.encode())[:-20], name))


def test_limits_hold_for_a_folder_and_for_what_is_unpacked(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 10)
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 1000)
    monkeypatch.setattr("espflock.data.files.MAX_TEXT_BYTES", 10_000)
    saved(CLEAN, "d/1.csv")
    packed = saved(gzip.compress(CLEAN.encode() + b"\n" * 10_000), "t.csv.gz")
    for path in (saved(CLEAN, "d/2.csv").parent, packed, workbook(tmp_path / "t.xlsx")):
        with pytest.raises(UserError, match="over the limit"):
            read(path)


def spans(rows):
    """Each window's first and last sample, where `x` numbers the samples."""
    return rows.values[:, 2:].astype(int).tolist()


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("who", ["a"] * 7, ["b"] * 7),
        ("side", ["L"] * 7, ["R"] * 7),
        ("side", ["left", "Left ", *["left"] * 5], ["right"] * 7),
        ("take", [1] * 7, [2] * 7),
        ("t_ms", range(0, 280, 40), range(0, 280, 40)),
        ("Time (s)", [n / 10 for n in range(7)], [5 + n / 10 for n in range(7)]),
        ("time", [f"2024-01-01T10:00:0{n}" for n in range(7)], [f"2024-01-01T11:00:0{n}" for n in range(7)]),
        ("time", [f"1/2/24 10:00:00.{n}" for n in range(7)], [f"1/2/24 10:00:09.{n}" for n in range(7)]),
    ],
)
def test_no_window_crosses_a_recording(saved, column, first, second):
    lines = (f"{x},NA,{x * 7 % 5},{cell}\n" for x, cell in enumerate([*first, *second]))
    rows = read(saved(f"x,label,unused,{column}\n" + "".join(lines)), window=WINDOW, group_column=None)
    assert spans(rows) == [[0, 3], [2, 5], [7, 10], [9, 12]]


def test_a_folder_names_labels_and_groups_and_a_repeated_header_parts_recordings(saved):
    saved("x\n0\n1\n2\n3\n4\nx\n5\n6\n7\n8\n", "NA/ann.csv")
    saved("not a table", "NA/README.txt")
    saved("x\n9\n10\n11\n12\n", "NA/bo.csv")
    folder = saved("x\n13\n14\n15\n16\n", "Walk/ann.csv").parents[1]
    rows = read(folder, window=WINDOW, label_column="folder", group_column="file")
    assert spans(rows) == [[0, 3], [5, 8], [9, 12], [13, 16]]
    assert (rows.labels.tolist(), rows.groups.tolist()) == ([3, 3, 3, 6], ["ann", "ann", "bo", "ann"])
    with pytest.raises(UserError, match="window of 9 samples: the longest has 5"):
        read(folder, window=Windowing(("x",), 9, 1, (0,), (0,)), label_column="folder", group_column=None)


def assert_apart(rows, spans_of):
    held_out = set()
    for seed in range(4):
        training, held = rows.hold_out(seed)
        assert len(training) > len(rows) / 2 and set(held.labels) == set(training.labels) == set(rows.labels)
        for (a, b), (c, d) in itertools.product(spans_of(training), spans_of(held)):
            assert b < c or d < a
        held_out.add(held.sha256)
    assert len(held_out) > 1


def test_held_out_windows_share_no_sample_with_training(saved):
    lines = (f"{x},{LABELS[x // 150 % 2]},s{x // 300}\n" for x in range(600))
    assert_apart(
        read(saved("x,label,who\n" + "".join(lines)), window=Windowing(("x",), 20, 3, (0,), (0,))), spans
    )


@pytest.mark.parametrize("order", ["as recorded", "groups interleaved", "shuffled"])
def test_held_out_rows_of_a_table_share_no_sample_with_training(saved, order):
    """Windows overlap by 75%, also where one label follows another."""
    cells = [(who, n) for who in range(5) for n in range(60)]
    if order == "groups interleaved":
        cells.sort(key=lambda each: each[1])
    if order == "shuffled":
        np.random.default_rng(0).shuffle(cells)
    clock = "window" if order == "shuffled" else "other"
    lines = (f"s{who},{LABELS[n // 30]},{100 * who + n},{100 * who + n + 3},{n}\n" for who, n in cells)
    assert_apart(
        read(saved(f"who,label,a_x,b,{clock}\n" + "".join(lines))), lambda part: part.values.tolist()
    )


def test_folds_hold_whole_groups_and_copies_are_never_held_out():
    rows = Rows(np.ones((60, 1)), np.arange(60) // 30, np.repeat(list("abcdef"), 10))
    parts = folds(rows, 3, 0)
    assert (np.sum(parts, axis=0) == 1).all()
    assert [(len(set(rows.groups[part])), set(rows.labels[part])) for part in parts] == [(2, {0, 1})] * 3
    with pytest.raises(UserError, match="too few different rows"):
        rows.hold_out(0)


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("Unnamed: 0", lambda n: n * 7 % 11, "like a time or a counter"),
        ("sampleTime (ms)", lambda n: n * 7 % 11, "like a time or a counter"),
        ("device_id", lambda n: n % 3, "like an id"),
        ("k", lambda n: n % 20, "counts up"),
        ("uhr", lambda n: n * 40 + n % 3, "counts up"),
        ("code", lambda n: 5 - n % 2, "the label as a number"),
        ("person_age", lambda n: 30 + n // 10, "the group as a number"),
    ],
)
def test_bookkeeping_is_a_feature_only_on_request(saved, name, cell, reason):
    lines = (f"{n},s{n // 10},{LABELS[n % 2]},{np.sin(n * n)},{cell(n)}\n" for n in range(40))
    path = saved(f",who,label,time_above_zero,{name}\n" + "".join(lines))
    with pytest.raises(UserError, match=reason):
        survey(path, "label", "who", (), ())
    assert survey(path, "label", "who", [name], ()).columns == ("time_above_zero",)
    assert survey(path, "label", "who", (), [name]).columns == ("time_above_zero", name)
