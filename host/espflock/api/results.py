"""Looking at runs: a list, a comparison, a page."""

from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.runs.history import History
from espflock.runs.record import RUNS, list_runs

_PAGE = "report.html"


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


def report(run: str | Path, output: str | Path | None = None, *, folder: str | Path = RUNS) -> dict[str, Any]:
    """Writes one self-contained page, by default into the run's folder."""
    from espflock.runs.page import render

    history = History.find(run, Path(folder))
    path = history.folder / _PAGE if output is None else Path(output)
    if path.is_dir():
        path /= f"{history.name}.html"
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} exists and is not a web page, so it is left alone.\nGive -o another name.")
    page = render(history)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}.\nGive another place with -o FILE."
        ) from error
    return {"run": str(history.folder), "report": str(path)}
