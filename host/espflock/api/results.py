"""Looking at runs: a list, a comparison, a page."""

from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.runs import spreadsheet
from espflock.runs.history import History
from espflock.runs.record import RUNS, list_runs

_PAGE = "report.html"
_TABLE = "rounds.csv"
_HEAD = 200  # bytes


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
    from espflock.runs.page import render

    history = History.find(run, Path(folder))
    page = _place(history, output, _PAGE)
    if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{page} exists and is not a web page, so it is left alone.\nGive -o another name.")
    files = {"report": (page, render(history).encode(), "-o")}
    if csv:
        table = _place(history, None if csv is True else csv, _TABLE)
        _check_table(history, table, page)
        files["csv"] = (table, spreadsheet.render(history), "--csv")
    for path, contents, option in files.values():
        try:
            path.write_bytes(contents)
        except OSError as error:
            raise UserError(
                f"Cannot write {path}: {error.strerror}.\nGive another place with {option} FILE."
            ) from error
    return {"run": str(history.folder), **{key: str(path) for key, (path, _, _) in files.items()}}


def _place(history: History, given: str | Path | None, default: str) -> Path:
    path = history.folder / default if given is None else Path(given)
    return path / (history.name + Path(default).suffix) if path.is_dir() else path


def _check_table(history: History, table: Path, page: Path) -> None:
    if not history.in_rounds:
        raise UserError(
            f"--csv writes the rounds of a federated or local run, and {history.folder} is neither.\n"
            "Leave it out. A run's steps are in its steps.jsonl."
        )
    if table.resolve() == page.resolve():
        raise UserError(f"The page and the rounds cannot both go to {table}.\nGive --csv another name.")
    if table.is_file():
        with table.open("rb") as file:
            if not spreadsheet.is_ours(file.read(_HEAD)):
                raise UserError(
                    f"{table} exists and is not from `report --csv`, so it is left alone.\n"
                    "Give --csv another name."
                )
