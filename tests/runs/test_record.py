import pytest

from espflock.errors import RunError, UserError
from espflock.runs.record import Run, list_runs


def test_runs_in_the_same_second_keep_their_own_folders(tmp_path):
    for number in range(3):
        with Run.create(tmp_path, "../a model", {"number": number}):
            pass
    listed = list_runs(tmp_path)
    assert [(run["settings"]["number"], run["status"]) for run in listed] == [
        (n, "finished") for n in range(3)
    ]


@pytest.mark.parametrize(
    ("error", "status"), [(RunError("lost"), "failed"), (KeyboardInterrupt(), "interrupted")]
)
def test_a_run_that_stops_keeps_its_steps(tmp_path, error, status):
    with pytest.raises(type(error)), Run.create(tmp_path, "m", {}) as run:
        run.add_step({"step": 1})
        raise error
    assert list_runs(tmp_path)[0]["status"] == status
    assert (run.folder / "steps.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize(
    ("contents", "status"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 99}', "from a newer espflock")],
)
def test_an_unreadable_record_is_listed_with_the_reason(tmp_path, contents, status):
    (tmp_path / "one").mkdir()
    (tmp_path / "one" / "run.json").write_text(contents)
    assert list_runs(tmp_path) == [{"status": status, "run": str(tmp_path / "one")}]


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(UserError, match="Cannot make a folder"):
        Run.create(tmp_path / "runs", "m", {})


def test_a_resumed_run_and_a_fork_count_on_from_the_earlier_recoveries(tmp_path):
    with Run.create(tmp_path, "tiny", {}) as first:
        first.tally({"recoveries": 2})
    for run in (Run.open(first.folder).fork("tiny"), Run.open(first.folder)):
        with run:
            run.resume(0, {})
            run.tally({"recoveries": 1})
        assert Run.open(run.folder).record["recoveries"] == 3
