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
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import filelock

from espflock.defaults import mode_named
from espflock.errors import UserError
from espflock.files import explained, write_whole
from espflock.runs import shapes

RUNS = Path("runs")
FORMAT_VERSION = 2  # in 1, a language model's gradient did not reach earlier tokens
RECORD_FILE = "run.json"
ADAPTER_FILE = "adapter.safetensors"
ADAPTERS_FOLDER = "adapters"  # where each client has its own
START_FILE = "start.safetensors"  # of rounds on deployed boards
EARLIER_FOLDER = "earlier"  # the adapters that those boards predicted with
ORIGINS_FOLDER = "origins"  # and those that they tuned from
_NEWER = "from a newer espflock"
_LOCK = "lock"
_CHECKPOINTS = "checkpoints"
_LATEST_KEPT = 2  # beside those that were validated
_OF_THE_END = (
    *("adapter_sha256", "loss_after", "text_after", "best_step", "tokens_trained", "stopped_early"),
    *("exact_match_after", "exact_match_last", "answers_after", "wrong_answers", "tokens_with_prompts"),
)
_OF_A_HAND_OVER = ("verdicts", "adopted", "earlier")  # which a fork does not repeat
_OF_ONE_SITTING = ("version", "status", "error", "recovery", "links")  # a resume moves these into `resumed`


class Run(contextlib.AbstractContextManager["Run"]):
    """As a context, it records how the run ended. A new one is locked until then."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.record = record
        self.adapter_path = folder / ADAPTER_FILE
        self.importance_path = folder / "importance.safetensors"
        self._checkpoints = folder / _CHECKPOINTS
        self._earlier_recoveries = 0
        self._lock = filelock.FileLock(folder / _LOCK, timeout=0, thread_local=False)

    @property
    def in_rounds(self) -> bool:
        return mode_named(self.record["settings"].get("mode")).in_rounds

    @property
    def _steps(self) -> Path:
        return self.folder / ("rounds.jsonl" if self.in_rounds else "steps.jsonl")

    @classmethod
    def create(cls, runs: Path, name: str, settings: dict[str, Any]) -> Self:
        started = datetime.now().astimezone()
        folder = new_folder(runs, f"{started:%Y%m%d-%H%M%S}-{file_name(name)}")
        run = cls(folder, {"version": FORMAT_VERSION, "status": "unfinished", "started": started.isoformat()})
        run._acquire()
        run.update(settings=settings)
        return run

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / RECORD_FILE).is_file():
            raise UserError(f"{folder} is not the folder of a run. `espflock runs` lists them.")
        record = _read(folder / RECORD_FILE)
        if record.get("status") == _NEWER:
            raise UserError(f"The record in {folder} is {_NEWER}. Upgrade espflock.")
        if "settings" not in record:
            raise cls(folder, record).damage()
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

    def damage(self, place: str = "") -> UserError:
        """For a record that cannot be used."""
        adapters = [path for path in (self.adapter_path, *self.checkpoints().values()) if path.is_file()]
        cure = (
            f"Its latest adapter is still there: give --adapter {adapters[0]}" if adapters else "Train anew"
        )
        return UserError(f"The record in {self.folder} is {f'damaged {place}'.strip()}. {cure}.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other commands from resuming it. A finished run is only read."""
        try:
            if self.record.get("status") != "finished":
                self._acquire()
                self.record = self.open(self.folder).record  # its last holder may have written since
            yield
        finally:
            self._lock.release(force=True)

    def _acquire(self) -> None:
        # Some network folders have no locks.
        with explained(self.folder / _LOCK), contextlib.suppress(NotImplementedError):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise UserError(
                    f"Another `espflock train` is working on {self.folder}. Wait for it, or stop it."
                ) from None

    def fork(self, name: str) -> Self:
        """A copy to resume, so that this run loses nothing."""
        copy = self.create(self.folder.absolute().parent, name, self.record["settings"])
        skipped = (RECORD_FILE, _LOCK, ADAPTER_FILE, EARLIER_FOLDER, ORIGINS_FOLDER, "*.html", "*.part")
        shutil.copytree(self.folder, copy.folder, ignore=shutil.ignore_patterns(*skipped), dirs_exist_ok=True)
        kept = {key: value for key, value in self.record.items() if key not in _OF_A_HAND_OVER}
        copy.record = (
            kept | copy.record | {"version": self.record["version"], "forked_from": str(self.folder)}
        )
        return copy

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if not error:
                self.update(status="finished")
                self._prune(0)
                return
            with contextlib.suppress(OSError):  # a full disk may be the very cause
                if isinstance(error, Exception):
                    self.update(status="failed", error=str(error))
                else:
                    self.update(status="interrupted")
        finally:
            self._lock.release(force=True)

    def result(self) -> dict[str, Any]:
        """Where each client has an adapter of its own, `adapter` is their folder."""
        adapter = self.folder / (ADAPTERS_FOLDER if "adapters" in self.record else ADAPTER_FILE)
        return {"run": str(self.folder), "adapter": str(adapter), **self.record}

    def update(self, **fields: Any) -> None:
        self.record |= fields
        write_whole(self.folder / RECORD_FILE, json.dumps(self.record, indent=2).encode() + b"\n")

    def tally(self, counts: dict[str, Any]) -> None:
        """Since the start or the last resume. It reaches the disk with the next update."""
        self.record |= counts | {"recoveries": self._earlier_recoveries + counts["recoveries"]}

    def save_samples(self, samples: Sequence[dict[str, Any]]) -> None:
        if samples:
            write_whole(self.folder / "samples.jsonl", b"".join(map(_line, samples)))

    def add_step(self, step: dict[str, Any]) -> None:
        with self._steps.open("ab") as file:
            file.write(_line(step))

    def steps(self) -> Iterator[dict[str, Any]]:
        """The sound lines, in their order."""
        shape, latest = shapes.Round if self.in_rounds else shapes.Step, 0
        for step in read_lines(self._steps):
            if shapes.conforms(step, shape) and self._number(step) > latest:
                latest = self._number(step)
                yield step

    def _number(self, step: dict[str, Any]) -> int:
        return int(step["round" if self.in_rounds else "step"])

    def updates(self, step: int) -> Path:
        """What the user's own rule was given in that round."""
        return self.folder / "updates" / f"{step}.npz"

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
        for step, path in [*self.checkpoints().items()][latest:]:
            if step not in validated:
                path.unlink()

    def checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        files = self._checkpoints.glob("*.safetensors")
        return dict(sorted(((int(path.stem), path) for path in files if path.stem.isdecimal()), reverse=True))

    def check_lines(self, step: int, *, every: bool) -> None:
        """Raises UserError unless that step's line is sound, and if asked, `every` one before it."""
        sound = set(map(self._number, self.steps()))
        if lost := [number for number in range(1 if every else step, step + 1) if number not in sound]:
            raise UserError(f"Line {lost[0]} of {self._steps} is damaged or missing.")

    def resume(self, step: int, settings: dict[str, Any]) -> None:
        """Drops what came after that step, since it is done again."""
        self._earlier_recoveries = self.record.get("recoveries", 0)
        ended = {key: self.record.pop(key) for key in _OF_ONE_SITTING if key in self.record}
        self.record = {key: value for key, value in self.record.items() if key not in _OF_THE_END}
        self.update(
            version=FORMAT_VERSION,
            status="unfinished",
            settings=settings,
            validations=[each for each in self.record.get("validations", []) if each["step"] <= step],
            resumed=[*self.record.get("resumed", []), ended | {"step": step}],
        )
        for later, path in self.checkpoints().items():
            if later > step:
                path.unlink()
        write_whole(self._steps, b"".join(_line(each) for each in self.steps() if self._number(each) <= step))


