"""A user's own rule for combining updates. It runs on the PC, in float."""

import contextlib
import dataclasses
import hashlib
import io
import runpy
import traceback
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.files import write_whole
from espflock.models.adapter import MASTER_LIMIT, MASTER_ONE, Adapter
from espflock.modes.federated.interface import Masters
from espflock.tasks.task import Task

Tensors = dict[str, NDArray[np.float64]]
Trained = Mapping[str, tuple[int, int, Masters]]  # each client's rows, batches and masters

_VERSION = 1  # of a round's file of updates
_COLUMNS = ("rows", "batches", "masters")


@dataclass(frozen=True)
class Update:
    client: str
    rows: int  # or windows of text
    batches: int  # in this round
    change: Tensors  # its adapter, less the one that the round began with


def to_floats(adapter: Adapter) -> Tensors:
    return {name: values / MASTER_ONE for name, values in adapter.masters.items()}


def from_floats(like: Adapter, tensors: Any, onto: Tensors | None = None) -> Adapter:
    """Rounds the tensors, or their sums with `onto`. Raises ValueError unless they are an adapter's."""
    if not isinstance(tensors, Mapping) or set(tensors) != set(like.masters):
        raise ValueError(f"it is not a dict of the tensors {', '.join(like.masters)}")
    masters = {}
    for name, usual in like.masters.items():
        values = np.asarray(tensors[name], np.float64)
        if values.shape != usual.shape or not np.isfinite(values).all():
            raise ValueError(f"{name} is not {' x '.join(map(str, usual.shape))} finite numbers")
        values = np.clip(values + (onto[name] if onto else 0), -2, 2)
        masters[name] = np.clip(np.rint(values * MASTER_ONE), -MASTER_LIMIT, MASTER_LIMIT).astype(np.int16)
    return dataclasses.replace(like, masters=masters)


def read_updates(path: Path) -> tuple[Masters, Trained]:
    """The masters that a round began with, and what came of them."""
    with (
        contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile),
        np.load(path) as file,
    ):
        if file["version"] == _VERSION:
            columns = zip(file["rows"].tolist(), file["batches"].tolist(), file["masters"], strict=True)
            return file["start"], dict(zip(file["clients"].tolist(), columns, strict=True))
    raise UserError(f"{path} is damaged or missing, and the state of the --aggregate rule depends on it.")


class Aggregator:
    """`spec` is FILE:FUNCTION. The function takes a list of `Update`, and returns one change."""

    def __init__(self, spec: str, task: Task[Any]) -> None:
        file, _, name = spec.rpartition(":")
        if not (file and name.isidentifier()):
            raise UserError(f"--aggregate is '{spec}'. Write it as FILE:FUNCTION, as in rules.py:median.")
        if not Path(file).is_file():
            raise UserError(
                f"There is no file {file}. Give --aggregate a Python file, as in rules.py:median."
            )
        self._file, self._task = str(Path(file).absolute()), task
        self.spec = f"{self._file}:{name}"
        self.sha256 = hashlib.sha256(Path(file).read_bytes()).hexdigest()
        self._function = self._guarded(runpy.run_path, self._file).get(name)
        if not callable(self._function):
            raise UserError(f"{file} has no function `{name}`. Define `def {name}(updates):` in it.")

    def save_updates(self, path: Path) -> None:
        """Those of the latest round, for `read_updates`."""
        start, trained = self._latest
        columns: dict[str, Any] = dict(zip(_COLUMNS, zip(*trained.values(), strict=True), strict=True))
        np.savez(file := io.BytesIO(), version=_VERSION, start=start, clients=list(trained), **columns)
        path.parent.mkdir(exist_ok=True)
        write_whole(path, file.getvalue())

    def combine(self, start: Masters, trained: Trained) -> Masters:
        self._latest, task = (start, trained), self._task
        before = to_floats(like := task.adapter(start))
        updates = []
        for client, (rows, batches, masters) in trained.items():
            change = {name: own - before[name] for name, own in to_floats(task.adapter(masters)).items()}
            updates.append(Update(client, rows, batches, change))
        try:
            return task.masters(from_floats(like, self._guarded(self._function, updates), before))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{self.spec} returned a wrong result: {error}. Return a dict like an update's `change`."
            ) from None

    def _guarded(self, function: Callable[[Any], Any], argument: object) -> Any:
        try:
            return function(argument)
        except Exception as error:
            frames = [
                each for each in traceback.extract_tb(error.__traceback__) if each.filename == self._file
            ]
            place = f"{self._file}, line {frames[-1].lineno}" if frames else self._file
            raise UserError(f"{place}: {type(error).__name__}: {error}\nMend that file.") from error
