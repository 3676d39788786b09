import copy
import json
from html.parser import HTMLParser
from pathlib import Path
from resource import RLIMIT_FSIZE, getrlimit, setrlimit

import pytest

from espflock import api
from espflock.cli import main
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.runs.blocks import Axis, points

MARKUP = '"><img src=x onerror=alert(1)>[red]{{7*7}}&amp;\x1b[2J\u202e\udcff'
SHOWN = '"><img src=x onerror=alert(1)>[red]{{7*7}}&amp;\\x1b[2J\\u202e\\udcff'
LINK = {"link": "boards", "at": "aa", "frames_sent": 1000, "bytes_sent": 5000, "resends": 7}
EVENT = {"kind": "restart", "boards": ["aa"], "action": "retry", "at_s": 12.0, "seconds": 2.5}
SITTING = {"links": [LINK], "recovery": {"events": [EVENT]}}
ROW = {"workload": "train", "boards": 2, "measured": 1.75, "estimated": 1.9, "baseline_source": "estimate"}
RECORD = SITTING | {
    "version": 1,
    "status": "finished",
    "started": "2026-01-02T03:04:05",
    "settings": {
        "model": "m.bin",
        "data": "C:\\texts\\log.txt",
        "rank": 2,
        "tokens": None,
        "where": {"sim": "2x"},
    },
    "source": "virtual-paced",
    "loss_before": 4.0,
    "loss_after": 2.0,
    "text_before": "Once",
    "text_after": "Ship",
    "tokens_per_s": 30.0,
    "validations": [{"step": step, "tokens": 50 * step, "loss": loss} for step, loss in enumerate((4, 2, 3))],
    "best_step": 1,
    "stopped_early": True,
    "recoveries": 2,
    "resumed": [SITTING | {"step": 2, "status": "interrupted"}],
    "plan": {
        "shards": [{"board": 0, "mac": "aa", "holds": "head", "bytes": 1000, "capacity": 4000}],
        "estimate": {"tokens_per_s": 40.0, "speedup": 1.5, "bottleneck": "the radio"},
    },
    "boards": [{"mac": "aa", "busy_ms": 6500, "tokens": 100, "free": 2000}],
    "rows": [ROW],
}


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(Path(api.report(run)["report"]).read_text("utf-8"))
        self.text = " | ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.words.append(data.strip())


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(record, name="a"):
        folder = Path("runs", name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "run.json").write_text(json.dumps(record))
        steps = [{"step": step, "tokens": 50 * step, "loss": 3.0, "gradient_norm": 0.5} for step in (1, 2)]
        (folder / "steps.jsonl").write_text(
            "".join(json.dumps(step) + "\n" for step in steps) + '{"step": 3, "to'
        )
        loads = [{"at_s": at, "boards": {"aa": {"load": 0.5}}} for at in (1, 2)]
        (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, loads)))
        return folder

    return save


def test_the_page_of_a_real_run_has_its_figures_and_needs_nothing_else(tmp_path):
    (tmp_path / "val.txt").write_text("Ship log.")
    options = {"where": api.Where(reference=True), "val": tmp_path / "val.txt", "runs": tmp_path}
    result = api.train("fables-mini", SHIP_LOG, tokens=64, context=16, **options)
    page = Page(result["run"])
    for figure in (
        f"{result['loss_before']:.3f}",
        f"{result['loss_after']:.3f}",
        result["text_after"].strip(),
    ):
        assert figure in page.words
    assert "on the PC, in the reference" in page.text and "Split" not in page.words
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.tags)


def test_each_section_shows_what_the_record_holds(saved):
    page = Page(saved(RECORD))
    for shown in (
        "m.bin on log.txt",
        "Tokens trained | 100 | in 2 steps",
        "Gradient norm",
        "stopped early",
        "Before | Once | After | Ship",
        "40.0 | tokens/s that the planner expects of chips",
        "Measured | 30.0 | tokens/s on paced virtual boards",
        "75%",
        "Training | 2 | *1.75 | 1.90",
        "head | 1.0 kB of 4.0 kB",
        "Board 0 | 6.5 s | 100 | 2.0 kB",
        "Board 0 | 2,000 | 10.0 kB | 0 | 0.0 kB | 14",  # both sittings
        "At 12 s | restart | Board 0 | retry | After 2.5 s | At 12 s",
        "Resumed from step 2",
        "where.sim | 2x",
    ):
        assert shown in page.text
    dots = [(each["cx"], each["cy"]) for tag, each in page.tags if tag == "circle"]
    assert dots[:3] == [("0.0%", "0.0%"), ("50.0%", "100.0%"), ("100.0%", "50.0%")]
    assert [each["x1"] for _, each in page.tags if each.get("class") == "mark"] == ["100.0%", "50.0%"]


def test_an_unpaced_rate_is_not_set_against_the_estimate(saved):
    text = Page(saved(RECORD | {"source": "virtual"})).text
    assert "says nothing about a chip" in text and "against estimated" not in text


