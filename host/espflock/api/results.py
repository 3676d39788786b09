"""Looking at finished runs."""

from pathlib import Path
from typing import Any

from espflock.runs.record import RUNS, list_runs


def runs(folder: str | Path = RUNS) -> dict[str, Any]:
    return {"runs": list_runs(Path(folder))}


def report() -> None:
    raise NotImplementedError
