"""Looking at runs: a list, a comparison, a page."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.files import explained, refuse_inputs, write_whole
from espflock.runs import spreadsheet
from espflock.runs.history import History
from espflock.runs.record import RUNS, list_runs

_PAGE = "report.html"
_TABLE = "rounds.csv"
_HEAD = 4096  # bytes


def runs(*chosen: str | Path, folder: str | Path = RUNS) -> dict[str, Any]:
    """All under `folder`, or those chosen, with each one's value of the settings that differ."""
    if not chosen:
        return {"runs": list_runs(Path(folder))}
    histories = [History.find(run, Path(folder)) for run in chosen]
    settings = []
    for history in histories:
        with history.reading():
            settings.append(history.settings)
    values = {key: [each.get(key) for each in settings] for one in settings for key in one}
    return {
        "runs": [{**history.record, "run": str(history.folder)} for history in histories],
        "differing": {key: row for key, row in values.items() if any(value != row[0] for value in row)},
    }


def report(
    run: str | Path,
    output: str | Path | None = None,
    *,
    csv: str | Path | bool = False,
    folder: str | Path = RUNS,
) -> dict[str, Any]:
    """Writes one self-contained page, and with `csv` the rounds too; by default into the run's folder."""
    from espflock.runs import page

    history = History.find(run, Path(folder))
    place = _place(history, output, _PAGE)
    _check_replaceable(history, place, page.is_ours, "report", "-o")
    written = {"report": (place, page.render(history).encode())}
    if csv:
        table = _place(history, None if csv is True else csv, _TABLE)
        _check_table(history, table, place)
        written["csv"] = (table, spreadsheet.render(history))
    for path, contents in written.values():
        write_whole(path, contents)
    return {"run": str(history.folder), **{key: str(path) for key, (path, _) in written.items()}}


def _place(history: History, given: str | Path | None, default: str) -> Path:
    path = history.folder / default if given is None else Path(given)
    return path / (history.name + Path(default).suffix) if path.is_dir() else path


def _check_table(history: History, table: Path, page: Path) -> None:
    if not history.mode.in_rounds:
        raise UserError(
            f"--csv writes the rounds of a federated or local run, and {history.folder} is neither.\n"
            "Leave it out. A run's steps are in its steps.jsonl."
        )
    if table.resolve() == page.resolve():
        raise UserError(f"The page and the rounds cannot both go to {table}.\nGive --csv another name.")
    _check_replaceable(history, table, spreadsheet.is_ours, "report --csv", "--csv")


def _check_replaceable(
    history: History, path: Path, is_ours: Callable[[bytes], bool], command: str, option: str
) -> None:
    """An empty file, as `mktemp` makes one, holds nothing to lose."""
    if path.is_file():
        with explained(path), path.open("rb") as file:
            start = file.read(_HEAD)
        if start and not is_ours(start):
            raise UserError(
                f"{path} exists and is not from `{command}`, so it is left alone.\n"
                f"Give {option} another name."
            )
    refuse_inputs(path, history.folder.glob("*.json*"), option)