def test_a_failed_run_says_why(saved):
    record = RECORD | {"status": "failed", "error": "No board answers.", "boards": [{"busy_ms": 0}]}
    text = Page(saved(record)).text
    assert "No board answers." in text and "did not get there" in text


@pytest.mark.parametrize("key", sorted(RECORD.keys() - {"version", "settings"}))
def test_any_key_may_be_missing(saved, key):
    text = Page(saved({name: value for name, value in RECORD.items() if name != key})).text
    assert "m.bin on log.txt" in text and "None" not in text.replace("None was", "")


def test_markup_stays_text_in_the_page_and_the_terminal(saved, capsys):
    harmless = Page(saved(RECORD, "b"))
    record = copy.deepcopy(RECORD) | {"text_before": MARKUP, "text_after": MARKUP}
    record["settings"] |= {"data": MARKUP, "where": {MARKUP: MARKUP}}
    record["plan"]["shards"][0]["holds"] = record["rows"][0]["workload"] = MARKUP
    page = Page(saved(record, "[bold]a&amp;"))
    assert [(tag, *each.keys() - {"class"}) for tag, each in page.tags if tag not in ("div", "dt", "dd")] == [
        (tag, *each.keys() - {"class"}) for tag, each in harmless.tags if tag not in ("div", "dt", "dd")
    ]
    assert f"Before | {SHOWN} | After | {SHOWN}" in page.text and f"m.bin on {SHOWN}" in page.words
    for command in (["runs"], ["runs", "[bold]a&amp;", "b"]):
        assert main(command) == 0
        out = capsys.readouterr().out
        assert SHOWN in out and "[bold]a&amp;" in out and "\x1b" not in out


def test_runs_are_compared_by_the_settings_that_differ(saved, capsys):
    saved(RECORD)
    other = saved(
        RECORD | {"loss_after": 1.5, "settings": RECORD["settings"] | {"rank": 4, "epochs": 2}}, "b"
    )
    assert api.runs("a", other / "run.json")["differing"] == {"rank": [2, 4], "epochs": [None, 2]}
    assert main(["runs", "a", "b"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Held-out loss after 2.000 1.500" in rows and "rank 2 4" in rows


@pytest.mark.parametrize("record", [[], {"version": 99}, RECORD | {"settings": 3, "loss_after": "low"}])
def test_a_damaged_record_is_listed_but_has_no_page(saved, record):
    with pytest.raises(UserError, match=r"is damaged|from a newer"):
        api.report(saved(record))
    assert main(["runs"]) == 0 and main(["runs", "a"]) == 2


def test_the_page_goes_where_it_is_asked_to_and_replaces_only_a_page(saved, capsys):
    run = saved(RECORD)
    assert main(["report", "a", "-o", "my.html"]) == main(["report", "a", "-o", "my.html"]) == 0
    assert "<h1>" in Path("my.html").read_text("utf-8")
    for arguments, cause in (
        (["a", "-o", str(run / "run.json")], "left alone"),
        (["a", "-o", "gone/my.html"], "Cannot write"),
        (["b"], "not the folder of a run"),
    ):
        assert main(["report", *arguments]) == 2 and cause in capsys.readouterr().err
    assert json.loads((run / "run.json").read_text()) == RECORD


@pytest.mark.parametrize("name", ["index.html", "runs/a/report.html"])
def test_a_page_of_the_users_is_left_alone(saved, name):
    saved(RECORD)
    Path(name).write_text(mine := "<!DOCTYPE html><title>My work with espflock</title>")
    with pytest.raises(UserError, match="left alone"):
        api.report("a", name if name == "index.html" else None)
    assert Path(name).read_text() == mine


def test_a_full_disk_leaves_the_earlier_page_whole(saved):
    page = Path(api.report(saved(RECORD))["report"])
    before, limits = {path: path.read_bytes() for path in page.parent.iterdir()}, getrlimit(RLIMIT_FSIZE)
    setrlimit(RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            api.report("a")
    finally:
        setrlimit(RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in page.parent.iterdir()} == before


def test_a_long_series_is_thinned_and_gaps_are_skipped():
    assert points(range(1000), [0, 2] * 500) == [(x + 0.5, 1) for x in range(0, 1000, 2)]
    assert points([1, 2, None, 4], [5, float("nan"), 7, 8]) == [(1, 5), (4, 8)]


@pytest.mark.parametrize(
    ("values", "ticks"),
    [([2.1, 3.9], "2.0 2.5 3.0 3.5 4.0"), ([0, 8192], "0 2k 4k 6k 8k 10k"), ([0], "0.0 0.2 0.4 0.6 0.8 1.0")],
)
def test_ticks_are_round_and_cover_the_values(values, ticks):
    assert " ".join(Axis.spanning(values).ticks.values()) == ticks
