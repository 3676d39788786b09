"""A run's folder: `run.json`, `steps.jsonl` with a line a window, and the adapter."""

import itertools
import json
import re
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from espflock.errors import UserError

RUNS = Path("runs")
FORMAT_VERSION = 1
ADAPTER_FILE = "adapter.safetensors"
_RECORD = "run.json"


class Run:
    """As a context, it records how the run ended."""

    def __init__(self, runs: Path, name: str, settings: dict[str, Any]) -> None:
        started = datetime.now().astimezone()
        self.folder = _new_folder(
            runs, f"{started:%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:40]}"
        )
        self.adapter_path = self.folder / ADAPTER_FILE
        self.record: dict[str, Any] = {}
        self.update(
            version=FORMAT_VERSION, status="unfinished", started=started.isoformat(), settings=settings
        )
        self._steps = (self.folder / "steps.jsonl").open("w", encoding="utf-8", buffering=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._steps.close()
        if isinstance(error, Exception):
            self.update(status="failed", error=str(error))
        else:
            self.update(status="interrupted" if error else "finished")

    def update(self, **fields: Any) -> None:
        self.record |= fields
        partial = self.folder / f"{_RECORD}.partial"
        partial.write_text(json.dumps(self.record, indent=2) + "\n", encoding="utf-8")
        partial.replace(self.folder / _RECORD)

    def add_step(self, step: dict[str, Any]) -> None:
        print(json.dumps(step), file=self._steps)


def _new_folder(runs: Path, name: str) -> Path:
    try:
        runs.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = runs / (name if attempt == 1 else f"{name}-{attempt}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise UserError(
            f"Cannot make a folder in {runs.absolute()}: {error.strerror}. "
            "Run from a folder that you can write to."
        ) from error
    return folder


def list_runs(runs: Path) -> list[dict[str, Any]]:
    """Oldest first. A record that cannot be read is listed with the reason as its status."""
    return [{**_read(file), "run": str(file.parent)} for file in sorted(runs.glob(f"*/{_RECORD}"))]


def _read(file: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        return record if record["version"] <= FORMAT_VERSION else {"status": "from a newer espflock"}
    except (OSError, ValueError, KeyError, TypeError):
        return {"status": "damaged"}
