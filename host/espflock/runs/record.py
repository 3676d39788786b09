"""A run's folder: `run.json`, `steps.jsonl` with a line an update, checkpoints, and the adapter.

In a federated or local run, a step is a round, and its line is in `rounds.jsonl`.

Whatever stops the tool, the folder can be resumed: a file is replaced only by a whole one, and a checkpoint
is written only after the steps that led to it are on disk.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from espflock.defaults import MODES_ALONE
from espflock.errors import UserError

RUNS = Path("runs")
FORMAT_VERSION = 1
ADAPTER_FILE = "adapter.safetensors"
ADAPTERS_FOLDER = "adapters"  # where each client has its own
START_FILE = "start.safetensors"  # of rounds on deployed boards
EARLIER_FOLDER = "earlier"  # the adapters that those boards predicted with
ORIGINS_FOLDER = "origins"  # and those that they tuned from
_RECORD = "run.json"
_CHECKPOINTS = "checkpoints"
_MODES_OF_ROUNDS = ("federated", *MODES_ALONE)
_LATEST_KEPT = 2  # beside those that were validated
_OF_THE_END = ("adapter_sha256", "loss_after", "text_after", "best_step", "tokens_trained", "stopped_early")
_OF_ONE_SITTING = ("status", "error", "recovery", "links")  # a resume moves these into `resumed`


class Run:
    """As a context, it records how the run ended."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.record = record
        self.adapter_path = folder / ADAPTER_FILE
        self.importance_path = folder / "importance.safetensors"
        self._checkpoints = folder / _CHECKPOINTS
        self._earlier_recoveries = record.get("recoveries", 0)

    @property
    def in_rounds(self) -> bool:
        return self.record["settings"].get("mode") in _MODES_OF_ROUNDS

    @property
    def _steps(self) -> Path:
        return self.folder / ("rounds.jsonl" if self.in_rounds else "steps.jsonl")

    @classmethod
    def create(cls, runs: Path, name: str, settings: dict[str, Any]) -> Self:
        started = datetime.now().astimezone()
        folder = new_folder(runs, f"{started:%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:40]}")
        run = cls(folder, {"version": FORMAT_VERSION, "status": "unfinished", "started": started.isoformat()})
        run.update(settings=settings)
        return run

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / _RECORD).is_file():
            raise UserError(f"{folder} is not the folder of a run. `espflock runs` lists them.")
        record = _read(folder / _RECORD)
        if "settings" not in record:
            raise UserError(f"The record in {folder} is {record['status']}, so the run cannot be resumed.")
        return cls(folder, record)

    @classmethod
    def holding(cls, path: Path) -> tuple[Self, int | None]:
        """`path` is a run's folder, or one of its checkpoints, whose step then comes too."""
        if path.absolute().parent.name != _CHECKPOINTS:
            return cls.open(path), None
        run = cls.open(Path(os.path.normpath(path / ".." / "..")))
        steps = sorted(run.checkpoints())
        if not path.stem.isdecimal() or int(path.stem) not in steps:
            raise UserError(f"There is no checkpoint {path}. The run has those of steps {steps}.")
        return run, int(path.stem)

    def fork(self, name: str) -> Self:
        """A copy to resume, so that this run loses nothing."""
        copy = self.create(self.folder.absolute().parent, name, self.record["settings"])
        skipped = shutil.ignore_patterns(_RECORD, ADAPTER_FILE, "*.html")
        shutil.copytree(self.folder, copy.folder, ignore=skipped, dirs_exist_ok=True)
        return type(self)(copy.folder, self.record | copy.record | {"forked_from": str(self.folder)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not error:
            self.update(status="finished")
            self._prune(0)
            return
        with contextlib.suppress(OSError):  # a full disk may be the very cause
            if isinstance(error, Exception):
                self.update(status="failed", error=str(error))
            else:
                self.update(status="interrupted")

    def result(self) -> dict[str, Any]:
        """Where each client has an adapter of its own, `adapter` is their folder."""
        adapter = self.folder / self.record.get("adapters", ADAPTER_FILE)
        return {"run": str(self.folder), "adapter": str(adapter), **self.record}

    def update(self, **fields: Any) -> None:
        self.record |= fields
        self._replace(_RECORD, json.dumps(self.record, indent=2))

    def _replace(self, name: str, text: str) -> None:
        partial = self.folder / f"{name}.partial"
        with partial.open("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(self.folder / name)

    def tally(self, counts: dict[str, Any]) -> None:
        """Since the start or the last resume. It reaches the disk with the next update."""
        self.record |= counts | {"recoveries": self._earlier_recoveries + counts["recoveries"]}

    def save_samples(self, samples: Sequence[dict[str, Any]]) -> None:
        if samples:
            self._replace("samples.jsonl", "\n".join(map(json.dumps, samples)))

    def add_step(self, step: dict[str, Any]) -> None:
        with self._steps.open("ab") as file:
            file.write(json.dumps(step).encode() + b"\n")

    def steps(self) -> Iterator[dict[str, Any]]:
        with self._steps.open("a+b") as file:
            file.seek(0)
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"{step}.safetensors"

    def add_checkpoint(self, step: int, write: Callable[[Path], None]) -> None:
        """`write` must be atomic."""
        with self._steps.open("ab") as file:
            os.fsync(file.fileno())
        self._checkpoints.mkdir(exist_ok=True)
        write(self.checkpoint(step))
        self._prune(_LATEST_KEPT)

    def _prune(self, latest: int) -> None:
        validated = {validation["step"] for validation in self.record.get("validations", [])}
        for step, path in self._saved()[latest:]:
            if step not in validated:
                path.unlink()

    def checkpoints(self) -> list[int]:
        """The steps of those whose lines are on disk, the newest first."""
        with self._steps.open("a+b") as file:
            file.seek(0)
            count = sum(line.endswith(b"\n") for line in file)
        return [step for step, _ in self._saved() if step <= count]

    def resume(self, step: int, settings: dict[str, Any]) -> None:
        """Drops what came after that step, since it is done again."""
        ended = {key: self.record.pop(key) for key in _OF_ONE_SITTING if key in self.record}
        self.record = {key: value for key, value in self.record.items() if key not in _OF_THE_END}
        self.update(
            status="unfinished",
            settings=settings,
            validations=[each for each in self.record.get("validations", []) if each["step"] <= step],
            resumed=[*self.record.get("resumed", []), ended | {"step": step}],
        )
        for later, path in self._saved():
            if later > step:
                path.unlink()
        with self._steps.open("r+b") as file:
            for _ in range(step):
                file.readline()
            file.truncate(file.tell())

    def _saved(self) -> list[tuple[int, Path]]:
        files = self._checkpoints.glob("*.safetensors")
        return sorted(((int(path.stem), path) for path in files if path.stem.isdecimal()), reverse=True)


def new_folder(runs: Path, name: str) -> Path:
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