def has_older_gradient(record: Mapping[str, Any]) -> bool:
    """Whether some of a language model's steps were taken by 0.1.0, so that they cannot be repeated."""
    sittings = (record, *(record.get("resumed") or ()))
    return record.get("unit") != "rows" and any(each.get("version") == 1 for each in sittings)


def file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:40]


def new_folder(runs: Path, name: str) -> Path:
    try:
        runs.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := runs / (name if attempt == 1 else f"{name}-{attempt}")).mkdir()
                break
    except OSError as error:
        raise UserError(
            f"Cannot make a folder in {runs.absolute()}: {error.strerror}. "
            "Run from a folder that you can write to."
        ) from error
    return folder


def list_runs(runs: Path) -> list[dict[str, Any]]:
    """Oldest first. A record that cannot be read is listed with the reason as its status."""
    return [{**_read(file), "run": str(file.parent)} for file in sorted(runs.glob(f"*/{RECORD_FILE}"))]


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Of a JSONL file, less those that are blank, damaged or half written."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(fields := json.loads(line), dict):
                    yield fields


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _read(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        record: dict[str, Any] = json.loads(file.read_bytes())
        if record["version"] > FORMAT_VERSION:
            return {"status": _NEWER}
        if isinstance(record["settings"], dict):
            return record
    return {"status": "damaged"}
